"""Verification of the default backbone, and loading backbone weights from user-supplied files."""

import hashlib
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load, load_file, save, save_file
from timm.models import save_for_hf

import pestzoo
from pestzoo import PestzooError
from pestzoo.models import hub_backbone
from pestzoo.models.hub_backbone import (
    REPOSITORY,
    REVISION,
    fetch_verified_backbone,
    restore_backbone_weights,
    strip_backbone_weights,
)
from pestzoo.models.pretrained import ZOO_DIRECTORY
from tests.fake_hub import Repository, enable_offline_mode, serve_hub, upload_directory
from tests.support import make_textured_image, train_tiny

WEIGHTS_FILE = "model.safetensors"
# The SHA-256 digest of the backbone's file, as the Hub publishes it.
FILE_SHA256 = "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b"
OTHER_COMMIT = "f" * 40


@pytest.fixture(scope="module")
def backbone_path():
    """The default backbone's file. Module scope fetches it before `hub` redirects the client."""
    return fetch_verified_backbone()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # it may have a copy of the backbone


@pytest.fixture
def small_backbone_path(tmp_path, monkeypatch):
    """A tiny file that passes verification, because the expected digests are set to its own."""
    path = tmp_path / "small.safetensors"
    save_file({"stem.0.bias": torch.randn(4), "head.fc.bias": torch.randn(2)}, path)
    features, classifier = hub_backbone._load_backbone_tensors(path)
    for name, tensors in (("FEATURES_DIGEST", features), ("CLASSIFIER_DIGEST", classifier)):
        monkeypatch.setattr(hub_backbone, name, hub_backbone._compute_digest(tensors).hex())
    return path


def serialize_with_changed_tensor(path, key):
    """Return a valid safetensors file that differs from the one at `path` in the tensor `key`."""
    weights = load_file(path)
    return save(weights | {key: weights[key] + 1e-3})


def write_cache(cache, content, commit=REVISION, etag=FILE_SHA256):
    """Write `content` to `cache` as a download of main would, and return the snapshot's symlink."""
    root = Path(cache, "models--timm--convnext_tiny.fb_in22k")
    blob, link = root / "blobs" / etag, root / "snapshots" / commit / WEIGHTS_FILE
    for directory in (blob.parent, link.parent, root / "refs"):
        directory.mkdir(parents=True)
    blob.write_bytes(content)
    link.symlink_to(blob)
    (root / "refs/main").write_text(commit, "ascii")
    return link


def serve_backbone(hub, contents_by_commit):
    commits = {commit: {WEIGHTS_FILE: content} for commit, content in contents_by_commit.items()}
    hub.repositories[REPOSITORY] = Repository(False, commits)


def test_verified_backbone_is_the_published_file(backbone_path):
    assert hashlib.sha256(backbone_path.read_bytes()).hexdigest() == FILE_SHA256


@pytest.fixture(scope="module")
def damaged_cache(backbone_path, tmp_path_factory):
    """A cache with the real backbone, which timm would load although one tensor has changed."""
    cache = tmp_path_factory.mktemp("damaged")
    write_cache(cache, serialize_with_changed_tensor(backbone_path, "head.fc.bias"))
    yield cache
    shutil.rmtree(cache)


@pytest.mark.parametrize(
    ("entry_point", "name"),
    [
        *(("load", name) for name in ("pests", "maize")),
        *(
            ("timm", name)
            for name in (
                "pest_groups",
                "gha_net.beans",
                "am_msff",
                "am_msff_convnext_t",
                "convnext_t_dinov2_s",
            )
        ),
        *(
            ("finetune", name)
            for name in (
                "gha_net",
                "pests",
                "convnext_tiny.fb_in22k",
                f"hf-hub:{REPOSITORY}",
                f"hf_hub:{REPOSITORY}@{REVISION}",
            )
        ),
    ],
)
def test_damaged_backbone_is_rejected_at_every_entry_point(
    entry_point, name, damaged_cache, shared_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(damaged_cache))
    create_model = {
        "load": pestzoo.load,
        "timm": lambda name: timm.create_model(name, pretrained=True),
        "finetune": lambda name: train_tiny(shared_images, tmp_path, model=name),
    }[entry_point]
    with (
        enable_offline_mode(),
        pytest.raises(PestzooError, match=r"^The cached \S+ is damaged.*OFFLINE"),
    ):
        create_model(name)


@pytest.mark.parametrize("damage", ["modified", "truncated", "truncated, link deleted"])
def test_damaged_backbone_is_downloaded_again(damage, hub, small_backbone_path):
    content = b"half"
    if damage == "modified":
        content = serialize_with_changed_tensor(small_backbone_path, "stem.0.bias")
    etag = hashlib.sha256(small_backbone_path.read_bytes()).hexdigest()
    link = write_cache(constants.HF_HUB_CACHE, content, etag=etag)
    if "deleted" in damage:
        link.unlink()
    serve_backbone(hub, {REVISION: small_backbone_path.read_bytes()})
    assert fetch_verified_backbone().read_bytes() == small_backbone_path.read_bytes()
    assert fetch_verified_backbone() == link
    assert hub.downloads == [(REVISION, WEIGHTS_FILE)]


