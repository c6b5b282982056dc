"""Construction of a branched model: its backbone, its pretrained config and its weights."""

from functools import partial
from pathlib import Path
from typing import Any

import timm
from timm.layers import to_2tuple
from timm.models import (
    PretrainedCfg,
    build_model_with_cfg,
    load_state_dict,
    parse_model_name,
    resolve_model_input_args,
    resolve_pretrained_cfg,
)
from torch import Tensor, nn

from pestzoo._utils.errors import summarize_error
from pestzoo.models._timm_compat import get_recorded_model_args, update_model_args
from pestzoo.models.arguments import list_module_arguments
from pestzoo.models.branches import Branch
from pestzoo.models.hub_backbone import (
    BACKBONE,
    CacheDirectory,
    create_timm_model,
    resolve_backbone_alias,
    restore_backbone_weights,
)
from pestzoo.models.pretrained import IMAGENET_TERMS, validate_state_dict_keys
from pestzoo.models.staged import clear_label_names, reinitialize_oversized_classifier

# timm's arguments that apply to the branched model, and are not passed to its backbone.
_MODEL_ARGUMENTS = (
    "num_classes",
    "global_pool",
    "drop_rate",
    "features_only",
    "out_indices",
    "feature_cls",
)
# The fields that a branched model's pretrained config copies from its backbone's.
_INHERITED_CFG_KEYS = (
    "input_size",
    "fixed_input_size",
    "pool_size",
    "crop_pct",
    "crop_mode",
    "interpolation",
    "mean",
    "std",
    "num_classes",
    "license",
    "hf_hub_id",
    "url",
    "file",
    "label_names",
)


def _derive_pretrained_cfg(backbone_cfg: dict[str, Any]) -> dict[str, Any]:
    """Derive a branched model's pretrained config from that of its backbone."""
    names = backbone_cfg.get("first_conv") or ()
    first_convs = [f"backbone.{name}" for name in ([names] if isinstance(names, str) else names)]
    return {key: backbone_cfg.get(key) for key in _INHERITED_CFG_KEYS} | {
        "first_conv": first_convs[0] if len(first_convs) == 1 else tuple(first_convs),
        "classifier": "classifier",
        "description": f"Backbone {backbone_cfg.get('hf_hub_id') or ''}; not trained on pests",
        "notes": (IMAGENET_TERMS,),
    }


# The config of the default tags, whose only pretrained weights are the default backbone's.
IMAGENET_CFG = _derive_pretrained_cfg(resolve_pretrained_cfg(BACKBONE).to_dict())


