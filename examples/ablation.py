"""Reproduce the papers' ablation tables on your own images, with paired confidence intervals.

    python examples/ablation.py DATA
    python examples/ablation.py DATA --backbone resnet50.tv_in1k --tables am-msff-5 am-msff-6

The backbone stays frozen and processes each image once. Each row then trains a branch on the
cached feature maps, as `pestzoo train --recipe probe` does, and the validation split determines
the weight of its logits relative to the linear probe's. The scores are on the test split. If DATA
has no test split, 20% of the images are held out as one.

To share the cached maps between rows, this script calls pestzoo's training internals, which are
not part of the stable API.
"""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional as F

import pestzoo
from pestzoo._utils.devices import resolve_device
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.readers import read_layout
from pestzoo.data.records import Record
from pestzoo.data.training_set import resolve_class_names, sample_balanced, validate_and_split
from pestzoo.metrics import compute_metrics
from pestzoo.models.branches import WIDTH, GHABranch, MSFFBranch
from pestzoo.models.hub_backbone import BACKBONE
from pestzoo.training.branch_training import BATCH_SIZE, EPOCHS, select_logit_weights, train_branch
from pestzoo.training.criteria import LOSSES
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.logistic_regression import fit_probe_weights
from pestzoo.training.model_factory import create_network
from pestzoo.training.options import TrainingOptions
from pestzoo.training.plan import BRANCH_LABEL_SMOOTHING
from pestzoo.training.stages.branch import MIN_BRANCH_IMAGES

MAX_IMAGES_PER_SPLIT = 1000
TEST_FRACTION = 0.2
MACRO_METRICS = ("macro_precision", "macro_recall", "macro_f1", "geometric_mean")


class Variant(NamedTuple):
    """The branch and loss of one table row.

    The default is the plain branch: a 1×1 convolution of each map, their sum, and average pooling.

    Attributes:
        fabm: Add GHA-Net's FABM.
        srl: Add GHA-Net's SRL.
        rga: Add AM-MSFF's RGA.
        msff: Add AM-MSFF's multi-scale feature fusion.
        pool: "avg", "max" or "gem".
        loss: The name of a loss, or None for cross-entropy with label smoothing.
        size_reference: Widen the plain branch to the parameter count of this variant.
    """

    fabm: bool = False
    srl: bool = False
    rga: bool = False
    msff: bool = False
    pool: Any = "avg"
    loss: str | None = None
    size_reference: Variant | None = None

    def create_branch(self, channels: Sequence[int]) -> nn.Module:
        """Create the branch for feature maps with these numbers of `channels`."""
        if self.fabm or self.srl:
            return GHABranch(channels, fabm=self.fabm, srl=self.srl)
        width = WIDTH
        if self.size_reference:
            target_count = _count_parameters(self.size_reference.create_branch(channels))
            width = round(WIDTH * target_count / _count_parameters(PLAIN.create_branch(channels)))
        return MSFFBranch(channels, rga=self.rga, msff=self.msff, pool=self.pool, width=width)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


PLAIN = Variant()
GHA_NET = Variant(fabm=True, srl=True)
AM_MSFF = Variant(rga=True, msff=True, pool="gem")
# The rows of each table, by paper and table number. The first row is the baseline.
TABLES = {
    "gha-net-4": {
        "Plain": PLAIN,
        "Plain, as large as GHA-Net": Variant(size_reference=GHA_NET),
        "FABM": Variant(fabm=True),
        "SRL": Variant(srl=True),
        "GHA-Net": GHA_NET,
    },
    "am-msff-5": {
        "Plain": PLAIN,
        "Plain, as large as AM-MSFF": Variant(size_reference=AM_MSFF),
        "RGA": Variant(rga=True),
        "GeM": Variant(pool="gem"),
        "MSFF": Variant(msff=True),
        "AM-MSFF without MSFF": AM_MSFF._replace(msff=False),
        "AM-MSFF without GeM": AM_MSFF._replace(pool="avg"),
        "AM-MSFF without RGA": AM_MSFF._replace(rga=False),
        "AM-MSFF": AM_MSFF,
    },
    "am-msff-6": {
        f"{name}, {pool} pooling": variant._replace(pool=pool)
        for name, variant in (("Plain", PLAIN), ("AM-MSFF", AM_MSFF))
        for pool in ("avg", "max", "gem")
    },
    "am-msff-7": {
        f"{name}, {loss}": variant._replace(loss=loss)
        for name, variant in (("Plain", PLAIN), ("AM-MSFF", AM_MSFF))
        for loss in ("cross-entropy", "focal", "balanced-focal")
    },
}
# The rows without a branch, and whether each one's probe also reads the last map's standard
# deviations.
PROBES = {
    "None: linear probe on pooled features": False,
    "None: linear probe with standard deviations": True,
}


