"""Detection of the solid fill that a rotation leaves in the corners of an image."""

import torch
from torch import Tensor

# In gray levels. JPEG noise in a solid region stays below this in a thumbnail.
_FILL_TOLERANCE = 4


def detect_corner_fill(thumbnails: Tensor) -> Tensor:
    """Return an (N, 1, S, S) float mask that is 1 on the fill of (N, 1, S, S) float `thumbnails`.

    An object on a plain background has no fill, because its outline is not straight.
    """
    fill = torch.zeros_like(thumbnails)
    step = thumbnails.shape[2] - 1
    corner_values = thumbnails[:, :, ::step, ::step].flatten(1)

    # The fill of a rotation by a few degrees is about one pixel thick and blends with the content.
    # It makes all four corners darker, or all lighter, than the pixels just inside them.
    contrast = corner_values - thumbnails[:, :, 3 :: step - 6, 3 :: step - 6].flatten(1)
    has_thin_fill = (contrast.sign() * (contrast.abs() > 2 * _FILL_TOLERANCE)).sum(1).abs() == 4
    fill[has_thin_fill] = 1
    fill[:, :, 1:-1, 1:-1] = 0

    fill_value = corner_values.mean(dim=1, keepdim=True)
    is_uniform = ((corner_values - fill_value).abs() <= _FILL_TOLERANCE).all(dim=1)
    deviation = thumbnails[is_uniform] - fill_value[is_uniform, :, None, None]
    fill[is_uniform] += _find_corner_triangles((deviation.abs() <= _FILL_TOLERANCE).float())
    return fill.clamp(max=1)


def _find_corner_triangles(mask: Tensor) -> Tensor:
    """Keep the triangular regions of an (N, 1, S, S) float `mask` that start at its corners."""
    # A rotation about the center fills opposite corners identically.
    mask = mask * mask.flip(2, 3)
    triangles = torch.zeros_like(mask)
    for flip_dims in ((), (3,)):
        region = mask.flip(flip_dims).cumprod(2).cumprod(3)
        area = region.sum(dim=(2, 3), keepdim=True)
        box_area = region[:, :, :1].sum(3, keepdim=True) * region[..., :1].sum(2, keepdim=True)
        # A triangle covers half of its bounding box.
        is_triangle = (area > 0.4 * box_area) & (area < 0.25 * mask.shape[2] ** 2)
        triangles += (region * is_triangle).flip(flip_dims)
    return triangles + triangles.flip(2, 3)