def build_branched_model(
    model_class: type[nn.Module],
    variant: str,
    branch_class: type[Branch],
    pretrained: bool,
    **kwargs: Any,
) -> nn.Module:
    """Create a branched model and load its weights, on behalf of a timm entry point.

    Args:
        model_class: `Branched`, whose module imports this one.
        variant: The name under which the entry point is registered with timm.
        branch_class: `GHABranch` or `MSFFBranch`.
        pretrained: Load the weights that the pretrained config names. An ImageNet tag has weights
            only for the backbone, and any other source has them for the whole model.
        **kwargs: The entry point's keyword arguments: `backbone`, the arguments of
            `branch_class`, and timm's. All remaining ones are passed to the backbone.

    Returns:
        The model, or timm's feature extractor around it if `features_only=True`.

    Raises:
        ValueError: The backbone is unknown or unsupported, or an argument is invalid.
        FileNotFoundError: The `file` of `pretrained_cfg_overlay` does not exist.
        RuntimeError: The weights have missing or unknown keys.
    """
    base_cfg = kwargs.pop("pretrained_cfg", None)
    overlay = kwargs.pop("pretrained_cfg_overlay", None)
    cfg = resolve_pretrained_cfg(variant, base_cfg, overlay)
    backbone_name = kwargs.pop("backbone", BACKBONE)
    backbone_name = _validate_backbone_name(kwargs.pop("backbone_architecture", backbone_name))
    model_args = {key: kwargs.pop(key) for key in _MODEL_ARGUMENTS if key in kwargs}
    branch_args = {
        key: kwargs.pop(key) for key in list_module_arguments(branch_class) if key in kwargs
    }
    backbone_args = kwargs.pop("backbone_args", {}) | kwargs
    cache_dir = backbone_args.get("cache_dir")

    backbone_cfg = resolve_model_input_args(backbone_name, cache_dir=cache_dir)["pretrained_cfg"]
    backbone_overlay = _get_backbone_overlay(cfg, backbone_cfg) if pretrained else {}
    backbone_cfg |= backbone_overlay
    has_full_weights = not backbone_overlay and any(
        (cfg.source, cfg.file, cfg.state_dict, cfg.hf_hub_id != IMAGENET_CFG["hf_hub_id"])
    )
    # Only a backbone with a fixed input size accepts `img_size`.
    img_size = backbone_args.pop("img_size", None) or (has_full_weights and cfg.input_size[1:])
    if img_size and backbone_cfg.get("fixed_input_size"):
        backbone_args["img_size"] = img_size
    input_size = (
        backbone_args.get("in_chans", backbone_cfg["input_size"][0]),
        *to_2tuple(backbone_args.get("img_size") or backbone_cfg["input_size"][1:]),
    )
    num_classes = model_args.get(
        "num_classes", cfg.num_classes if has_full_weights else backbone_cfg["num_classes"]
    )
    backbone = _create_backbone(
        backbone_name,
        pretrained and not has_full_weights,
        num_classes,
        backbone_cfg,
        backbone_overlay,
        backbone_args,
    )
    if not has_full_weights:
        derived_cfg = _derive_pretrained_cfg(backbone.pretrained_cfg) | {"input_size": input_size}
        overlay = derived_cfg | (overlay or {})

    def create_model(global_pool: str = "avg", drop_rate: float = 0.0, **_: Any) -> nn.Module:
        make_branch = partial(branch_class, **branch_args)
        try:
            return model_class(
                backbone, make_branch, input_size, num_classes, global_pool, drop_rate
            )
        except (AssertionError, AttributeError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"{backbone_name} cannot be a backbone: {summarize_error(error)}"
            ) from error

    model = build_model_with_cfg(
        create_model,
        variant,
        pretrained and has_full_weights,
        pretrained_cfg=base_cfg,
        pretrained_cfg_overlay=overlay,
        pretrained_filter_fn=partial(_filter_checkpoint, cache_dir=cache_dir),
        feature_cfg={"feature_cls": "getter", "out_indices": len(backbone.feature_info[-5:])},
        cache_dir=cache_dir,
        **model_args | {"num_classes": num_classes, "in_chans": input_size[0]},
    )
    if isinstance(model, model_class):
        _record_arguments(model, backbone_name)
        if num_classes != vars(model)["pretrained_cfg"]["num_classes"]:
            clear_label_names(model)
    return model


def _validate_backbone_name(name: Any) -> str:
    """Return the canonical form of the `backbone` argument, or raise a `ValueError`."""
    if not isinstance(name, str):
        raise ValueError(
            "backbone must be a timm model's name, hf-hub:ORG/NAME or local-dir:DIRECTORY, "
            f"got an object of type {type(name).__name__}."
        )
    is_registry_name = not parse_model_name(name)[0]
    if is_registry_name and not timm.is_model(name):
        raise ValueError(f"Unknown backbone {name!r}. See timm.list_models().")
    if is_registry_name and not timm.get_pretrained_cfg(name):
        raise ValueError(
            f"{name} cannot be a backbone: it has no pretrained config that gives its input size."
        )
    return resolve_backbone_alias(name)


