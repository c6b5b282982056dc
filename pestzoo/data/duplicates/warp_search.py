"""Exhaustive searches at low resolution for the warp that maps one thumbnail onto another.

A warp is a (2, 3) affine matrix from the (x, y, 1) coordinates of a target image to the (x, y)
coordinates of a source image. Both axes run from −1 to 1, as in `torch.nn.functional.grid_sample`.
"""

from abc import ABC, abstractmethod
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

SEARCH_SIDE = 16
ORIENTATION_COUNT = 8
_VIEW_SIDE = 8

_MAX_ANGLE = 15
# The thumbnail of a non-square image is resized anisotropically, which turns a rotation into a
# shear. The aspect ratio at the time of the rotation is unknown, so all of these are searched.
_ASPECT_RATIOS = (1, 4 / 3, 3 / 4, 2, 1 / 2)
# Every rotation warp is within this Frobenius distance of one that is searched.
_WARP_TOLERANCE = 0.12
# Rotations are compared within this radius of the center, which no filled corner reaches.
_VIEW_RADIUS = 0.65


class WarpSearch(ABC):
    """A finite family of warps, and the thresholds for the pairs that it aligns.

    Attributes:
        warps: (K, 2, 3). The first is the identity.
        free_parameters: (2, 3). It is 1 for the entries of a warp that are refined, else 0.
        min_correlation: A pair whose best view correlates less is not refined.
        min_similarity: A refined pair whose fine detail correlates less is not a match.
    """

    warps: Tensor
    free_parameters: Tensor
    min_correlation: float
    min_similarity: float

    @abstractmethod
    def render_views(self, images: Tensor, view_count: int | None = None) -> Tensor:
        """Render (N, 16, 16) `images` under the first `view_count` warps, as (N, K, D)."""


class CropSearch(WarpSearch):
    """The crops that keep at least 70% of each axis, in steps of 10%."""

    free_parameters = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]])
    min_correlation = 0.7
    min_similarity = 0.7

    def __init__(self) -> None:
        windows = [
            (1 - cropped_tenths / 10, (2 * start - cropped_tenths) / 10)
            for cropped_tenths in range(4)
            for start in range(cropped_tenths + 1)
        ]
        self.warps = torch.tensor(
            [
                [[width, 0, center_x], [0, height, center_y]]
                for width, center_x in windows
                for height, center_y in windows
            ]
        )
        sizes, centers = torch.tensor(windows).T[:, :, None]
        sample_positions = _get_pixel_centers(_VIEW_SIDE) * sizes + centers
        offsets = (sample_positions[:, :, None] - _get_pixel_centers(SEARCH_SIDE)) / sizes[:, None]
        self._resampling = _compute_gaussian_weights(offsets, 1 / _VIEW_SIDE)

    def render_views(self, images: Tensor, view_count: int | None = None) -> Tensor:
        """Resample the first `view_count` crops of (N, 16, 16) `images` to 8 × 8, as (N, K, 64)."""
        weights = self._resampling[:view_count]
        views = torch.einsum("yih,nhw,xjw->nxyij", weights, images, weights)
        return views.flatten(1, 2).flatten(2)[:, :view_count]


class RotationSearch(WarpSearch):
    """The warps between two versions of an image, each rotated about its center by up to 15°."""

    free_parameters = torch.ones(2, 3)
    min_correlation = 0.75
    # With six free parameters, different images reach a higher similarity than with four.
    min_similarity = 0.8

    def __init__(self) -> None:
        matrices = _select_covering_subset(_enumerate_relative_rotations())
        self.warps = F.pad(matrices, (0, 1))
        points = get_pixel_grid(_VIEW_SIDE)
        points = _VIEW_RADIUS * points[points.norm(dim=1) < 1]
        source_pixels = get_pixel_grid(SEARCH_SIDE) @ matrices.inverse().mT
        distances = (points[:, None] - source_pixels[:, None]).norm(dim=3)
        # A difference of Gaussians removes the shading that similar images have in common.
        sigma = _VIEW_RADIUS / _VIEW_SIDE
        narrow, wide = (_compute_gaussian_weights(distances, s) for s in (sigma, 2 * sigma))
        self._filters = narrow - wide

    def render_views(self, images: Tensor, view_count: int | None = None) -> Tensor:
        """Band-pass the center of (N, 16, 16) `images` under `view_count` warps, as (N, K, D)."""
        filters = self._filters[:view_count]
        return (images.flatten(1) @ filters.flatten(0, 1).T).unflatten(1, filters.shape[:2])


