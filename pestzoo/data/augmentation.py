"""Random augmentation of a batch, on the device that trains on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from timm.data import str_to_interp_mode
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from pestzoo._utils.devices import copy_to_device, stack_images
from pestzoo.data.preprocessing import Preprocessing, crop_to_aspect_ratio

AugmentationPolicy = Literal["zoom-flip", "zoom-flip-jitter", "crop"]

MAX_ASPECT_DISTORTION = 4 / 3
# The GHA-Net paper gives no magnitudes. The hue shift is small, as color is often the symptom.
MAX_ROTATION_DEGREES = 30
BRIGHTNESS_JITTER, SATURATION_JITTER, HUE_JITTER = 0.2, 0.2, 0.02
NOISE_STD = 0.02
# Sampling aliases if it steps over more source pixels than this.
MAX_SAMPLING_STEP = 1.5


class AugmentedBatch(NamedTuple):
    """The result of `BatchAugmentation`.

    Attributes:
        pixels: float32 pixels (B, 3, H, W) from 0 to 255, on the device.
        matrices: The affine matrices (B, 3, 3) from each output's coordinates (x, y, 1) in [-1, 1]
            to those of its resized image.
    """

    pixels: Tensor
    matrices: np.ndarray


class BatchAugmentation:
    """A deterministic resize of each image, which can be cached, and a random batch transform.

    An image is resized to cover a window in which the smallest crop needs no upsampling. The crop,
    zoom, flips and rotation are then one bicubic resampling of that window. Their parameters are
    drawn on the CPU, so that a seed gives the same ones on every device.

    Args:
        preprocessing: The model's preprocessing, which gives the output size and the crop mode.
        policy: "crop" only takes a random crop. "zoom-flip" also zooms and flips, and
            "zoom-flip-jitter" adds rotation, color jitter and noise to that.
        min_crop_area: The minimum fraction of the window's area that a zoom keeps.

    Attributes:
        resize: The deterministic step, from an RGB image to uint8 pixels (3, h, w).
    """

    def __init__(
        self, preprocessing: Preprocessing, policy: AugmentationPolicy, min_crop_area: float
    ) -> None:
        self._policy, self._min_crop_area = policy, min_crop_area
        self._output_size, self._fill_color = preprocessing.input_size[1:], preprocessing.mean
        self._window_size = compute_window_size(self._output_size, policy, min_crop_area)
        max_step = self._window_size[0] / self._output_size[0]
        self._supersampling = math.ceil(max_step / MAX_SAMPLING_STEP)
        self.resize: Callable[[Image.Image], Tensor]
        if preprocessing.crop_mode == "center":
            # There is no center crop, so that the window can cover any part of the image.
            interpolation = str_to_interp_mode(preprocessing.interpolation)
            resize = v2.Resize(max(self._window_size), interpolation=interpolation)
            self.resize = v2.Compose([crop_to_aspect_ratio, resize, v2.PILToTensor()])
        else:
            self.resize = replace(preprocessing, input_size=(3, *self._window_size)).resize

    def __call__(
        self, images: Sequence[Tensor], generator: Generator, device: torch.device
    ) -> AugmentedBatch:
        """Transfer a batch as uint8, and augment it without synchronizing with the device.

        Args:
            images: The results of `resize`, on the CPU.
            generator: The only source of randomness.
            device: The device to compute on.
        """
        windows = [_crop_randomly(image, self._window_size, generator) for image in images]
        pixels = copy_to_device(stack_images([x for x, _ in windows], device), device).float()
        window_matrices = np.stack([matrix for _, matrix in windows])
        if self._policy == "crop":
            return AugmentedBatch(pixels, window_matrices)
        crops = self._sample_crop_matrices(len(pixels), generator)
        if self._policy == "zoom-flip":
            return AugmentedBatch(self._resample(pixels, crops), window_matrices @ crops)

        rotations = self._sample_rotation_matrices(len(pixels), generator)
        pixels = self._resample(pixels, crops @ rotations)
        colors = _copy_array(_sample_color_matrices(len(pixels), generator), device)
        pixels = (colors @ pixels.flatten(2)).view_as(pixels)
        # The corners that the rotation takes from outside the crop get the mean color.
        is_inside = create_sampling_grid(rotations, self._output_size, device).abs_().le(1)
        fill_color = _copy_array(255 * np.array(self._fill_color), device)[:, None, None]
        pixels = pixels.where((is_inside[..., 0] & is_inside[..., 1])[:, None], fill_color)
        noise_generator = torch.Generator(device).manual_seed(int(generator.integers(2**63)))
        noise = torch.empty_like(pixels).normal_(0, 255 * NOISE_STD, generator=noise_generator)
        return AugmentedBatch(
            pixels.add_(noise).clamp_(0, 255), window_matrices @ crops @ rotations
        )

    def _sample_crop_matrices(self, count: int, generator: Generator) -> np.ndarray:
        """Sample flipped crops, as matrices (count, 3, 3) on coordinates (x, y, 1) in [-1, 1]."""
        areas = generator.uniform(self._min_crop_area, 1, (count, 1))
        max_distortions = np.minimum(MAX_ASPECT_DISTORTION, 1 / areas)  # A crop fits the window.
        distortions = max_distortions ** (generator.uniform(-1, 1, (count, 1)) * [1, -1])
        sides = np.sqrt(areas * distortions)
        matrices = np.tile(np.eye(3), (count, 1, 1))
        matrices[:, [0, 1], [0, 1]] = sides * generator.choice([1, -1], (count, 2))
        matrices[:, :2, 2] = (1 - sides) * generator.uniform(-1, 1, (count, 2))
        return matrices

    def _sample_rotation_matrices(self, count: int, generator: Generator) -> np.ndarray:
        """Sample matrices (count, 3, 3) that rotate the output's pixels without shearing them."""
        angles = np.radians(generator.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES, count))
        height, width = self._output_size
        matrices = np.tile(np.eye(3), (count, 1, 1))
        matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(angles)
        matrices[:, 0, 1] = -np.sin(angles) * height / width
        matrices[:, 1, 0] = np.sin(angles) * width / height
        return matrices

    def _resample(self, pixels: Tensor, matrices: np.ndarray) -> Tensor:
        size = [self._supersampling * side for side in self._output_size]
        grid = create_sampling_grid(matrices, size, pixels.device)
        # Bilinear sampling is faster, but blurs the images compared with those of prediction.
        pixels = F.grid_sample(pixels, grid, "bicubic", "reflection", align_corners=False)
        pixels.clamp_(0, 255)
        return F.avg_pool2d(pixels, self._supersampling) if self._supersampling > 1 else pixels


