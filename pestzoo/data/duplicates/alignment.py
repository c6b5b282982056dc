"""Affine registration of pairs of thumbnails, to test whether they show the same pixels.

Similar images have similar colors and outlines. Only duplicates also have the same fine detail.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo.data.duplicates.corner_fill import detect_corner_fill
from pestzoo.data.duplicates.warp_search import (
    SEARCH_SIDE,
    WarpSearch,
    find_best_warp,
    get_pixel_grid,
    stack_orientations,
)

# For each pyramid level: its side, its number of Gauss-Newton steps, and the detail correlation
# below which a pair is dropped after those steps.
_PYRAMID_LEVELS = ((16, 4, 0.3), (32, 4, 0.4), (64, 2, None))
_MIN_OVERLAP = 0.5
# The variance, in squared gray levels, below which detail is treated as noise.
_NOISE_VARIANCE = 1.0


class Match(NamedTuple):
    """A pair of thumbnails whose fine detail correlates after alignment.

    Attributes:
        batch_index: The index of the pair in its batch.
        similarity: The correlation of the fine detail, outside any corner fill.
        difference: The largest local difference in gray levels that brightness and contrast do not
            explain.
        textured_fraction: The fraction of an image that has fine detail; the lower of the two.
    """

    batch_index: int
    similarity: float
    difference: float
    textured_fraction: float


def match_thumbnails(first: Tensor, second: Tensor, search: WarpSearch) -> list[Match]:
    """Align pairs of (N, 64, 64) grayscale thumbnails, starting from the best warp in `search`.

    Returns:
        The pairs whose similarity exceeds `search.min_similarity`.
    """
    indices, source, target, warp = _initialize_alignment(first, second, search)
    for side, step_count, min_correlation in _PYRAMID_LEVELS:
        if not len(indices):
            return []
        level_source, level_target = (
            _reduce_resolution(source, side),
            _reduce_resolution(target, side),
        )
        for _ in range(step_count):
            warp = _refine_warp(level_source, level_target, warp, search.free_parameters)
        if min_correlation is not None:
            warped, overlap = _warp_images(level_source, warp)
            weights = overlap * _get_center_weights(side)
            details = _extract_detail(warped, 1), _extract_detail(level_target, 1)
            keep = _compute_correlation(*details, weights) > min_correlation
            indices, source, target, warp = indices[keep], source[keep], target[keep], warp[keep]

    columns = indices, *_measure_alignment(source, target, warp)
    matches = map(Match._make, zip(*(column.tolist() for column in columns), strict=True))
    return [match for match in matches if match.similarity > search.min_similarity]


def _measure_alignment(
    source: Tensor, target: Tensor, warp: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compare (N, 1, 64, 64) `target` with `source` under (N, 2, 3) `warp`.

    Returns:
        The similarity, difference and textured fraction that `Match` describes, each (N,).
    """
    _, source_mask, source_textured_fraction = _analyze_content(source)
    target_detail, target_mask, target_textured_fraction = _analyze_content(target)
    warped_channels, overlap = _warp_images(torch.cat([source, source_mask], dim=1), warp)
    warped, warped_mask = warped_channels.split(1, dim=1)
    weights = overlap * warped_mask * target_mask
    similarity = _compute_correlation(_extract_detail(warped, 3), target_detail, weights)
    has_overlap = overlap.mean(dim=(1, 2, 3)) > _MIN_OVERLAP

    residual = target - _match_intensity(warped, target, overlap)
    # Resizing blurs in pixels from beyond a crop's edge, so the border differs even in duplicates.
    local_residual = _blur_images(residual * overlap, 3)[:, :, 2:-2, 2:-2]
    return (
        similarity * has_overlap,
        local_residual.abs().amax(dim=(1, 2, 3)),
        source_textured_fraction.minimum(target_textured_fraction),
    )