@cache
def get_warp_searches() -> tuple[CropSearch, RotationSearch]:
    """Return both searches, whose filters are computed on the first call."""
    return CropSearch(), RotationSearch()


def find_best_warp(
    search: WarpSearch, source: Tensor, target: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Match every view of `source` against every orientation of `target`, both (N, 16, 16).

    Returns:
        The best correlation (N,), its warp (N, 2, 3), and its orientation (N,) as an index into
        the result of `stack_orientations`.
    """
    source_views = search.render_views(source)
    target_views = search.render_views(stack_orientations(target).flatten(0, 1), 1)
    target_views = target_views.reshape(len(target), ORIENTATION_COUNT, -1)
    correlations = _standardize_views(source_views) @ _standardize_views(target_views).mT
    correlation, index = correlations.flatten(1).max(dim=1)
    return correlation, search.warps[index // ORIENTATION_COUNT], index % ORIENTATION_COUNT


def stack_orientations(images: Tensor) -> Tensor:
    """Stack all flips and 90° rotations of (N, S, S) `images` as (N, 8, S, S)."""
    return torch.stack([x.rot90(k, (1, 2)) for x in (images, images.mT) for k in range(4)], dim=1)


def _get_pixel_centers(side: int) -> Tensor:
    """Return the (side,) coordinates of the pixel centers along one axis."""
    return (2 * torch.arange(side) + 1) / side - 1


def get_pixel_grid(side: int) -> Tensor:
    """Return the (side², 2) x and y coordinates of an image's pixels, in row-major order."""
    return torch.cartesian_prod(_get_pixel_centers(side), _get_pixel_centers(side)).flip(1)


def _enumerate_relative_rotations() -> Tensor:
    """Return the (M, 2, 2) linear maps between two versions that have the same canvas mode."""
    angles = torch.linspace(-_MAX_ANGLE, _MAX_ANGLE, 21).deg2rad()
    cosine, sine = angles.cos(), angles.sin()
    matrices = [torch.eye(2)[None]]
    for ratio in _ASPECT_RATIOS:
        unscaled = torch.stack([cosine, -sine / ratio, sine * ratio, cosine], dim=1).view(-1, 2, 2)
        extent = unscaled.abs().sum(dim=2)[:, None]
        expanded, cropped = unscaled * extent, unscaled / extent.amax(dim=2, keepdim=True)
        for rotations in (unscaled, expanded, cropped):
            matrices.append((rotations.inverse()[:, None] @ rotations).flatten(0, 1))
    stacked = torch.cat(matrices)
    # Pairs are searched in both directions, so the maps that zoom out are redundant.
    return stacked[stacked.det() < 1.001]


def _select_covering_subset(matrices: Tensor) -> Tensor:
    """Subsample (M, 2, 2) `matrices` to `_WARP_TOLERANCE` by farthest-point sampling."""
    selected = []
    distances = torch.full((len(matrices),), torch.inf)
    while distances.max() > _WARP_TOLERANCE:
        selected.append(matrices[distances.argmax()])
        distances = distances.minimum((matrices - selected[-1]).norm(dim=(1, 2)))
    return torch.stack(selected)


def _compute_gaussian_weights(distances: Tensor, sigma: float) -> Tensor:
    """Convert `distances` to Gaussian weights that sum to 1 over the last dimension."""
    weights = (-0.5 * (distances / sigma) ** 2).softmax(dim=-1)
    # Subnormal floats would make the matrix products with these weights several times slower.
    return weights * (weights > 1e-6)


def _standardize_views(views: Tensor) -> Tensor:
    return F.normalize(views - views.mean(dim=-1, keepdim=True), dim=-1, eps=1.0)