class SplitFeatures(NamedTuple):
    """The frozen backbone's outputs for the N images of one split.

    Attributes:
        records: The images.
        features: The linear probe's input (N, D): pooled features, then standard deviations.
        maps: The branch's input maps, each (N, C, H, W).
        targets: The class indices (N,).
    """

    records: list[Record]
    features: Tensor
    maps: list[Tensor]
    targets: Tensor


def sample_splits(records: Sequence[Record], max_images: int) -> list[list[Record]]:
    """Return at most `max_images` of each of the training, validation and test split.

    The training sample is class-balanced. The other two keep their class proportions.
    """
    train, val, test = ([r for r in records if r.split == s] for s in ("train", "val", "test"))
    # Sorting by content hash gives a deterministic random order.
    val, test = (sorted(split, key=lambda record: record.digest) for split in (val, test))
    return [sample_balanced(train, max_images), val[:max_images], test[:max_images]]


def extract_split_features(
    data: str | Path,
    backbone: str = BACKBONE,
    img_size: int | None = None,
    max_images: int = MAX_IMAGES_PER_SPLIT,
    device: str | None = None,
) -> list[SplitFeatures]:
    """Run the frozen backbone once over a sample of each split.

    Args:
        data: A dataset in any layout that `pestzoo.finetune` accepts.
        backbone: The timm name of the backbone.
        img_size: The input size, or None for the backbone's own.
        max_images: The maximum number of images per split.
        device: The device, or None for a GPU if there is one.

    Returns:
        The features of the training, validation and test split.

    Raises:
        PestzooError: The data cannot be read, or has too few training images for a branch.
    """
    layout, recipe = read_layout(data), pestzoo.Recipe(img_size=img_size)
    test_fraction = 0 if any(record.split == "test" for record in layout.records) else TEST_FRACTION
    labels = resolve_class_names(layout, test_fraction)
    records = validate_and_split(layout.records, recipe.val_fraction, test_fraction, None)
    context = DistributedContext(resolve_device(device))
    options = TrainingOptions(recipe, "gha_net", {"backbone": backbone})
    network = create_network(labels, options, context.device)
    dataset = ImageDataset(records, labels, network.preprocessing)
    train_count = min(len(dataset.train_records), max_images)
    if train_count < max(MIN_BRANCH_IMAGES, len(labels)):
        raise pestzoo.PestzooError(
            f"A branch needs {MIN_BRANCH_IMAGES} training images and one of each class, but got "
            f"{train_count} images for {len(labels)} classes. Add images, or raise --max-images."
        )

    extractor, splits = FeatureExtractor(dataset, context, recipe.batch_size), []
    for sample in sample_splits(records, max_images):
        features = extractor.extract(network.members[0], sample, sample=(), map_records=set(sample))
        targets = torch.tensor(dataset.get_targets(sample))
        splits.append(SplitFeatures(sample, features.pooled, features.maps, targets))
    return splits


class Ablation:
    """Fits probes and branches to cached features. Each is fitted once, and its logits are cached.

    Args:
        splits: The features of the training, validation and test split.
        epochs: The number of epochs for each branch.
        device: The device that trains the branches, or None for a GPU if there is one.
    """

    def __init__(
        self, splits: Sequence[SplitFeatures], epochs: int = EPOCHS, device: str | None = None
    ) -> None:
        self.train, self.val, self.test = splits
        self._epochs, self._device = epochs, resolve_device(device)
        self._channels = [feature_map.shape[1] for feature_map in self.train.maps]
        # These caches belong to the instance, so that they do not keep its maps alive.
        self.fit_probe = cache(self._fit_probe)
        self.fit_branch = cache(self._fit_branch)

    def _fit_probe(self, use_deviations: bool) -> tuple[Tensor, Tensor]:
        """Fit the linear probe, and return its validation and test logits."""
        train, deviation_count = self.train, self._channels[-1]
        columns = slice(None) if use_deviations else slice(-deviation_count)
        probe = fit_probe_weights(
            train.features[:, columns],
            train.targets,
            train.records,
            deviation_count if use_deviations else 0,
        )
        val_logits = F.linear(self.val.features[:, columns], *probe)
        return val_logits, F.linear(self.test.features[:, columns], *probe)

    def _fit_branch(self, variant: Variant, seed: int) -> tuple[Tensor, Tensor]:
        """Train a branch, and return its test logits with and without the probe's added."""
        torch.manual_seed(seed)
        branch = variant.create_branch(self._channels).to(self._device)
        class_counts = self.train.targets.bincount().tolist()
        if variant.loss:
            criterion = LOSSES[variant.loss](class_counts)
        else:
            criterion = nn.CrossEntropyLoss(label_smoothing=BRANCH_LABEL_SMOOTHING)
        _, classifier = train_branch(
            branch,
            lambda indices: [feature_map[indices] for feature_map in self.train.maps],
            self.train.targets,
            criterion,
            class_count=len(class_counts),
            seed=seed,
            epochs=self._epochs,
        )
        val_logits = F.linear(self._embed_split(branch, self.val), *classifier)
        test_logits = F.linear(self._embed_split(branch, self.test), *classifier)
        probe_val_logits, probe_test_logits = self.fit_probe(True)
        weights = select_logit_weights(probe_val_logits, val_logits, self.val.targets)
        return weights[0] * probe_test_logits + weights[1] * test_logits, test_logits

    @torch.no_grad()
    def _embed_split(self, branch: nn.Module, split: SplitFeatures) -> Tensor:
        batches = zip(*(feature_map.split(BATCH_SIZE) for feature_map in split.maps), strict=True)
        embeddings = [branch([x.to(self._device).float() for x in maps]).cpu() for maps in batches]
        return torch.cat(embeddings)


