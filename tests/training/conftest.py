"""Fixtures for the training tests."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models import save_for_hf

from tests.training.support import cache_data_inspection


@pytest.fixture(scope="session")
def tiny_backbone(build_once):
    """The directory of a small, randomly initialized ConvNeXt that counts as pretrained."""

    def save_backbone(directory):
        torch.manual_seed(0)
        save_for_hf(timm.create_model("test_convnext"), directory, safe_serialization=True)

    return build_once("tiny_backbone", save_backbone)


@pytest.fixture(scope="session")
def striped_images(build_once):
    """200 images whose classes differ in a fine texture, which a random backbone mostly loses."""

    def write_images(directory):
        generator = np.random.default_rng(0)
        for index in range(200):
            pixels = generator.integers(0, 215, (32, 32, 3))
            pixels[::2] += 40
            label = ("horizontal", "vertical")[index % 2]
            pixels = pixels.swapaxes(0, 1) if label == "vertical" else pixels
            (directory / label).mkdir(exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / label / f"{index}.png")

    return build_once("striped_images", write_images)


@pytest.fixture
def branched_options(tiny_backbone):
    """The options of `finetune` for the default model on `tiny_backbone`."""
    model_kwargs = {"backbone": f"local-dir:{tiny_backbone}"}
    return {"model": "gha_net", "model_kwargs": model_kwargs, "img_size": 64}


@pytest.fixture(scope="package", autouse=True)
def _cache_data_inspection():
    with cache_data_inspection():
        yield
