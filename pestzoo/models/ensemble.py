"""An ensemble of two timm classifiers, and its timm entry point."""

from typing import Any

import timm
import torch
from timm.models import (
    build_model_with_cfg,
    generate_default_cfgs,
    register_model,
    resolve_pretrained_cfg,
)
from torch import Tensor, nn

from pestzoo.models.arguments import validate_arguments
from pestzoo.models.hub_backbone import BACKBONE, create_timm_model
from pestzoo.models.pretrained import IMAGENET_TERMS, validate_state_dict_keys
from pestzoo.models.staged import clear_label_names

MAIN, PARTNER = BACKBONE, "vit_small_patch14_dinov2.lvd142m"
# The partner's weight in the sum of the logits. docs/reference/results.md has the experiments.
PARTNER_WEIGHT = 0.4


class Ensemble(nn.Module):
    """An ensemble that sums the logits of two timm classifiers.

    With `num_classes=0`, it concatenates their pooled features instead.

    Args:
        main: The first member.
        partner: The second member, which must have the same number of classes.
    """

    def __init__(self, main: Any, partner: Any) -> None:
        super().__init__()
        self.main, self.partner = main, partner
        self.num_classes = main.num_classes
        self.num_features = self.head_hidden_size = main.head_hidden_size + partner.head_hidden_size

    def get_classifier(self) -> tuple[nn.Module, nn.Module]:
        """Return the classifiers of `main` and `partner`."""
        return self.main.get_classifier(), self.partner.get_classifier()

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifiers of both members with newly initialized ones.

        Args:
            num_classes: The number of classes, or 0 for no classifiers.
            global_pool: None or "avg". With either, each member keeps its own pooling.

        Raises:
            ValueError: `global_pool` has another value.
        """
        if global_pool not in (None, "avg"):
            raise ValueError(
                f"An ensemble's global_pool must be 'avg', got {global_pool!r}. To change a "
                "member's pooling, call model.main.reset_classifier and use that model alone."
            )
        self.num_classes = num_classes
        self.main.reset_classifier(num_classes)
        self.partner.reset_classifier(num_classes)
        clear_label_names(self)

    def forward(self, x: Tensor) -> Tensor:
        """Run both members.

        Args:
            x: Normalized images (B, C, H, W).

        Returns:
            The summed logits (B, num_classes), or the concatenated features (B, num_features) if
            `num_classes` is 0.
        """
        main_output, partner_output = self.main(x), self.partner(x)
        if self.num_classes:
            return main_output + partner_output
        return torch.cat([main_output, partner_output], dim=1)


def _create_ensemble(load_members: bool, member_cache_dir: Any, **timm_args: Any) -> Ensemble:
    """Create the ensemble of `MAIN` and `PARTNER`, with their weights if `load_members`."""
    timm_args["cache_dir"] = member_cache_dir
    size_args: dict[str, Any] = {"img_size": 224, "dynamic_img_size": True, "dynamic_img_pad": True}
    return Ensemble(
        create_timm_model(MAIN, load_members, **timm_args),
        timm.create_model(PARTNER, load_members, **size_args, **timm_args),
    )


def checkpoint_filter_fn(state_dict: dict[str, Tensor], model: Ensemble) -> dict[str, Tensor]:
    """Return `state_dict` unchanged, after validating that its keys match those of `model`."""
    validate_state_dict_keys(
        state_dict, model, classifier_prefixes=("main.head.fc.", "partner.head.")
    )
    return state_dict


default_cfgs = generate_default_cfgs(
    {
        "convnext_t_dinov2_s.fb_in22k_lvd142m": {
            "hf_hub_id": f"timm/{MAIN}",
            "description": f"Backbones timm/{MAIN} and timm/{PARTNER}; not trained on pests",
            "license": "apache-2.0",
            "notes": (IMAGENET_TERMS,),
            "num_classes": 0,
            "input_size": (3, 224, 224),
            "crop_pct": 1.0,
            "interpolation": "bicubic",
            "first_conv": ("main.stem.0", "partner.patch_embed.proj"),
            "classifier": ("main.head.fc", "partner.head"),
        }
    }
)


@register_model
@validate_arguments()
def convnext_t_dinov2_s(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create an ensemble of the supervised ConvNeXt-T and the self-supervised DINOv2-S."""
    if kwargs.get("features_only"):
        raise ValueError(
            "An ensemble does not support features_only=True, because each member has its own "
            f"feature maps. Use {MAIN}."
        )
    name = "convnext_t_dinov2_s"
    cfg = resolve_pretrained_cfg(
        name, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay")
    )
    # The default tag's weights are in two repositories. Any other weights are in a single file.
    is_single_file = any((cfg.source, cfg.file, cfg.state_dict, cfg.hf_hub_id != f"timm/{MAIN}"))
    return build_model_with_cfg(
        _create_ensemble,
        name,
        pretrained and is_single_file,
        pretrained_filter_fn=checkpoint_filter_fn,
        load_members=pretrained and not is_single_file,
        member_cache_dir=kwargs.get("cache_dir"),
        **kwargs,
    )
