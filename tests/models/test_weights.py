"""Loading a staged model's weights from timm's checkpoint directories and from files."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models import save_for_hf

from tests.models.zoo import SMALL_RESNET

LABELS = ["aphid", "mite", "锈病"]


@pytest.fixture
def checkpoint(tmp_path):
    """A model with non-default arguments, and the directory to which timm saved it."""
    arguments = {"num_classes": 3, "wiring": "paper", "msff_width": 32, **SMALL_RESNET}
    model = timm.create_model("am_msff_r18", **arguments).eval()
    save_for_hf(model, tmp_path, {"label_names": LABELS}, safe_serialization=True)
    return model, tmp_path


def load_from_file(state_dict, directory, **options):
    """Save `state_dict` in `directory`, and load it as the weights of a small am_msff_r18."""
    save_file(state_dict, directory / "weights.safetensors")
    overlay = {"file": str(directory / "weights.safetensors")}
    return timm.create_model(
        "am_msff_r18", pretrained=True, pretrained_cfg_overlay=overlay, **SMALL_RESNET, **options
    )


def test_checkpoint_saved_by_timm_reloads_with_same_logits_and_labels(checkpoint):
    model, directory = checkpoint
    reloaded = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    x = torch.randn(2, 3, 64, 64)
    assert torch.equal(reloaded(x), model(x))
    assert reloaded.pretrained_cfg["label_names"] == LABELS


def test_checkpoint_config_includes_default_arguments(checkpoint):
    arguments = json.loads((checkpoint[1] / "config.json").read_bytes())["model_args"]
    assert {"grids", "msff_width", "rga", "msff", "wiring", "global_pool"} <= arguments.keys()


def test_new_classifier_clears_label_names(checkpoint):
    model, directory = checkpoint
    five_class_model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=5)
    assert "label_names" not in five_class_model.pretrained_cfg
    torch.testing.assert_close(five_class_model.fusion.state_dict(), model.fusion.state_dict())
    reset_model = timm.create_model(f"local-dir:{directory}", pretrained=True)
    reset_model.reset_classifier(3)
    assert "label_names" not in reset_model.pretrained_cfg


@pytest.mark.parametrize(
    "modify_keys",
    [
        lambda weights: {f"net.{key}": value for key, value in weights.items()},
        lambda weights: {key: value for key, value in weights.items() if "fusion" not in key},
        lambda weights: {key: value for key, value in weights.items() if "layer3" not in key},
        lambda weights: weights | {"extra": torch.zeros(1)},
        lambda weights: timm.create_model("resnet18", num_classes=3, **SMALL_RESNET).state_dict(),
    ],
    ids=["renamed", "no fusion", "no stage", "extra", "bare backbone"],
)
def test_mismatched_keys_are_rejected_with_new_class_count(checkpoint, modify_keys):
    path = checkpoint[1] / "model.safetensors"
    save_file(modify_keys({key: value.clone() for key, value in load_file(path).items()}), path)
    with pytest.raises(RuntimeError, match="do not fit"):
        timm.create_model(f"local-dir:{checkpoint[1]}", pretrained=True, num_classes=7)


def test_backbone_file_replaces_pretrained_download(tmp_path):
    backbone = timm.create_model("resnet18", **SMALL_RESNET).eval()
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(
        load_from_file(backbone.state_dict(), tmp_path).eval()(x), backbone(x)
    )


def test_file_of_different_backbone_is_rejected(tmp_path):
    deeper_backbone = timm.create_model("resnet34", channels=SMALL_RESNET["channels"])
    with pytest.raises(RuntimeError, match="do not fit"):
        load_from_file(deeper_backbone.state_dict(), tmp_path, num_classes=7)


def test_staged_model_file_with_missing_modules_is_rejected(tmp_path):
    with pytest.raises(RuntimeError, match="do not fit"):
        load_from_file(
            timm.create_model("am_msff_r18", msff=False, **SMALL_RESNET).state_dict(),
            tmp_path,
            num_classes=7,
        )
