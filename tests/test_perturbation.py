"""Seeded image perturbations."""

import numpy as np
import pytest
from PIL import Image

from pestzoo.data.perturbation import perturb_image
from tests.support import make_textured_image


def test_perturb_image_is_deterministic_per_seed_and_does_not_modify_its_input():
    image = make_textured_image(0)
    views = [perturb_image(image, str(seed)) for seed in range(40)]
    assert views[7].tobytes() == perturb_image(image, "7").tobytes()
    assert len({view.tobytes() for view in views}) > 30
    assert image.tobytes() == make_textured_image(0).tobytes()


def test_perturb_image_varies_orientation_padding_and_exposure_but_not_hue():
    image = Image.new("RGB", (120, 60), (40, 160, 40))
    views = [np.asarray(perturb_image(image, str(seed)), int) for seed in range(200)]
    portrait_fraction = np.mean([view.shape[0] > view.shape[1] for view in views])
    gray_padding_fraction = np.mean([np.ptp(view[0, 0]) < 20 for view in views])
    red, green, _ = np.array([view[len(view) // 2, view.shape[1] // 2] for view in views]).T
    assert 0.35 < portrait_fraction < 0.65
    assert 0.1 < gray_padding_fraction < 0.35
    assert green.min() < 0.7 * 160 < 1.3 * 160 < green.max()
    np.testing.assert_allclose(green / red, 4, rtol=0.25)


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (900, 1)])
def test_perturb_image_returns_a_nonempty_image_for_extreme_sizes(size):
    for seed in range(40):
        view = perturb_image(Image.new("RGB", size), str(seed))
        assert view.mode == "RGB"
        assert min(view.size) > 0
