"""The preprocessing of an image for a model: timm's evaluation transform, for any aspect ratio."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial

import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose
from torchvision.transforms.v2 import functional as F

from pestzoo._utils.devices import copy_to_device

# Resizing by the short side would turn a 40000×1 image into 2 gigapixels before the center crop.
MAX_ASPECT_RATIO = 32
# A reduced decode stays this many times larger than the input, so that the resize filter determines
# the result. It is just under 3 so that a 12-megapixel JPEG at quarter scale still serves 256 px.
DECODE_MARGIN = 2.9


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of a decoded image to a model's input, as timm's data config defines it.

    `Preprocessing(**timm.data.resolve_data_config(...))` creates one. Resizing and normalization
    are separate steps, so that worker threads, caches and device transfers handle uint8 pixels.

    Attributes:
        input_size: The model's input shape (3, H, W).
        interpolation: The name of the resampling filter.
        mean: The mean of each channel, for pixels from 0 to 1.
        std: The standard deviation of each channel.
        crop_pct: The fraction of the resized image's side that the center crop keeps.
        crop_mode: "center", "squash" or "border".
    """

    input_size: Sequence[int]
    interpolation: str
    mean: Sequence[float]
    std: Sequence[float]
    crop_pct: float
    crop_mode: str

    @property
    def min_decode_size(self) -> int:
        """The `min_decode_size` to pass to `load_image`."""
        return math.ceil(DECODE_MARGIN * (max(self.input_size[1:]) / self.crop_pct))

    def resize(self, image: Image.Image) -> Tensor:
        """Resize and crop an RGB image to uint8 pixels (3, H, W)."""
        return self._uint8_transform(image)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Convert `pixels` (B, 3, H, W) from 0 to 255 to the model's input, on their device."""
        mean, std = (copy_to_device(torch.tensor(x), pixels.device) for x in (self.mean, self.std))
        return (pixels / 255 - mean[:, None, None]) / std[:, None, None]

    def create_transform(self, *, normalize: bool = True) -> Callable[[Image.Image], Tensor]:
        """Create a transform from an RGB image to (3, H, W): float32 if `normalize`, or uint8."""
        transform = create_transform(**asdict(self), normalize=normalize)
        min_side, max_side = sorted(self.input_size[1:])
        # The first step keeps timm's transform from failing on extremely elongated images.
        match self.crop_mode:
            case "squash":
                return transform
            case "border":
                max_ratio = max(1, math.floor(min_side / self.crop_pct))
                first_step = partial(_resize_to_line, max_ratio=max_ratio)
            case _:  # timm treats an unknown mode as "center".
                max_ratio = MAX_ASPECT_RATIO * max_side // min_side
                first_step = partial(crop_to_aspect_ratio, max_ratio=max_ratio)
        return Compose([first_step, *transform.transforms])

    @cached_property
    def _uint8_transform(self) -> Callable[[Image.Image], Tensor]:
        return self.create_transform(normalize=False)


def crop_to_aspect_ratio(image: Image.Image, max_ratio: int = MAX_ASPECT_RATIO) -> Image.Image:
    """Return `image`, or its center if one side is over `max_ratio` times the other."""
    size = F.get_size(image)
    # Equal margins keep the center where it is.
    top, left = (max(0, side - max_ratio * min(size)) // 2 for side in size)
    return F.crop(image, top, left, size[0] - 2 * top, size[1] - 2 * left) if top or left else image


def _resize_to_line(image: Image.Image, max_ratio: int) -> Image.Image:
    """Return `image`, or a line 1 pixel thick if timm could round its short side down to 0."""
    height, width = F.get_size(image)
    if max(height, width) < 2 * max_ratio * min(height, width):
        return image
    return F.resize(image, [1, max_ratio] if width > height else [max_ratio, 1])
