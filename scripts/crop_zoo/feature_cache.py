"""The default backbone's features of single images, in a disk cache that all crop models share.

Each view of an image has one file, which is named by the image's digest and appears atomically. So
an interrupted extraction resumes, and several processes can fill the cache at once.
"""

from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.result_files import ROOT
from pestzoo._utils.devices import resolve_device
from pestzoo._utils.files import make_temporary_path
from pestzoo._utils.logging import create_progress_bar
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.records import Record
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.model_factory import create_network
from pestzoo.training.network import Network
from pestzoo.training.options import TrainingOptions

ARCHITECTURE = "gha_net"
CACHE_DIRECTORY = ROOT / "runs/features"
CHUNK_SIZE = 256
MAX_BATCH_SIZE = 64
MAP_KEYS = ("fine", "middle", "coarse")


def create_crop_network(labels: Sequence[str]) -> Network:
    """Create the crop models' architecture with an untrained head, on a GPU if there is one."""
    return create_network(labels, TrainingOptions(model=ARCHITECTURE), resolve_device(None))


def extract_missing_features(records: Iterable[Record]) -> None:
    """Run the backbone in float32 on those `records` that the cache lacks, and add them to it."""
    if not (missing := [record for record in records if not _get_path(record).exists()]):
        return
    labels = sorted({record.label for record in missing})
    network = create_crop_network(labels)
    dataset = ImageDataset([], labels, network.preprocessing)
    extractor = FeatureExtractor(dataset, DistributedContext(resolve_device(None)), MAX_BATCH_SIZE)
    with create_progress_bar("Filling the feature cache", len(missing)) as progress_bar:
        for chunk in batched(missing, CHUNK_SIZE):
            features = extractor.extract(network.members[0], chunk, sample=(), map_records={*chunk})
            for record, pooled, *maps in zip(chunk, features.pooled, *features.maps, strict=True):
                levels = (feature_map.permute(1, 2, 0) for feature_map in maps)
                _write_tensors(record, dict(zip(MAP_KEYS, levels, strict=True), pooled=pooled))
            progress_bar.update(len(chunk))


def read_pooled_features(records: Sequence[Record]) -> Tensor:
    """Return the probe's input (N, D) for `records`, after extracting any that is not cached."""
    extract_missing_features(records)
    return _read_tensors(records, ["pooled"])[0]


def read_maps(records: Sequence[Record]) -> list[Tensor]:
    """Return the branch's input maps, each (N, C, H, W) in bfloat16, for cached `records`."""
    return [level.permute(0, 3, 1, 2) for level in _read_tensors(records, MAP_KEYS)]


def _get_path(record: Record) -> Path:
    return CACHE_DIRECTORY / record.digest[:2] / f"{record.digest}-{record.view}.safetensors"


def _write_tensors(record: Record, tensors: dict[str, Tensor]) -> None:
    path = _get_path(record)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    safetensors.torch.save_file(tensors, temporary_path)
    temporary_path.replace(path)


def _read_tensors(records: Sequence[Record], keys: Sequence[str]) -> list[Tensor]:
    rows = []
    for record in records:
        with safetensors.safe_open(_get_path(record), "pt") as file:
            # A view would keep the file mapped, and a process can map only about 65,000 files.
            rows.append([file.get_tensor(key).clone() for key in keys])
    return [torch.stack(column) for column in zip(*rows, strict=True)]
