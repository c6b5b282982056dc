"""The teacher's single pass over the training images, and its outputs for an augmented batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import batched, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo._utils.devices import copy_to_device, create_autocast
from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option, log_info, log_warning
from pestzoo.data.augmentation import create_sampling_grid
from pestzoo.data.loader import MicroBatch
from pestzoo.inference.backends.onednn import OneDnnMlps
from pestzoo.models.tracing import create_dummy_batch, supports_precision
from pestzoo.training.feature_extraction import FeatureExtractor, merge_rows
from pestzoo.training.map_cache import MapCache, compute_cache_capacity
from pestzoo.training.teacher import Teacher

# The maximum number of evenly spaced training images whose maps give the channel statistics.
STATISTICS_SAMPLE_SIZE = 512
MIN_CHANNEL_STD = 1e-3


@dataclass(frozen=True)
class TeacherCache:
    """The teacher's outputs for each training image, without augmentation.

    Attributes:
        logits: The calibrated logits (N, num_classes), in the student's class order.
        maps: The last feature map of each image.
        mean: The mean (1, C, 1, 1) of each channel of the maps, on the training device.
        std: The standard deviation (1, C, 1, 1) of each channel.
    """

    logits: Tensor
    maps: MapCache
    mean: Tensor
    std: Tensor

    def load_targets(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the logits (B, num_classes) and standardized maps (B, C, h, w) for `batch`.

        Each map is cropped, flipped and rotated as the batch's image was.
        """
        device, indices = self.mean.device, torch.tensor(batch.indices)
        maps = copy_to_device(self.maps.read(indices)[0], device).float()
        grid = create_sampling_grid(batch.matrices, maps.shape[2:], device)
        maps = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
        return copy_to_device(self.logits[indices], device), (maps - self.mean) / self.std


@contextmanager
def create_teacher_cache(
    teacher: Teacher, extractor: FeatureExtractor, directory: Path, precision: str
) -> Iterator[TeacherCache]:
    """Run the teacher once on each training image. Every process gets all of its outputs.

    Args:
        teacher: The teacher.
        extractor: The student's extractor, which has the images and the processes.
        directory: The directory for maps that exceed the memory limit.
        precision: The precision to compute in. float32 replaces float16, which could overflow.

    Raises:
        PestzooError: An output of the teacher is not finite.
    """
    device, logits = extractor.context.device, []
    precision = "float32" if precision == "float16" else precision
    is_spatial = extractor.context.run_on_main(
        _can_cache_spatial_maps, teacher, extractor, directory
    )
    with MapCache(directory) as maps:
        for batch_logits, batch_maps in _iter_outputs(teacher, extractor, precision):
            if not (batch_logits.isfinite().all() and batch_maps.isfinite().all()):
                raise PestzooError(f"The outputs of the teacher {teacher.name} are not finite.")
            logits.append(batch_logits)
            maps.append([batch_maps if is_spatial else F.adaptive_avg_pool2d(batch_maps, 1)])
        image_count = len(extractor.dataset.train_records)
        indices = torch.arange(0, image_count, math.ceil(image_count / STATISTICS_SAMPLE_SIZE))
        sample = maps.read(indices)[0].to(device).float()
        std, mean = torch.std_mean(sample, dim=(0, 2, 3), keepdim=True)
        del sample
        yield TeacherCache(torch.cat(logits), maps, mean, std.clamp(min=MIN_CHANNEL_STD))


@torch.no_grad()
def _can_cache_spatial_maps(teacher: Teacher, extractor: FeatureExtractor, directory: Path) -> bool:
    """Return whether the teacher's maps span the images that the student crops, and fit on disk."""
    preprocessing, adapter = teacher.preprocessing, teacher.adapter
    covers_image = preprocessing.crop_mode == "squash" and preprocessing.crop_pct == 1
    if not covers_image or extractor.dataset.preprocessing.crop_mode == "border":
        log_info(
            "The student learns only from the average of the teacher's feature map, as one of the "
            "two models crops or pads its input."
        )
        return False
    maps = adapter.forward_with_last_map(create_dummy_batch(adapter.model, adapter.input_size))[0]
    image_count = len(extractor.dataset.train_records) * extractor.context.world_size
    if compute_cache_capacity(directory, maps[0].numel()) >= image_count:
        return True
    log_warning(
        f"The teacher's feature maps do not fit in {directory}, so the student learns only from "
        f"their averages. {format_option('state_dir')} can select a larger disk."
    )
    return False


def _iter_outputs(
    teacher: Teacher, extractor: FeatureExtractor, precision: str
) -> Iterator[Sequence[Tensor]]:
    """Yield the float32 logits and maps of the training images on the CPU, in their order."""
    context, adapter, records = extractor.context, teacher.adapter, extractor.dataset.train_records
    class_indices = [teacher.class_indices[label] for label in extractor.dataset.labels]
    extractor = replace(
        extractor, dataset=extractor.dataset.copy_with_preprocessing(teacher.preprocessing)
    )
    mlps = OneDnnMlps(adapter.model.to(context.device))
    mlps.verifies_weights = False
    if precision != "float32" and not supports_precision(
        precision, adapter.model, adapter.input_size
    ):
        precision = "float32"
    batch_size = extractor.select_batch_size(adapter.input_size)
    batches = extractor.iter_batches(
        adapter.members[0],
        context.shard(records),
        batch_size,
        precision,
        title="Teacher",
        cache=False,
    )
    with closing(batches):
        for chunk in batched(records, batch_size * context.world_size):
            outputs = []
            for images, _ in islice(batches, 1):  # A process has no batch of a short last chunk.
                onednn = mlps.enable(bfloat16=precision == "bfloat16")
                with torch.no_grad(), create_autocast(context.device, precision), onednn:
                    maps, logits = adapter.forward_with_last_map(images)
                logits = logits[:, class_indices].float() / teacher.temperature
                outputs = [logits.cpu(), maps.float().cpu()]
            shards = list(filter(None, context.gather(outputs)))
            ranks = torch.arange(len(chunk)) % context.world_size
            yield [merge_rows(parts, ranks) for parts in zip(*shards, strict=True)]
    adapter.model.cpu()
