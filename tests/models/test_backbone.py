"""The partition of a timm model into stages."""

from dataclasses import replace

import pytest
import timm
import torch

from pestzoo.models import GHANet
from pestzoo.models.backbone import MOBILENETV3_LARGE, RESNET18


def test_partition_that_omits_weights_is_rejected():
    with pytest.raises(ValueError, match=r"conv_head\.weight"):
        GHANet(replace(MOBILENETV3_LARGE, pre_logits=()))


def test_partition_with_too_few_stages_is_rejected():
    stem, first_stage, *later_stages = RESNET18.stages
    with pytest.raises(ValueError, match=r"5 feature maps.*got 4"):
        GHANet(replace(RESNET18, stages=(stem + first_stage, *later_stages)))


def test_mobilenet_added_modules_run_before_channel_expansion():
    model = timm.create_model("am_msff_mnv3").eval()
    output_channels = []
    for module in (model.attention[-1], model.fusion):
        module.register_forward_hook(lambda _, __, out: output_channels.append(out.shape[1]))
    assert model.forward_features(torch.randn(1, 3, 64, 64)).shape[1] == 960
    assert output_channels == [160, 160]


def test_new_classifier_with_few_classes_has_small_initial_logits():
    model = timm.create_model("am_msff_mnv3", pretrained=True, num_classes=3)
    assert model(torch.randn(8, 3, 64, 64)).abs().max() < 2