def _get_backbone_overlay(cfg: PretrainedCfg, backbone_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return the overlay with which the backbone loads the caller's `file` or `state_dict`.

    Args:
        cfg: The branched model's config, with the caller's overlay applied.
        backbone_cfg: The backbone's config.

    Returns:
        The overlay. It is empty if there are no such weights, or if they include a branch.
    """
    is_imagenet_tag = not cfg.source and cfg.hf_hub_id == IMAGENET_CFG["hf_hub_id"]
    if not is_imagenet_tag or not (cfg.state_dict or cfg.file):
        return {}
    if not cfg.state_dict and not Path(str(cfg.file)).is_file():
        raise FileNotFoundError(f"The file {cfg.file} in pretrained_cfg_overlay does not exist.")
    state_dict = cfg.state_dict or load_state_dict(str(cfg.file))
    if any(key.startswith("branch.") for key in state_dict):
        return {}
    classifier_name = to_2tuple(backbone_cfg["classifier"])[0]
    return {
        "file": cfg.file,
        "state_dict": cfg.state_dict,
        "num_classes": len(state_dict.get(f"{classifier_name}.weight", ())),
        # Clear the fields that describe the weights being replaced.
        **dict.fromkeys(("source", "license", "label_names")),
    }


def _create_backbone(
    name: str,
    pretrained: bool,
    num_classes: int,
    cfg: dict[str, Any],
    overlay: dict[str, Any],
    backbone_args: dict[str, Any],
) -> Any:
    """Create the timm backbone, and validate that it supports a branch.

    Args:
        name: The backbone's name for `timm.create_model`.
        pretrained: Load the backbone's weights.
        num_classes: The class count of the branched model.
        cfg: The backbone's pretrained config, with `overlay` applied.
        overlay: The `pretrained_cfg_overlay` that loads the caller's backbone weights, or {}.
        backbone_args: Further arguments for `timm.create_model`.
    """
    # timm validates the keys only if the class count equals that of the weights.
    needs_key_check = pretrained and bool(overlay or cfg.get("source"))
    try:
        backbone = create_timm_model(
            name,
            pretrained,
            pretrained_cfg_overlay=overlay,
            num_classes=cfg["num_classes"] if needs_key_check else num_classes,
            **backbone_args,
        )
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
        raise RuntimeError(
            f"The weights do not fit the backbone {name}: {summarize_error(error)}"
        ) from error
    if len(getattr(backbone, "feature_info", ())) < 3:
        raise ValueError(
            f"{name} cannot be a backbone: its feature_info lists fewer than 3 feature maps."
        )
    if not (pretrained and num_classes == cfg["num_classes"]):
        reinitialize_oversized_classifier(backbone.get_classifier())
    elif num_classes and not isinstance(backbone.get_classifier(), nn.Linear | nn.Conv2d):
        raise ValueError(
            f"The classifier of {name} is not a single linear layer, so its weights cannot be "
            f"reused. Pass a num_classes other than {num_classes}."
        )
    return backbone


def _filter_checkpoint(
    state_dict: dict[str, Tensor], model: nn.Module, cache_dir: CacheDirectory = None
) -> dict[str, Tensor]:
    """Restore the backbone's weights if `state_dict` omits them, and validate its keys."""
    state_dict = restore_backbone_weights(state_dict, cache_dir)
    validate_state_dict_keys(state_dict, model, classifier_prefixes=("classifier.",))
    return state_dict


def _record_arguments(model: Any, backbone_name: str) -> None:
    """Record the arguments that rebuild `model`, independently of defaults and backbone source."""
    backbone = model.backbone
    is_registry_name = not parse_model_name(backbone_name)[0]
    architecture = backbone_name if is_registry_name else backbone.pretrained_cfg["architecture"]
    backbone_args = get_recorded_model_args(backbone)
    backbone_args.pop("num_classes", None)
    model.architecture_args = {
        "backbone": architecture,
        # timm overwrites `backbone` with the caller's value, so the architecture needs another key.
        "backbone_architecture": architecture,
        "backbone_args": backbone_args,
        **model.branch.args,
    }
    update_model_args(model, **model.architecture_args)
