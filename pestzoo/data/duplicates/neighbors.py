"""Nearest-neighbor search over image descriptors, which proposes the pairs to align."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_BATCH_SIZE = 256
# The top-k search first reduces each block of this many scores to its maximum.
_BLOCK_SIZE = 64
_RING_RADII = torch.linspace(0.07, 0.45, 6)
_ANGLE_COUNT, _HARMONIC_COUNT = 32, 8


def normalize_descriptors(descriptors: Sequence[np.ndarray]) -> Tensor:
    """Stack N descriptors as (N, D), subtract their mean, and scale each to unit length."""
    stacked = torch.from_numpy(np.stack(descriptors))
    return F.normalize(stacked - stacked.mean(dim=0))


def compute_ring_descriptors(thumbnails: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Compute the magnitudes of the angular Fourier coefficients on rings about the center.

    They are invariant to flips, rotations, brightness and contrast, and need no color.

    Returns:
        A (48,) descriptor for each (S, S) thumbnail.
    """
    angles = torch.arange(_ANGLE_COUNT) * 2 * torch.pi / _ANGLE_COUNT
    points = _RING_RADII[:, None, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    descriptors: list[np.ndarray] = []
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        images = torch.from_numpy(np.stack(thumbnails[start : start + _BATCH_SIZE])).float()
        rings = F.grid_sample(F.avg_pool2d(images[None], 2), points[None], align_corners=False)[0]
        rings = rings - rings.mean(dim=(1, 2), keepdim=True)
        magnitudes = torch.fft.rfft(rings)[..., :_HARMONIC_COUNT].abs()
        descriptors.extend(F.normalize(magnitudes.sqrt().flatten(1)).numpy())
    return descriptors


def find_nearest_neighbors(
    descriptors: Tensor, queries: np.ndarray, components: np.ndarray, neighbor_count: int
) -> np.ndarray:
    """Find the rows of (N, D) `descriptors` that have the largest dot product with each query.

    Args:
        descriptors: (N, D) unit vectors.
        queries: (Q,) row indices.
        components: (N,) labels from 0. Rows in a query's own component rank last.
        neighbor_count: The number of neighbors per query.

    Returns:
        (Q, min(neighbor_count, N)) row indices.
    """
    row_count = len(descriptors)
    neighbor_count = min(neighbor_count, row_count)
    padded = F.pad(descriptors, (0, 0, 0, -row_count % _BLOCK_SIZE))
    members = np.split(components.argsort(), np.bincount(components).cumsum()[:-1])
    buffer = torch.empty(_BATCH_SIZE, len(padded))
    neighbors = np.empty((len(queries), neighbor_count), dtype=int)
    for start in range(0, len(queries), _BATCH_SIZE):
        batch = queries[start : start + _BATCH_SIZE]
        scores = torch.matmul(descriptors[batch], padded.T, out=buffer[: len(batch)])
        scores[:, row_count:] = -torch.inf
        for row, component in zip(scores.numpy(), components[batch], strict=True):
            row[members[component]] = -2
        neighbors[start : start + _BATCH_SIZE] = _find_top_columns(scores, neighbor_count).numpy()
    return neighbors


def _find_top_columns(scores: Tensor, count: int) -> Tensor:
    """Return `scores.topk(count).indices` for (Q, N) `scores`, in a fraction of its time."""
    blocks = scores.unflatten(1, (-1, _BLOCK_SIZE))
    top_blocks = blocks.amax(dim=2).topk(min(count, blocks.shape[1])).indices
    columns = (top_blocks[:, :, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)).flatten(1)
    return columns.gather(1, scores.gather(1, columns).topk(count).indices)
