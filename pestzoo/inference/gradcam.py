"""Attribution of a class's logit to image regions, by Grad-CAM (Selvaraju et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pestzoo._utils.devices import disable_autocast
from pestzoo._utils.errors import PestzooError
from pestzoo.layers.resample import resample
from pestzoo.models.adapters import ModelAdapter

NO_FEATURE_MAP_MESSAGE = (
    "Heatmaps need a model that ends in a feature map, as convolutional ones do. This one does not."
)


def compute_grad_cam(adapter: ModelAdapter, image: Tensor, class_index: int) -> Tensor:
    """Compute the attribution map of one class in one image.

    Args:
        adapter: The adapter of a model in evaluation mode.
        image: A normalized image (3, H, W) on the model's device.
        class_index: The class to attribute.

    Returns:
        A map (h, w) from 0 to 1 on the CPU, at the resolution of the model's last feature map.

    Raises:
        PestzooError: The model does not end in a feature map.
    """
    if not adapter.has_feature_map:
        raise PestzooError(NO_FEATURE_MAP_MESSAGE)
    with torch.inference_mode(False), torch.enable_grad(), disable_autocast(image.device):
        feature_maps, logits = adapter.forward_with_maps(image[None])
        if len(feature_maps) == 1:
            attribution = _sum_weighted_channels(feature_maps[0], logits[0, class_index])
        else:
            score = logits[0, class_index] - logits.mean()
            attribution = _sum_contributions(feature_maps, score)
    attribution = attribution.detach().relu().cpu()
    return (attribution - attribution.min()) / (attribution.max() - attribution.min() + 1e-8)


def _sum_weighted_channels(feature_map: Tensor, score: Tensor) -> Tensor:
    """Sum the channels of `feature_map` (1, C, h, w), weighted by the mean gradient of `score`."""
    (gradient,) = torch.autograd.grad(score, feature_map)
    return (gradient[0].mean(dim=(1, 2), keepdim=True) * feature_map[0].detach()).sum(dim=0)


def _sum_contributions(feature_maps: Sequence[Tensor], score: Tensor) -> Tensor:
    """Sum gradient times activation over `feature_maps`, at the last one's resolution.

    A model with a branch pools by standard deviation and SRL, whose gradients vary by position and
    would cancel in Grad-CAM's spatial mean.
    """
    gradients = torch.autograd.grad(score, feature_maps)
    contributions = [
        (feature_map * gradient).sum(dim=1, keepdim=True)
        for feature_map, gradient in zip(feature_maps, gradients, strict=True)
    ]
    size = contributions[-1].shape[2:]
    return torch.stack([resample(x, *size)[0, 0] * x.numel() for x in contributions]).sum(dim=0)
