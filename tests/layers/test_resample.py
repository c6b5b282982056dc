"""Resizing of feature maps."""

import pytest
import torch

from pestzoo.layers.resample import resample


@pytest.mark.parametrize("size", [(56, 56), (31, 100), (17, 5), (64, 16)])
def test_resample_uses_every_input_position(size):
    x = torch.randn(1, 1, *size, requires_grad=True)
    resampled = resample(x, 16, 16)
    resampled.sum().backward()
    assert resampled.shape == (1, 1, 16, 16)
    assert (x.grad > 0).all()


def test_resample_averages_blocks_for_integer_ratio():
    x = torch.randn(2, 3, 8, 12)
    torch.testing.assert_close(resample(x, 4, 4), x.reshape(2, 3, 4, 2, 4, 3).mean((3, 5)))


def test_resample_commutes_with_flipping():
    x = torch.randn(1, 2, 29, 56)
    torch.testing.assert_close(resample(x.flip(2, 3), 8, 16), resample(x, 8, 16).flip(2, 3))
