"""Grad-CAM attribution, and its projection onto the original image."""

import json
import random
import runpy
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image, ImageDraw
from torch import nn

import pestzoo
from examples.attention_maps import compute_attention_factors
from examples.drawn_leaves import draw_leaf
from pestzoo import PestzooError
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.inference.gradcam import compute_grad_cam
from pestzoo.inference.heatmap import draw_heatmap
from pestzoo.models.adapters import create_adapter
from tests.support import ROOT, train_tiny


def create_leaf_image(seed, size=(192, 192), lesion_position=None):
    """Draw a leaf, with a lesion at `lesion_position` in fractions of its width and height."""
    image = draw_leaf("healthy", random.Random(seed)).resize(size)
    if lesion_position:
        center, radius = tuple(np.multiply(lesion_position, size)), 0.1 * max(size)
        ImageDraw.Draw(image).circle(center, radius, (70, 45, 25), (215, 195, 70), width=5)
    return image


@pytest.fixture(scope="module")
def lesion_run(tmp_path_factory):
    """A run that classifies leaves as "healthy" or "lesion"."""
    directory, generator = tmp_path_factory.mktemp("lesions"), np.random.default_rng(0)
    data = directory / "data"
    for index in range(30):
        label = ("healthy", "lesion")[index % 2]
        position = tuple(generator.uniform(0.2, 0.8, 2)) if label == "lesion" else None
        (data / label).mkdir(parents=True, exist_ok=True)
        create_leaf_image(index, lesion_position=position).save(data / label / f"{index}.png")
    options = {"recipe": "probe", "crop_mode": "squash"}
    return pestzoo.finetune(data, "am_msff_r18", out=directory / "run", **options).folder


@pytest.fixture(scope="module")
def lesion_classifier(lesion_run):
    return pestzoo.load(lesion_run)


def compute_centroid(mask):
    """Return the mean (x, y) of the true pixels of `mask`."""
    return np.argwhere(mask).mean(axis=0)[::-1]


@pytest.mark.parametrize("size", [(200, 320), (320, 200)], ids=["portrait", "landscape"])
@pytest.mark.parametrize("position", [(0.3, 0.62), (0.66, 0.36)])
@pytest.mark.parametrize("is_rotated", [False, True])
def test_heatmap_peaks_on_the_lesion(size, position, is_rotated, lesion_classifier, tmp_path):
    image, exif = create_leaf_image(99, size, position), Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6 if is_rotated else 1, ExifTags.Base.Model: "phone"})
    image.rotate(90 * is_rotated, expand=True).save(tmp_path / "leaf.jpg", exif=exif)
    heatmap = lesion_classifier.heatmap(tmp_path / "leaf.jpg")
    assert heatmap.label == "lesion"
    assert heatmap.image.size == heatmap.weights.shape[::-1] == size
    peak = compute_centroid(heatmap.weights == heatmap.weights.max())
    assert np.hypot(*(peak - np.multiply(position, size))) < 0.1 * max(size)
    assert not heatmap.image.info


@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
@pytest.mark.parametrize("crop_pct", [1.0, 0.8])
@pytest.mark.parametrize("size", [(300, 500), (640, 320)])
def test_draw_heatmap_inverts_timm_transform(crop_mode, crop_pct, size):
    config = {"input_size": (3, 96, 96), "crop_mode": crop_mode, "crop_pct": crop_pct}
    config |= {"interpolation": "bilinear", "mean": (0, 0, 0), "std": (1, 1, 1)}
    image, center = Image.new("RGB", size), (size[0] // 2 + 70, size[1] // 2 - 90)
    ImageDraw.Draw(image).circle(center, 12, "white")
    attribution = timm.data.create_transform(**config)(image)[0]
    weights = draw_heatmap("x", attribution, image, Preprocessing(**config)).weights
    assert compute_centroid(weights > 128) == pytest.approx(center, abs=4)


@pytest.mark.parametrize(
    "name", ["resnet18", "test_convnext", "test_efficientnet", "gha_net_r18", "am_msff_mnv3"]
)
def test_grad_cam_matches_definition_on_last_feature_map(name):
    model, image = timm.create_model(name, num_classes=3).eval(), torch.randn(3, 128, 160)
    feature_map = model.forward_features(image[None])
    (gradient,) = torch.autograd.grad(model.forward_head(feature_map)[0, 1], feature_map)
    expected = (gradient.mean(dim=(2, 3), keepdim=True) * feature_map).sum(dim=1)[0].relu()
    expected = (expected - expected.min()) / (expected.max() - expected.min() + 1e-8)
    with torch.inference_mode():
        actual = compute_grad_cam(create_adapter(model, image.shape), image, 1)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())