def _analyze_content(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Separate the content of (N, 1, S, S) `images` from corner fill, which others may share.

    Returns:
        The fine detail (N, 1, S, S), a mask (N, 1, S, S) that is 1 over 4 pixels from any fill,
        and the fraction (N,) of the area outside the fill that has detail within that mask.
    """
    detail, fill = _extract_detail(images, 3), detect_corner_fill(images)
    mask = (_blur_images(fill, 9) == 0).float()
    is_textured = _blur_images(detail.square(), 5) > 0.05
    return detail, mask, _compute_weighted_mean(mask * is_textured, 1 - fill).flatten()


def _initialize_alignment(
    first: Tensor, second: Tensor, search: WarpSearch
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Search both directions of each pair, and keep the M pairs that pass `search.min_correlation`.

    Returns:
        Their indices (M,), the source images (M, 1, 64, 64), the target images (M, 1, 64, 64) in
        the orientation that matches, and the warps (M, 2, 3).
    """
    pair_count = len(first)
    images = torch.cat([first, second])
    coarse = _reduce_resolution(images.float(), SEARCH_SIDE)
    correlation, warp, orientation = find_best_warp(search, coarse, coarse.roll(pair_count, 0))
    correlation, direction = correlation.view(2, pair_count).max(dim=0)
    indices = (correlation > search.min_correlation).nonzero()[:, 0]
    rows = indices + pair_count * direction[indices]
    source, target = images[rows], images[rows - pair_count]
    pixel_indices = stack_orientations(torch.arange(first[0].numel()).view_as(first[:1]))[0]
    target = target.flatten(1).gather(1, pixel_indices.flatten(1)[orientation[rows]])
    return indices, source[:, None].float(), target.view_as(source)[:, None].float(), warp[rows]


def _reduce_resolution(images: Tensor, side: int) -> Tensor:
    """Average (..., S, S) `images` down to (..., side, side)."""
    factor = images.shape[-1] // side
    if factor == 1:
        return images
    pooling = torch.eye(side).repeat_interleave(factor, dim=1) / factor
    return pooling @ (images @ pooling.T)


@cache
def _get_homogeneous_grid(side: int) -> Tensor:
    """Return the (3, side²) coordinates x, y and 1 of an image's pixels."""
    return F.pad(get_pixel_grid(side), (0, 1), value=1).T.contiguous()


@cache
def _get_center_weights(side: int) -> Tensor:
    """Return (side, side) Gaussian weights, which suppress the corners."""
    return (-1.5 * get_pixel_grid(side).square().sum(dim=1)).exp().view(side, side)


def _warp_images(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """Resample (N, C, S, S) `images` by (N, 2, 3) `warp`.

    Returns:
        The warped images, and an (N, 1, S, S) mask that is 1 where a sample lies inside its image.
    """
    side = images.shape[2]
    grid = (warp @ _get_homogeneous_grid(side)).unflatten(2, (side, side))
    warped = F.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )
    return warped, (grid.abs().amax(dim=1, keepdim=True) < 1).float()


def _refine_warp(source: Tensor, target: Tensor, warp: Tensor, free_parameters: Tensor) -> Tensor:
    """Take one Gauss-Newton step on the entries of (N, 2, 3) `warp` that `free_parameters` marks.

    `source` and `target` are (N, 1, S, S). Contrast and brightness are fitted too, and discarded.
    """
    side = source.shape[2]
    warped, overlap = _warp_images(source, warp)
    weights = (overlap * _get_center_weights(side).sqrt()).flatten(2)
    gradient_y, gradient_x = torch.gradient(warped, spacing=2 / side, dim=(2, 3))
    grid_x, grid_y = free_parameters[:, :, None] * _get_homogeneous_grid(side)
    # The rows are the derivatives by the 6 warp parameters, contrast and brightness, and `target`.
    rows = torch.empty(len(warp), 9, side**2)
    torch.mul(gradient_x.flatten(2) * weights, grid_x, out=rows[:, :3])
    torch.mul(gradient_y.flatten(2) * weights, grid_y, out=rows[:, 3:6])
    rows[:, 6:7], rows[:, 7:8] = warped.flatten(2) * weights, weights
    rows[:, 8:] = target.flatten(2) * weights
    normal, right_side = (rows @ rows.mT).double()[:, :8].split(8, dim=2)
    damped = normal + torch.diag_embed(1e-4 * normal.diagonal(dim1=1, dim2=2) + 1)
    solution = torch.linalg.solve(damped, right_side)[..., 0].float()
    step = (solution[:, :6] / solution[:, 6:7].clamp(min=0.1)).clamp(-0.1, 0.1).view(-1, 2, 3)
    return warp + warp[:, :, :2] @ step


def _blur_images(images: Tensor, size: int) -> Tensor:
    """Apply a box filter of `size` × `size` pixels to (N, 1, S, S) `images`."""
    if size == 1:
        return images
    positions = torch.arange(images.shape[2])
    box = F.normalize(((positions - positions[:, None]).abs() <= size // 2).float(), p=1, dim=1)
    return box @ (images @ box.T)


def _extract_detail(images: Tensor, size: int) -> Tensor:
    """Band-pass (N, 1, S, S) `images` between box filters of `size` and `size` + 2 pixels.

    The local contrast is normalized, so that one strong outline does not outweigh the rest.
    """
    detail = _blur_images(images, size) - _blur_images(images, size + 2)
    return detail / (_blur_images(detail.square(), size + 4) + _NOISE_VARIANCE).sqrt()


def _compute_weighted_mean(images: Tensor, weights: Tensor) -> Tensor:
    """Average (N, 1, S, S) `images` to (N, 1, 1, 1)."""
    total = (images * weights).sum(dim=(2, 3), keepdim=True)
    return total / weights.sum(dim=(2, 3), keepdim=True).clamp(min=1)


def _match_intensity(images: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Fit the brightness and contrast of (N, 1, S, S) `images` to `target` by least squares."""
    centered = images - _compute_weighted_mean(images, weights)
    variance = _compute_weighted_mean(centered.square(), weights).clamp(min=0.01)
    gain = _compute_weighted_mean(centered * target, weights) / variance
    return centered * gain + _compute_weighted_mean(target, weights)


def _compute_correlation(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return the (N,) weighted correlation of (N, 1, S, S) images; near 0 for a constant image."""
    first, second = (x - _compute_weighted_mean(x, weights) for x in (first, second))
    covariance, first_variance, second_variance = (
        _compute_weighted_mean(product, weights)
        for product in (first * second, first.square(), second.square())
    )
    return (covariance / (first_variance * second_variance).sqrt().clamp(min=0.01)).flatten()
