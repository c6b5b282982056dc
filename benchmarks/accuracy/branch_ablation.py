"""The suite "modules": rows of `examples/ablation.py`, on feature maps that are cached on disk."""

from functools import lru_cache

from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.accuracy.datasets import WORK_DIRECTORY, get_data_directory, load_records
from benchmarks.accuracy.scores import score_predictions
from benchmarks.result_files import Row
from examples.ablation import (
    PROBES,
    TABLES,
    Ablation,
    SplitFeatures,
    extract_split_features,
    sample_splits,
)

VARIANT_NAMES = [*TABLES["gha-net-4"], "RGA", "GeM", "MSFF", "AM-MSFF"]
MAX_IMAGES_PER_SPLIT = 800
MAP_COUNT = 3


def load_split_features(dataset: str) -> list[SplitFeatures]:
    """Load the features of the three splits of `dataset`, extracting them on first use."""
    paths = [WORK_DIRECTORY / f"{dataset}-{s}-maps.safetensors" for s in ("train", "val", "test")]
    if not all(path.exists() for path in paths):
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        data = get_data_directory(dataset)
        extracted = extract_split_features(data, max_images=MAX_IMAGES_PER_SPLIT)
        for path, split in zip(paths, extracted, strict=True):
            # safetensors needs contiguous tensors, and the maps are in channels-last format.
            maps = {str(index): x.permute(0, 2, 3, 1) for index, x in enumerate(split.maps)}
            save_file(maps | {"features": split.features, "targets": split.targets}, path)
    splits, samples = [], sample_splits(load_records(dataset), MAX_IMAGES_PER_SPLIT)
    for records, tensors in zip(samples, map(load_file, paths), strict=True):
        feature_maps = [tensors[str(index)].permute(0, 3, 1, 2) for index in range(MAP_COUNT)]
        splits.append(SplitFeatures(records, tensors["features"], feature_maps, tensors["targets"]))
    return splits


def evaluate_variant(dataset: str, name: str, seed: int) -> Row:
    """Fit and score the row `name`, one of `PROBES` or `VARIANT_NAMES`, on `dataset` with `seed`.

    Returns:
        The test scores. For a branch, "alone_accuracy" is its accuracy without the probe.
    """
    ablation = _load_ablation(dataset)

    def score_logits(logits: Tensor) -> Row:
        columns = (ablation.test.targets, logits.argmax(dim=1), ablation.train.targets)
        return score_predictions(*(list(map(str, column.tolist())) for column in columns))

    if name in PROBES:
        _, logits = ablation.fit_probe(PROBES[name])
        return score_logits(logits)
    variant = (TABLES["gha-net-4"] | TABLES["am-msff-5"])[name]
    logits, branch_logits = ablation.fit_branch(variant, seed)
    return score_logits(logits) | {"alone_accuracy": score_logits(branch_logits)["accuracy"]}


@lru_cache(maxsize=1)
def _load_ablation(dataset: str) -> Ablation:
    return Ablation(load_split_features(dataset))
