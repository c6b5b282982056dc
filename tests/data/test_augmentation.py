"""`BatchAugmentation`, on images whose colors encode their coordinates."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from pestzoo.data.augmentation import BatchAugmentation
from pestzoo.data.preprocessing import Preprocessing
from tests.support import make_textured_image
from tests.training.support import CPU

PREPROCESSING = Preprocessing((3, 32, 32), "bilinear", (0, 0, 0), (1, 1, 1), 1.0, "squash")


def augment_image(image, policy, size=(32, 32), min_crop_area=0.5, count=256, device=CPU):
    augmentation = BatchAugmentation(
        replace(PREPROCESSING, input_size=(3, *size)), policy, min_crop_area
    )
    return augmentation(
        [augmentation.resize(image)] * count, np.random.default_rng(0), device
    ).pixels


def create_coordinate_image(height, width):
    """Red is the column index, and green is the row index."""
    rows, columns = np.indices((height, width), np.uint8)
    return Image.fromarray(np.stack([columns, rows, np.zeros_like(rows)], axis=-1))


def test_zoom_flip_samples_each_area_aspect_ratio_position_and_flip():
    # At a minimum area of 0.25 the window is 64 × 128, so the image is not resized.
    pixels = augment_image(create_coordinate_image(64, 128), "zoom-flip", (32, 64), 0.25)
    # Bicubic interpolation reproduces a ramp only to within 0.05 of its step.
    widths = (pixels[:, 0, 16, 61] - pixels[:, 0, 16, 2]) / 59 * 64 / 128
    heights = (pixels[:, 1, 29, 32] - pixels[:, 1, 2, 32]) / 27 * 32 / 64
    areas, distortions = (widths * heights).abs(), (widths / heights).abs()
    assert 0.25 - 5e-3 < areas.min() < 0.28 < 0.97 < areas.max() < 1 + 5e-3
    assert 3 / 4 - 5e-3 < distortions.min() < 0.8 < 1.25 < distortions.max() < 4 / 3 + 5e-3
    flips = torch.stack([widths, heights], dim=1).sign()
    assert flips.unique(dim=0, return_counts=True)[1].tolist() == pytest.approx([64] * 4, abs=20)
    # A crop that left the window would have a flat or a mirrored margin.
    assert pixels[:, 0, :, 1:-1].diff(n=2, dim=2).abs().max() < 4 * 0.05
    assert pixels[:, 1, 1:-1].diff(n=2, dim=1).abs().max() < 4 * 0.05
    assert (pixels[:, 0].min(), pixels[:, 0].max()) == pytest.approx((0, 127), abs=1)


def test_zoom_keeps_the_contrast_of_fine_detail():
    # The window is 45 px. Bilinear sampling keeps 82% of the amplitude at this period of 4 px.
    stripes = np.tile(np.uint8([128, 228, 128, 28]), (45, 12))[:, :45]
    pixels = augment_image(Image.fromarray(stripes).convert("RGB"), "zoom-flip")
    assert pixels.std().item() == pytest.approx(stripes.std(), rel=0.05)


def test_strong_zoom_does_not_alias_a_fine_pattern():
    # The window is 128 px, where a large crop steps over 4 pixels of this checkerboard at a time.
    checkerboard = Image.fromarray(np.indices((128, 128)).sum(axis=0) % 2 == 0).convert("RGB")
    pixels = augment_image(checkerboard, "zoom-flip", min_crop_area=1 / 16)
    # Sampling each output pixel at a single point gives a standard deviation of 255 / 6.
    assert pixels.std(dim=(1, 2, 3)).median() < 255 / 6 / 4


def test_zoom_flip_without_zoom_only_flips_the_pixels():
    image = make_textured_image(0)
    expected = torch.tensor(np.array(image)).permute(2, 0, 1).float()
    candidates = torch.stack([expected.flip(dims) for dims in ([], [1], [2], [1, 2])])
    for actual in augment_image(image, "zoom-flip", (120, 160), min_crop_area=1, count=8):
        assert (candidates - actual).abs().amax(dim=(1, 2, 3)).min() < 0.01


def test_rotation_keeps_a_disk_round_in_a_non_square_input_and_reaches_30_degrees():
    rows, columns = np.indices((96, 192)) - np.array([47.5, 95.5])[:, None, None]

    def measure_shapes(mask):
        """Return the axis ratio and the angle of the white shape in each augmented image."""
        image = Image.fromarray(mask).convert("RGB")
        for pixels in augment_image(
            image, "zoom-flip-jitter", (96, 192), min_crop_area=1, count=64
        ):
            variances, axes = np.linalg.eigh(np.cov((pixels[0] > 100).nonzero().T))
            yield variances[1] / variances[0], np.degrees(np.arctan(axes[0, 1] / axes[1, 1]))

    assert max(ratio for ratio, _ in measure_shapes(np.hypot(rows, columns) < 30)) < 1.05
    angles = [angle for _, angle in measure_shapes((abs(rows) < 4) & (abs(columns) < 40))]
    assert (min(angles), max(angles)) == pytest.approx((-29, 29), abs=2)


def test_jitter_scales_brightness_by_a_fifth_and_adds_noise_of_2_percent():
    centers = augment_image(Image.new("RGB", (8, 8), (100,) * 3), "zoom-flip-jitter")[
        ..., 8:24, 8:24
    ]
    means = centers.mean(dim=(1, 2, 3))
    assert (means.min(), means.max()) == pytest.approx((80, 120), abs=1.5)
    assert centers.std(dim=(1, 2, 3)).mean() == pytest.approx(0.02 * 255, rel=0.02)


@pytest.mark.parametrize("policy", ["crop", "zoom-flip", "zoom-flip-jitter"])
def test_augmentation_does_not_use_the_global_generators(policy):
    state = torch.get_rng_state()
    first = augment_image(make_textured_image(0), policy, count=4)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    assert augment_image(make_textured_image(0), policy, count=4).equal(first)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("policy", "noise_std"), [("zoom-flip", 0), ("zoom-flip-jitter", 5.1)])
def test_gpu_augmentation_differs_from_the_cpu_only_by_its_noise(policy, noise_std):
    expected = augment_image(make_textured_image(0), policy)
    actual = augment_image(make_textured_image(0), policy, device=torch.device("cuda")).cpu()
    assert (actual - expected).std() < 2**0.5 * noise_std + 0.05