def compute_window_size(
    output_size: Sequence[int], policy: AugmentationPolicy, min_crop_area: float
) -> list[int]:
    """Return the height and width of the window from which crops of `output_size` are taken."""
    area = 1 if policy == "crop" else min_crop_area
    return [round(side / math.sqrt(area)) for side in output_size]


def create_sampling_grid(matrices: np.ndarray, size: Sequence[int], device: torch.device) -> Tensor:
    """Return the coordinates (B, H, W, 2) that `matrices` (B, 3, 3) map each output pixel to.

    `F.affine_grid` uses a matrix product, which is slower and which TF32 would make inexact.
    """
    y, x = ((2 * np.arange(side) + 1) / side - 1 for side in size)
    column_terms = x[:, None] * matrices[:, None, :2, 0]
    row_terms = y[:, None] * matrices[:, None, :2, 1] + matrices[:, None, :2, 2]
    terms = _copy_array(np.concatenate([row_terms, column_terms], axis=1), device)
    # Adding complex numbers x + iy lets the CPU vectorize over a row.
    rows, columns = torch.view_as_complex(terms).split(list(size), dim=1)
    return torch.view_as_real(rows[:, :, None] + columns[:, None])


def _copy_array(array: np.ndarray, device: torch.device) -> Tensor:
    return copy_to_device(torch.from_numpy(array.astype(np.float32, order="C")), device)


def _crop_randomly(
    pixels: Tensor, size: Sequence[int], generator: Generator
) -> tuple[Tensor, np.ndarray]:
    """Return a window of `size` in `pixels`, and the matrix from its coordinates to the image's."""
    (height, width), (image_height, image_width), matrix = size, pixels.shape[1:], np.eye(3)
    if (image_height, image_width) == (height, width):
        return pixels, matrix
    top, left = generator.integers([image_height - height + 1, image_width - width + 1])
    matrix[0] = width / image_width, 0, (2 * left + width) / image_width - 1
    matrix[1] = 0, height / image_height, (2 * top + height) / image_height - 1
    return pixels[:, top : top + height, left : left + width], matrix


def _sample_color_matrices(count: int, generator: Generator) -> np.ndarray:
    """Sample matrices (count, 3, 3) for brightness, saturation and rotation about the gray axis."""
    brightness, saturation, hue = (
        generator.uniform(-jitter, jitter, (count, 1, 1))
        for jitter in (BRIGHTNESS_JITTER, SATURATION_JITTER, HUE_JITTER)
    )
    gray, angle = np.full((3, 3), 1 / 3), 2 * math.pi * hue
    right_angle_rotation = np.cross(np.eye(3), np.ones(3) / math.sqrt(3))
    chroma = np.cos(angle) * (np.eye(3) - gray) + np.sin(angle) * right_angle_rotation
    return (1 + brightness) * (gray + (1 + saturation) * chroma)