def test_damaged_backbone_loads_offline_after_following_the_hint(hub, backbone_path):
    write_cache(constants.HF_HUB_CACHE, b"half")
    with enable_offline_mode():
        with pytest.raises(PestzooError) as error:
            pestzoo.load("pests")
        directory = re.search("replace the directory (.*) with a copy", str(error.value))[1]
        shutil.rmtree(directory)
        shutil.copytree(backbone_path.parents[2], directory, symlinks=True)
        assert len(pestzoo.load("pests").predict(make_textured_image(0))) == 1


def test_known_revision_is_preferred_to_a_changed_main(hub, small_backbone_path):
    write_cache(constants.HF_HUB_CACHE, b"changed", OTHER_COMMIT)
    serve_backbone(hub, {REVISION: small_backbone_path.read_bytes(), OTHER_COMMIT: b"changed"})
    assert fetch_verified_backbone().read_bytes() == small_backbone_path.read_bytes()


@pytest.mark.parametrize("status", [None, 403])
def test_main_is_used_if_the_server_lacks_the_revision(status, hub, small_backbone_path):
    hub.error_statuses = {REVISION: status} if status else {}
    resaved = save(load_file(small_backbone_path), {"saved": "again"})
    serve_backbone(hub, {OTHER_COMMIT: resaved})
    path = fetch_verified_backbone()
    assert path.read_bytes() == resaved
    with enable_offline_mode():
        assert fetch_verified_backbone() == path


def test_changed_main_is_rejected_if_the_server_lacks_the_revision(hub):
    serve_backbone(hub, {OTHER_COMMIT: save({"stem.0.bias": torch.zeros(96)})})
    with pytest.raises(PestzooError, match=r"serves other weights.*342f258.*HF_ENDPOINT"):
        fetch_verified_backbone()


def test_restore_backbone_weights_rejects_a_branch_of_another_backbone():
    shipped = load((ZOO_DIRECTORY / "gha_net.beans" / WEIGHTS_FILE).read_bytes())
    restored = restore_backbone_weights(shipped)
    assert strip_backbone_weights(restored)["backbone_sha256"].equal(shipped["backbone_sha256"])
    with pytest.raises(PestzooError, match="trained on another backbone"):
        restore_backbone_weights(
            strip_backbone_weights(restored | {"backbone.stem.0.bias": torch.zeros(96)})
        )


@pytest.mark.parametrize("name", ["gha_net.beans", "pest_groups", "gha_net", "am_msff_convnext_t"])
def test_backbone_loads_offline_from_cache_dir(name, hub, backbone_path):
    with enable_offline_mode():
        model = timm.create_model(name, True, cache_dir=backbone_path.parents[3], num_classes=3)
    assert next(model.parameters()).equal(load_file(backbone_path)["stem.0.weight"])
    assert str(backbone_path) not in str(model.pretrained_cfg)


@pytest.mark.parametrize("name", ["gha_net", "am_msff"])
def test_backbone_loads_offline_from_an_overlay_file(name, hub, backbone_path):
    overlay, expected = {"file": str(backbone_path)}, load_file(backbone_path)
    with enable_offline_mode():
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=3)
    del expected["head.fc.weight"], expected["head.fc.bias"]
    torch.testing.assert_close(model.backbone.state_dict(), expected, atol=0, rtol=0)
    assert model.classifier.out_features == 3


@pytest.mark.parametrize("class_count", [0, 5])
@pytest.mark.parametrize("source", ["file", "state_dict"])
def test_overlay_accepts_backbone_weights_or_complete_weights(source, class_count, tmp_path):
    def create_model(weights):
        save_file(weights, tmp_path / WEIGHTS_FILE)
        overlay = {source: str(tmp_path / WEIGHTS_FILE) if source == "file" else weights}
        options = {"backbone": "test_resnet", "num_classes": 3, "pretrained_cfg_overlay": overlay}
        return timm.create_model("gha_net", True, **options)

    backbone = timm.create_model("test_resnet", num_classes=class_count)
    model = create_model(backbone.state_dict())
    assert model.backbone.layer1[0].conv1.weight.equal(backbone.layer1[0].conv1.weight)
    torch.testing.assert_close(
        create_model(model.state_dict()).branch.state_dict(), model.branch.state_dict()
    )


@pytest.mark.parametrize("name", ["gha_net", "am_msff"])
@pytest.mark.parametrize("source", ["local-dir", "hf-hub", "file"])
def test_backbone_with_prefixed_keys_is_rejected(source, name, hub, shared_images, tmp_path):
    backbone, directory = timm.create_model("test_resnet"), tmp_path / "backbone"
    save_for_hf(backbone, directory, safe_serialization=True)
    save_file({f"net.{k}": v for k, v in backbone.state_dict().items()}, directory / WEIGHTS_FILE)
    upload_directory(hub, "other/backbone", directory)
    arguments = {
        "local-dir": {"backbone": f"local-dir:{directory}"},
        "hf-hub": {"backbone": "hf-hub:other/backbone"},
        "file": {
            "backbone": "test_resnet",
            "pretrained_cfg_overlay": {"file": directory / WEIGHTS_FILE},
        },
    }[source]
    with pytest.raises(RuntimeError, match=r"do not fit the backbone.*Missing key"):
        timm.create_model(name, True, num_classes=3, **arguments)
    with pytest.raises(PestzooError, match="do not fit the backbone"):
        train_tiny(shared_images, tmp_path / "run", model=name, model_kwargs=arguments)