def compute_paired_interval(gains: np.ndarray) -> tuple[float, float]:
    """Estimate the mean gain over a baseline.

    Both the images and the seeds are random samples. Their variances are added, which gives a
    conservative interval.

    Args:
        gains: The difference from the baseline's score (seeds, images).

    Returns:
        The mean gain, and the half-width of its 95% confidence interval.
    """
    seed_count, image_count = gains.shape
    image_margin = stats.t.ppf(0.975, image_count - 1) * stats.sem(gains.mean(axis=0))
    seed_margin = 0.0
    if seed_count > 1:
        seed_margin = stats.t.ppf(0.975, seed_count - 1) * stats.sem(gains.mean(axis=1))
    return gains.mean(), np.hypot(image_margin, seed_margin)


def generate_table_lines(
    ablation: Ablation, variants: Mapping[str, Variant], seed_count: int
) -> Iterator[str]:
    """Yield the Markdown table of `variants`, each line as soon as its `seed_count` runs end."""
    targets = ablation.test.targets.numpy()

    def predict_classes(variant: Variant) -> np.ndarray:
        """Return the predictions (2, seeds, images), first with and then without the probe."""
        logits = [torch.stack(ablation.fit_branch(variant, seed)) for seed in range(seed_count)]
        return torch.stack(logits, dim=1).argmax(dim=-1).numpy()

    def format_line(name: str, predictions: np.ndarray, branch_accuracy: str = "") -> str:
        metrics: list[Mapping[str, Any]] = [
            compute_metrics(targets.astype(str).tolist(), row.astype(str).tolist())
            for row in predictions
        ]
        accuracy, *macro_scores = (
            f"{100 * np.mean([scores[key] for scores in metrics]):.1f}"
            for key in ("accuracy", *MACRO_METRICS)
        )
        gain, margin = compute_paired_interval(100.0 * (predictions == targets) - baseline_scores)
        interval = "" if name == baseline_name else f"{gain:+.1f} ± {margin:.1f}"
        return f"| {' | '.join([name, accuracy, interval, *macro_scores, branch_accuracy])} |"

    baseline_name = next(iter(variants))
    baseline_scores = 100.0 * (predict_classes(variants[baseline_name])[0] == targets)
    yield "| Branch | Top-1 | Gain | Precision | Recall | F1 | GM | Top-1 without the probe |"
    yield "|---" * 8 + "|"
    for name, use_deviations in PROBES.items():
        _, logits = ablation.fit_probe(use_deviations)
        yield format_line(name, logits.argmax(dim=1).numpy()[None])
    for name, variant in variants.items():
        predictions, branch_predictions = predict_classes(variant)
        yield format_line(name, predictions, f"{100 * np.mean(branch_predictions == targets):.1f}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parse and validate the command-line arguments `argv`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="class directories or a label table, as for pestzoo train")
    parser.add_argument("--backbone", default=BACKBONE, help="a timm model (default: %(default)s)")
    parser.add_argument(
        "--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all"
    )
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs per row")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="the number of epochs per run")
    parser.add_argument(
        "--max-images", type=int, default=MAX_IMAGES_PER_SPLIT, help="the image limit per split"
    )
    parser.add_argument("--img-size", type=int, help="the input size (default: the backbone's)")
    parser.add_argument("--device", help="the device (default: a GPU if there is one)")
    arguments = parser.parse_args(argv)
    for name in ("seeds", "epochs"):
        if (value := getattr(arguments, name)) < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    return arguments


def main(argv: list[str] | None = None) -> None:
    """Print the tables that the command-line arguments `argv` select."""
    arguments = parse_arguments(argv)
    try:
        splits = extract_split_features(
            arguments.data,
            arguments.backbone,
            arguments.img_size,
            arguments.max_images,
            arguments.device,
        )
    except pestzoo.PestzooError as error:
        sys.exit(f"pestzoo: {error}")
    train_count, val_count, test_count = (len(split.records) for split in splits)
    print(f"{train_count} training, {val_count} validation and {test_count} test images.")
    print(f"Scores are in percent, averaged over {arguments.seeds} seeds.")
    print("Gains are in percentage points, with 95% confidence intervals.")
    ablation = Ablation(splits, arguments.epochs, arguments.device)
    for name in arguments.tables:
        print(f"\n## {name}\n", flush=True)
        for line in generate_table_lines(ablation, TABLES[name], arguments.seeds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
