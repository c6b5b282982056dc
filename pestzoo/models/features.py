"""Feature extraction: one pass of a frozen model that yields all that is later fitted."""

import threading
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pestzoo.models.adapters import TimmAdapter
from pestzoo.models.tracing import pool_layer_input, subsample_features

_MAP_CACHE_FORMAT: dict[str, Any] = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
# `torch.compile` traces a thread-local, whereas a `ContextVar` would split the graph at each hook.
_captured = threading.local()


def register_feature_hooks(layers: Iterable[nn.Module]) -> list[RemovableHandle]:
    """Register the hooks that make the inputs of `layers` available to `capture_features`."""
    return [layer.register_forward_pre_hook(_capture_input) for layer in set(layers)]


@contextmanager
def capture_features() -> Iterator[dict[nn.Module, Tensor]]:
    """Yield a dict that receives each hooked layer's pooled input (B, D), from this thread only."""
    features: dict[nn.Module, Tensor] = {}
    previous, _captured.features = getattr(_captured, "features", None), features
    try:
        yield features
    finally:
        _captured.features = previous


def _capture_input(layer: nn.Module, inputs: tuple[Tensor]) -> None:
    if (features := getattr(_captured, "features", None)) is not None:
        features[layer] = pool_layer_input(layer, inputs[0].detach()).float()


@dataclass(frozen=True)
class Features:
    """A model's features of N images, on the CPU. The large ones are kept only for subsets.

    Attributes:
        pooled: The probe's input (N, D). It is empty if the model has no linear classifier.
        maps: The branch's input maps, each (M, C, H, W) in bfloat16, of M of the images.
        logits: The logits (S, num_classes) of a sample of S images.
        targets: The class indices (S,) of that sample.
        ood: The input (S, D) of each OOD layer for that sample, by the layer's name.
    """

    pooled: Tensor
    maps: list[Tensor]
    logits: Tensor
    targets: Tensor
    ood: dict[str, Tensor]


def concatenate_features(parts: Sequence[Features]) -> Features:
    """Concatenate the rows of `parts`, some of which may be empty."""
    if len(parts) == 1:
        return parts[0]
    return Features(
        torch.cat([part.pooled for part in parts]),
        [torch.cat(level) for level in zip(*(p.maps for p in parts if p.maps), strict=True)],
        torch.cat([part.logits for part in parts]),
        torch.cat([part.targets for part in parts]),
        {name: torch.cat([part.ood[name] for part in parts]) for name in parts[0].ood},
    )


@torch.no_grad()
def extract_features(
    adapter: TimmAdapter,
    batches: Iterable[tuple[Tensor, Tensor]],
    image_count: int,
    *,
    sample_indices: Container[int] | None = None,
    map_indices: Collection[int] = (),
) -> Features:
    """Run a single model in evaluation mode over `batches`, and collect its features.

    Args:
        adapter: The model's adapter.
        batches: Normalized images (B, C, H, W) on the model's device, and class indices (B,). Under
            float16 autocast, a batch that overflows is repeated in float32.
        image_count: The number of images in all batches.
        sample_indices: The images whose logits, targets and OOD features to keep. By default all.
        map_indices: The images whose branch input maps to keep.

    Returns:
        The features, in the order of `batches`.
    """
    pooled, start, map_count = torch.empty(0), 0, 0
    maps, batch_maps = list[Tensor](), list[Tensor]()
    # The empty tensors make the result valid for a process whose shard has no images.
    logits, targets = [torch.empty(0)], [torch.empty(0, dtype=torch.long)]
    ood = {name: [torch.empty(0)] for name in adapter.ood_layers}
    layers = filter(None, [*adapter.ood_layers.values(), adapter.probe_layer])
    with ExitStack() as handles, capture_features() as layer_inputs:
        for handle in register_feature_hooks(layers):
            handles.enter_context(handle)
        if adapter.branch is not None:
            handle = adapter.branch.register_forward_pre_hook(lambda _, x: batch_maps.extend(x[0]))
            handles.enter_context(handle)
        for images, batch_targets in batches:
            batch_maps.clear()
            batch_logits, indices = adapter.model(images), range(start, start + len(images))
            if batch_logits.dtype == torch.float16 and not batch_logits.isfinite().all():
                batch_maps.clear()
                with torch.autocast(images.device.type, enabled=False):
                    batch_logits = adapter.model(images)
            # The large tensors are preallocated, since concatenation would double their memory.
            if adapter.probe_layer is not None:
                probe_input = layer_inputs[adapter.probe_layer]
                pooled = pooled if start else torch.empty(image_count, probe_input.shape[1])
                pooled[indices.start : indices.stop] = probe_input
            if rows := [index - start for index in indices if index in map_indices]:
                shapes = [(len(map_indices), *x.shape[1:]) for x in batch_maps]
                maps = maps or [torch.empty(shape, **_MAP_CACHE_FORMAT) for shape in shapes]
                for cache, batch_map in zip(maps, batch_maps, strict=True):
                    cache[map_count : map_count + len(rows)] = batch_map[rows]
                map_count += len(rows)
            # Indexing copies, whereas a view of the class token would keep all tokens in memory.
            rows = [i - start for i in indices if sample_indices is None or i in sample_indices]
            logits.append(batch_logits[rows].float().cpu())
            targets.append(batch_targets[rows].cpu())
            for name, layer in adapter.ood_layers.items():
                ood[name].append(subsample_features(layer_inputs[layer])[rows].cpu())
            start = indices.stop
    ood_features = {name: torch.cat(parts) for name, parts in ood.items()}
    return Features(pooled, maps, torch.cat(logits), torch.cat(targets), ood_features)