class GatedModel(nn.Module):
    """A model whose feature map is followed by a one-channel gate and by an unused map."""

    def __init__(self, is_detached):
        super().__init__()
        self.body = nn.Conv2d(3, 4, 3)
        self.gate = nn.Conv2d(4, 1, 1)
        self.unused = nn.Conv2d(4, 4, 1)
        self.head, self.is_detached = nn.Linear(4, 2), is_detached

    def forward(self, images):
        feature_map = self.body(images)
        pooled = (feature_map * self.gate(feature_map)).mean(dim=(2, 3))
        self.unused(feature_map)
        return self.head(pooled.detach() if self.is_detached else pooled)


def test_attribution_uses_the_feature_map_that_the_logits_depend_on():
    model, images = GatedModel(is_detached=False), torch.randn(1, 3, 16, 16)
    (feature_map,), _ = create_adapter(model, (3, 16, 16)).forward_with_maps(images)
    assert feature_map.equal(model.body(images))
    assert not create_adapter(GatedModel(is_detached=True), (3, 16, 16)).has_feature_map


def test_heatmaps_of_a_transformer_are_refused_before_any_prediction(
    command, shared_images, tmp_path
):
    options = {"model": "test_vit", "pretrained": False, "lr": 1e-3}
    run = train_tiny(shared_images, tmp_path / "run", **options).folder
    status, out, err = command("predict", run, shared_images, "--heatmaps", tmp_path / "heatmaps")
    assert (status, out, (tmp_path / "heatmaps").exists()) == (1, "", False)
    assert "feature map" in err
    with pytest.raises(PestzooError, match="feature map"):
        pestzoo.load(run).heatmap(shared_images / "red/0.png")
    # A report of a misclassified image must work without its heatmap.
    pestzoo.evaluate(run, [(shared_images / "red/0.png", "blue")], report=tmp_path / "page.html")


def test_heatmap_files_of_equally_named_images_are_not_overwritten(
    command, shared_run, shared_images, tmp_path
):
    for color in ("red", "blue"):
        (tmp_path / color).mkdir()
        shutil.copy(shared_images / color / "0.png", tmp_path / color)
    heatmap_paths = []
    for _ in range(2):  # The input directory of the second run contains the first run's heatmaps.
        out = command("predict", shared_run, tmp_path, "--heatmaps", tmp_path / "maps", "--json")[1]
        heatmap_paths += [json.loads(line)["heatmap"] for line in out.splitlines()]
    assert sorted(heatmap_paths) == sorted(map(str, (tmp_path / "maps").iterdir()))
    assert len(heatmap_paths) == 4
    assert not Image.open(heatmap_paths[0]).getexif()


def test_attention_example_draws_one_panel_per_gate(lesion_run, tmp_path, monkeypatch):
    create_leaf_image(0, lesion_position=(0.5, 0.5)).save(tmp_path / "leaf.png")
    script = str(ROOT / "examples/attention_maps.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script, str(lesion_run), "leaf.png", "out.png"])
    runpy.run_path(script, run_name="__main__")
    assert Image.open(tmp_path / "out.png").width == 5 * 320


def test_attention_example_returns_fabm_gains():
    gains = compute_attention_factors(
        timm.create_model("gha_net_r18").eval(), torch.randn(3, 128, 128)
    )
    # The stripe weights of each axis sum to 1, and alpha is 0.5.
    expected = [1 + 0.5 / stripe_count for stripe_count in (8, 4, 2)]
    assert [gain.mean().item() for gain in gains.values()] == pytest.approx(expected)


def test_grad_cam_localizes_evidence_that_only_the_branch_uses():
    model = timm.create_model("gha_net", backbone="test_convnext", num_classes=2, srl=False).eval()
    image, width = torch.zeros(3, 256, 256), model.branch.num_features
    image[:, 176:208, 48:80] = 3 * torch.randn(3, 32, 32)
    with torch.no_grad():
        embeddings = model.forward_features(torch.stack([image, 0 * image]))[:, -width:, 0, 0]
        model.classifier.weight.zero_()[1, -width:] = embeddings[0] - embeddings[1]
    attribution = compute_grad_cam(create_adapter(model, image.shape), image, 1)
    assert attribution.shape == (16, 16)
    peak = (attribution == attribution.max()).nonzero()[0].tolist()
    assert peak == pytest.approx([11.5, 3.5], abs=1.5)
