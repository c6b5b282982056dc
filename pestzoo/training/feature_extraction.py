"""Feature extraction from a run's images, sharded over its processes."""

import math
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from pestzoo._utils.devices import create_autocast, is_channels_last_faster
from pestzoo._utils.logging import create_progress_bar
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.loader import iter_evaluation_batches
from pestzoo.data.records import Record
from pestzoo.inference.backends.onednn import OneDnnMlps
from pestzoo.inference.batching import select_batch_size
from pestzoo.models.adapters import TimmAdapter
from pestzoo.models.features import Features, concatenate_features, extract_features
from pestzoo.training.distributed import DistributedContext

# With `store_maps`, each process holds the maps of this many images, rounded up to whole batches.
IMAGES_PER_CHUNK = 64


@dataclass(frozen=True)
class FeatureExtractor:
    """Runs a model in evaluation mode on images without augmentation.

    Attributes:
        dataset: The images.
        context: The processes that share the work.
        max_batch_size: The maximum number of images in a forward pass, on a device other than a
            CUDA GPU, whose free memory decides.
    """

    dataset: ImageDataset
    context: DistributedContext
    max_batch_size: int

    def extract(
        self,
        member: TimmAdapter,
        records: Sequence[Record],
        *,
        sample: Container[Record] | None = None,
        map_records: Container[Record] = (),
        store_maps: Callable[[list[Tensor]], None] | None = None,
        precision: str = "float32",
    ) -> Features:
        """Extract the features of `records`. Every process gets all of them, in that order.

        Args:
            member: The model.
            records: The images.
            sample: The records whose logits and OOD features to keep, by default all. It marks the
                probe's single pass over the training set, which shows progress and is not cached.
            map_records: The records whose branch input maps to keep.
            store_maps: If set, the main process calls it with those maps, one chunk of images at a
                time, and the result has no maps.
            precision: The name of the dtype to compute in. A batch that overflows in it is repeated
                in float32.
        """
        context = self.context
        batch_size = self.select_batch_size(member.input_size)
        title = "" if sample is None else "Frozen features"
        batches = self.iter_batches(
            member, context.shard(records), batch_size, precision, title=title, cache=sample is None
        )
        record_count = max(1, len(records))  # Without records, one chunk gives the empty result.
        batch_count = math.ceil(IMAGES_PER_CHUNK / batch_size) if store_maps else record_count
        chunk_size, parts = batch_count * batch_size * context.world_size, []
        member.model.eval()
        # When it is disabled, this also overrides the autocast of a calling program.
        autocast = create_autocast(context.device, precision)
        onednn = OneDnnMlps(member.model).enable(bfloat16=precision == "bfloat16")
        with closing(batches), autocast, onednn:
            for start in range(0, record_count, chunk_size):
                chunk = records[start : start + chunk_size]
                is_sampled = [sample is None or record in sample for record in chunk]
                has_maps = [record in map_records for record in chunk]
                features = extract_features(
                    member,
                    islice(batches, batch_count),
                    len(context.shard(chunk)),
                    sample_indices={i for i, flag in enumerate(context.shard(is_sampled)) if flag},
                    map_indices={i for i, flag in enumerate(context.shard(has_maps)) if flag},
                )
                features = merge_shards(context.gather(features), is_sampled, has_maps)
                if store_maps and features.maps:
                    context.run_on_main(store_maps, features.maps)
                    features = replace(features, maps=[])
                parts.append(features)
        return concatenate_features(parts)

    def select_batch_size(self, input_size: Sequence[int]) -> int:
        """Return the batch size for inputs of `input_size` (3, H, W), equal in all processes."""
        batch_size = select_batch_size(self.context.device, input_size, self.max_batch_size)
        return min(self.context.gather(batch_size))

    def iter_batches(
        self,
        member: TimmAdapter,
        records: Sequence[Record],
        batch_size: int,
        precision: str,
        *,
        title: str,
        cache: bool,
    ) -> Generator[tuple[Tensor, Tensor]]:
        """Yield the normalized images of `records` for `member`, with their class indices.

        A non-empty `title` shows a progress bar. With `cache`, the dataset keeps the images.
        """
        dataset, device = self.dataset, self.context.device
        channels_last = member.trace.supports_channels_last and is_channels_last_faster(
            device.type, precision
        )
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        batches = iter_evaluation_batches(dataset, records, batch_size, device, cache=cache)
        with create_progress_bar(title, len(records), delay=2, hide=not title) as progress_bar:
            for pixels, targets in batches:
                images = dataset.preprocessing.normalize(pixels)
                yield images.contiguous(memory_format=memory_format), targets
                progress_bar.update(len(images))


def merge_shards(
    shards: Sequence[Features], is_sampled: Sequence[bool], has_maps: Sequence[bool]
) -> Features:
    """Merge the features of all processes into dataset order.

    Args:
        shards: The features of each rank, for the images that `DistributedContext.shard` gave it.
        is_sampled: For each image, whether its logits, target and OOD features were kept.
        has_maps: For each image, whether its maps were kept.
    """
    if len(shards) == 1:
        return shards[0]
    ranks = torch.arange(len(is_sampled)) % len(shards)
    sample_ranks, map_ranks = (ranks[torch.tensor(x).bool()] for x in (is_sampled, has_maps))
    map_count = max(len(shard.maps) for shard in shards)
    maps = [shard.maps or [torch.empty(0)] * map_count for shard in shards]
    return Features(
        pooled=merge_rows([shard.pooled for shard in shards], ranks),
        maps=[merge_rows(level, map_ranks) for level in zip(*maps, strict=True)],
        logits=merge_rows([shard.logits for shard in shards], sample_ranks),
        targets=merge_rows([shard.targets for shard in shards], sample_ranks),
        ood={
            name: merge_rows([shard.ood[name] for shard in shards], sample_ranks)
            for name in shards[0].ood
        },
    )


def merge_rows(tensors: Sequence[Tensor], row_ranks: Tensor) -> Tensor:
    """Merge `tensors`, so that row i is the next row of `tensors[row_ranks[i]]`."""
    template = max(tensors, key=len)
    if not len(template):
        return template
    memory_format = torch.channels_last if template.ndim == 4 else torch.contiguous_format
    shape = (len(row_ranks), *template.shape[1:])
    merged = torch.empty(shape, dtype=template.dtype, memory_format=memory_format)
    for rank, tensor in enumerate(tensors):
        if len(tensor):
            merged[row_ranks == rank] = tensor
    return merged
