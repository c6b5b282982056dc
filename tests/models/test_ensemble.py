"""The ensemble of ConvNeXt-T and DINOv2-S."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.models.zoo import skip_weight_init

NAME = "convnext_t_dinov2_s"


@torch.no_grad()
def test_ensemble_features_match_pretrained_members():
    x = torch.randn(1, 3, 224, 224)
    with skip_weight_init():
        main = timm.create_model("convnext_tiny.fb_in22k", True, num_classes=0)
        partner = timm.create_model("vit_small_patch14_dinov2.lvd142m", True, img_size=224)
        model = timm.create_model(NAME, pretrained=True).eval()
    expected = torch.cat([main.eval()(x), partner.eval()(x)], dim=1)
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
    model.reset_classifier(3)
    assert model(torch.randn(2, 3, 45, 70)).shape == (2, 3)


def test_ensemble_rejects_mismatched_keys_with_new_class_count(tmp_path):
    save_file({"stem.0.weight": torch.zeros(1)}, tmp_path / "w.safetensors")
    overlay = {"file": str(tmp_path / "w.safetensors")}
    with pytest.raises(RuntimeError, match=r"1 unknown keys.*stem\.0\.weight"), skip_weight_init():
        timm.create_model(NAME, pretrained=True, num_classes=5, pretrained_cfg_overlay=overlay)
