"""The expected staged architectures, and helpers that create their models cheaply."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import timm
import torch
from timm.models import cspnet

from pestzoo.layers import convolution

BACKBONES = {
    "am_msff_convnext_t": "convnext_tiny.fb_in22k",
    "am_msff_mnv3": "mobilenetv3_large_100.ra_in1k",
    "am_msff_r18": "resnet18.a1_in1k",
    "am_msff_r50": "resnet50.tv_in1k",
    "gha_net_csp50": "cspresnet50.ra_in1k",
    "gha_net_r18": "resnet18.a1_in1k",
    "gha_net_r50": "resnet50.tv_in1k",
}
SMALL_RESNET = {"layers": (1, 1, 1, 1), "channels": (16, 24, 32, 48)}
# Arguments that shrink a backbone, which then no longer fits its pretrained weights.
SMALL_BACKBONE_ARGUMENTS = {
    "convnext_tiny.fb_in22k": {"depths": (1, 1, 1, 1), "dims": (16, 24, 32, 48)},
    "resnet18.a1_in1k": SMALL_RESNET,
    "resnet50.tv_in1k": SMALL_RESNET,
}


def get_small_module_arguments(name):
    """Return arguments that shrink the added modules of the architecture `name`."""
    if name.startswith("gha_net"):
        return {"width": 32}
    # These grids are the map sizes of a 64 px input.
    return {"grids": (16, 8, 4, 2), "msff_width": 16}


@contextmanager
def patch_for_small_model(name):
    """Patch the sizes of the architecture `name` that no constructor argument controls."""
    if name == "am_msff_r50":
        # Its default size uses `WideConv2d`, so the small model must use it too.
        patch = mock.patch.object(convolution, "MIN_WIDE_WEIGHT_COUNT", 2**13)
    else:
        cfg = cspnet.model_cfgs["cspresnet50"]
        stages = replace(cfg.stages, depth=(1, 1, 1, 1), out_chs=(32, 48, 64, 96))
        patch = mock.patch.dict(cspnet.model_cfgs, cspresnet50=replace(cfg, stages=stages))
    with patch:
        yield


@contextmanager
def skip_weight_init():
    """Skip random initialization, for models whose weights are all loaded afterward."""
    with ExitStack() as stack:
        for method in ("uniform_", "normal_", "erfinv_"):
            stack.enter_context(mock.patch.object(torch.Tensor, method, lambda x, *_, **__: x))
        yield


def create_perturbed_model(name, **options):
    """Create a five-class model in evaluation mode, with its all-zero parameters randomized.

    The added modules are initialized as the identity, which would hide errors in them.
    """
    model = timm.create_model(name, num_classes=5, **options)
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim == 1 else 0.03)
    return model.eval()


def get_small_arguments(name):
    """Return arguments that shrink both the backbone and the added modules of `name`."""
    return get_small_module_arguments(name) | SMALL_BACKBONE_ARGUMENTS.get(BACKBONES[name], {})


def create_small_model(name, **options):
    """Call `create_perturbed_model` with a shallow, narrow backbone and narrow added modules."""
    with patch_for_small_model(name):
        return create_perturbed_model(name, **get_small_arguments(name) | options)
