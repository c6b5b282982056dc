"""Images of extreme sizes and aspect ratios, in every code path that resizes them."""

import io
from dataclasses import asdict

import numpy as np
import pytest
import timm
from PIL import Image
from timm.data import create_transform
from timm.models import save_for_hf

import pestzoo
from pestzoo.data.decoding.images import load_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.exporting.images import load_pixels, select_quantization_images
from tests.support import COLORS, make_images, make_textured_image, train_tiny

CROP_MODES = ["squash", "center", "border"]
EXTREME_SIZES = [(40000, 1), (1, 40000), (70000, 3), (1, 1)]


def create_preprocessing(input_size, crop_mode, crop_pct):
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.1)
    return Preprocessing(input_size, "bilinear", mean, std, crop_pct, crop_mode)


@pytest.fixture
def limit_resize(monkeypatch):
    """Fail on a resize to over a megapixel, before it allocates the memory."""
    resize = Image.Image.resize

    def check_and_resize(image, size, *arguments, **options):
        assert size[0] * size[1] < 1_000_000
        return resize(image, size, *arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", check_and_resize)


@pytest.mark.parametrize("crop_mode", CROP_MODES)
@pytest.mark.parametrize("input_size", [(3, 64, 64), (3, 32, 64)])
@pytest.mark.parametrize("size", [(160, 120), (97, 250), (640, 20), (1, 1)])
def test_transform_equals_timm_for_ordinary_images(crop_mode, input_size, size):
    preprocessing = create_preprocessing(input_size, crop_mode, crop_pct=0.875)
    image = make_textured_image(0).resize(size)
    actual = preprocessing.create_transform()(image)
    assert actual.equal(create_transform(**asdict(preprocessing))(image))


@pytest.mark.parametrize("size", [(1601, 16), (16, 1600)])
def test_center_transform_keeps_the_center_of_an_elongated_image(size):
    preprocessing = create_preprocessing((3, 64, 64), "center", crop_pct=1.0)
    image = make_textured_image(0).resize(size)
    expected = create_transform(**asdict(preprocessing), normalize=False)(image)
    assert preprocessing.resize(image).equal(expected)


@pytest.mark.usefixtures("limit_resize")
@pytest.mark.parametrize("crop_mode", CROP_MODES)
def test_every_command_takes_extreme_aspect_ratios(crop_mode, command, tmp_path):
    data = make_images(tmp_path / "data", {"red": 6, "blue": 6})
    paths = [data / f"red/{width}x{height}.png" for width, height in EXTREME_SIZES]
    for path, size in zip(paths, EXTREME_SIZES, strict=True):
        Image.new("RGB", size, COLORS["blue"]).save(path)
    start = tmp_path / "start"  # Views need pretrained weights.
    save_for_hf(timm.create_model("test_resnet"), start, safe_serialization=True)
    recipe = pestzoo.Recipe(crop_mode=crop_mode, views=4)
    run = train_tiny(data, tmp_path / "run", recipe=recipe, model=start).folder
    classifier = pestzoo.load(run)
    assert len(classifier.embed(paths)) == len(paths)
    assert classifier.transform(load_image(paths[0])).shape == (3, 32, 32)
    assert classifier.heatmap(paths[2]).image.size == EXTREME_SIZES[2]
    assert command("predict", run, *paths, "--heatmaps", tmp_path / "heatmaps")[0] == 0
    assert len(list((tmp_path / "heatmaps").iterdir())) == len(paths)

    wrong_labels = {"red": "blue", "blue": "red"}
    mistakes = [(path, wrong_labels[classifier.predict(path)[0].label]) for path in paths]
    assert pestzoo.evaluate(run, mistakes, report=tmp_path / "report.html")["photos"] == len(paths)
    pestzoo.audit(data, report=tmp_path / "audit.html")
    records = select_quantization_images(
        data / "red", None, None, run, classifier.labels
    ).evaluation_records
    assert np.stack(list(load_pixels(records, classifier._preprocessing))).shape == (10, 32, 32, 3)


def test_load_image_refuses_a_side_over_the_limit():
    image = Image.new("L", (1, 100_001))
    image.save(file := io.BytesIO(), "PNG")
    for source in (file, image, np.asarray(image)):
        with pytest.raises(pestzoo.PhotoError, match="limit of 100,000 pixels a side"):
            load_image(source)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_heatmap_is_shrunk_only_over_the_pixel_limit(file_format, shared_run, monkeypatch):
    classifier, image = pestzoo.load(shared_run), make_textured_image(0)
    image.save(file := io.BytesIO(), file_format)
    for max_pixels, expected_size in [(160 * 120, (160, 120)), (160 * 120 - 1, (80, 60))]:
        monkeypatch.setattr("pestzoo.inference.classifier.MAX_HEATMAP_PIXELS", max_pixels)
        for source in (file, image, np.asarray(image)):
            heatmap = classifier.heatmap(source)
            assert heatmap.image.size == heatmap.weights.shape[::-1] == expected_size
