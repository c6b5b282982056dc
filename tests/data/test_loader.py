"""The data pipeline of training: dataset, augmentation and loaders."""

from dataclasses import asdict, replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform

from pestzoo import Recipe
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.loader import iter_evaluation_batches
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.preparation import create_loader
from tests.support import make_textured_image
from tests.training.support import CPU, create_plan

PREPROCESSING = Preprocessing((3, 32, 32), "bilinear", (0, 0, 0), (1, 1, 1), 1.0, "squash")
# The size of one image that is cached for augmentation, whose window is 32 / sqrt(0.5) px.
CACHED_IMAGE_BYTES = 3 * 45 * 45


def create_test_loader(records, recipe, workers=0):
    labels = list(dict.fromkeys(record.label for record in records))
    preprocessing = replace(PREPROCESSING, crop_mode=recipe.crop_mode)
    dataset = ImageDataset(records, labels, preprocessing, workers=workers)
    return create_loader(dataset, create_plan(recipe), DistributedContext(CPU), accumulate=1)


def load_gradient_batches(directory, recipe, image_count=64):
    """Return a loader and its batches from 0 to 1, of a wide image whose red rises to the right."""
    pixels = np.zeros((64, 256, 3), np.uint8)
    pixels[..., 0] = np.arange(256)
    Image.fromarray(pixels).save(directory / "wide.png")
    loader = create_test_loader(
        [Record(directory / "wide.png", "a", "train")] * image_count, recipe
    )
    batches = [batch.pixels for batch in loader.iter_micro_batches(1)]
    assert {batch.dtype for batch in batches} == {torch.float32}
    return loader, [batch / 255 for batch in batches]


@pytest.fixture
def red_records(shared_images):
    return [Record(shared_images / f"red/{index}.png", "red", "train") for index in range(8)]


@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
@pytest.mark.parametrize("augment", ["zoom-flip", "crop"])
def test_augmentation_covers_the_whole_image_and_keeps_its_colors(crop_mode, augment, tmp_path):
    recipe = Recipe(crop_mode=crop_mode, augment=augment, batch_size=64)
    _, (images,) = load_gradient_batches(tmp_path, recipe)
    assert images.shape == (64, 3, 32, 32)
    assert images[:, 0].min() < 0.1
    assert 0.9 < images[:, 0].max() <= 1 + 1e-6
    assert not images[:, 1:].any()


def test_jitter_changes_colors_mildly_adds_noise_and_rotates(tmp_path):
    recipe = Recipe(augment="zoom-flip-jitter", batch_size=64)
    _, (images,) = load_gradient_batches(tmp_path, recipe)
    red, green = images[:, 0], images[:, 1]
    assert 0 < green.mean() < red.mean() / 8
    assert 0.005 < green.diff(dim=2).std() < 0.04
    assert red[:, 0, 0].median() < 0.06 < 0.3 < red[:, 16, 16].median()  # Corners are filled.


@pytest.mark.parametrize(
    ("image_count", "sizes"), [(17, [16]), (25, [16, 9]), (32, [16, 16]), (3, [3])]
)
def test_loader_drops_a_small_last_batch(image_count, sizes, tmp_path):
    loader, batches = load_gradient_batches(tmp_path, Recipe(), image_count)
    assert [len(batch) for batch in batches] == sizes
    assert loader.sampler.steps_per_epoch == len(sizes)
    assert loader.sampler.samples_per_epoch == sum(sizes)


def test_balanced_loader_yields_balanced_batches_and_uniform_class_counts(tmp_path):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.png")
    counts = {"common": 40, "rare": 2, "medium": 9}
    records = [Record(path, label, "train") for label in counts for _ in range(counts[label])]
    loader = create_test_loader(records, Recipe(sampler="class-balanced"))
    histograms = [batch.targets.bincount().tolist() for batch in loader.iter_micro_batches(1)]
    assert histograms == [[4, 4, 4]] * loader.sampler.steps_per_epoch == [[4, 4, 4]] * 5
    assert len(set(loader.sampler.class_counts.values())) == 1
    assert create_test_loader(records, Recipe()).sampler.class_counts == counts


@pytest.mark.parametrize(
    ("cache_bytes", "expected_count"), [(1 << 30, 0), (4 * CACHED_IMAGE_BYTES, 4), (0, 8)]
)
def test_later_epochs_decode_only_uncached_images(
    cache_bytes, expected_count, red_records, monkeypatch
):
    def load_second_epoch(cache_bytes):
        monkeypatch.setattr("pestzoo.data.dataset.get_free_memory", lambda: 4 * cache_bytes)
        loader = create_test_loader(red_records, Recipe())
        list(loader.iter_micro_batches(1))
        with mock.patch("PIL.Image.open", wraps=Image.open) as open_image:
            return next(loader.iter_micro_batches(2)).pixels, open_image.call_count

    pixels, decode_count = load_second_epoch(cache_bytes)
    assert decode_count == expected_count
    assert torch.equal(pixels, load_second_epoch(0)[0])


@pytest.mark.parametrize("cache_bytes", [1 << 30, 3 * CACHED_IMAGE_BYTES, 0])
def test_images_cached_during_an_epoch_are_not_augmented(cache_bytes, red_records, monkeypatch):
    monkeypatch.setattr("pestzoo.data.dataset.get_free_memory", lambda: 4 * cache_bytes)
    loader, records = create_test_loader(red_records, Recipe(), workers=2), red_records[:5]
    loader.dataset.mark_for_caching(records)
    list(loader.iter_micro_batches(1))
    ((pixels, _),) = iter_evaluation_batches(loader.dataset, records, 16, CPU, cache=True)
    transform = create_transform(**asdict(PREPROCESSING))
    expected = torch.stack([transform(Image.open(record.path)) for record in records])
    torch.testing.assert_close(pixels / 255, expected)


def test_single_epoch_caches_no_training_image(red_records):
    loader = create_test_loader(red_records, Recipe(epochs=1))
    list(loader.iter_micro_batches(1))
    with mock.patch("PIL.Image.open", wraps=Image.open) as open_image:
        list(loader.iter_micro_batches(1))
    assert open_image.call_count == len(red_records)


def test_evaluation_batches_match_timm_preprocessing(red_records):
    preprocessing = replace(PREPROCESSING, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.1))
    dataset = ImageDataset(red_records, ["red"], preprocessing)
    ((pixels, _),) = iter_evaluation_batches(dataset, red_records[:1], 16, CPU, cache=False)
    expected = create_transform(**asdict(preprocessing))(Image.open(red_records[0].path))
    torch.testing.assert_close(preprocessing.normalize(pixels)[0], expected)


@pytest.mark.parametrize("augment", ["zoom-flip", "zoom-flip-jitter", "crop"])
def test_batches_depend_on_seed_and_epoch_but_not_on_workers(augment, tmp_path):
    make_textured_image(0).save(tmp_path / "a.png")
    records = [Record(tmp_path / "a.png", "leaf", "train")] * 16

    def load_batch(workers=0, epoch=1, seed=0):
        recipe = Recipe(augment=augment, crop_mode="center", seed=seed)
        return next(create_test_loader(records, recipe, workers).iter_micro_batches(epoch)).pixels

    pixels = load_batch()
    assert pixels.equal(load_batch(workers=4))
    assert len(pixels.unique(dim=0)) > 4
    assert not pixels.equal(load_batch(epoch=2))
    assert not pixels.equal(load_batch(seed=1))
