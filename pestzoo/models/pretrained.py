"""Pretrained configs, and weight loading through timm with validation of every key."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from timm.models import build_model_with_cfg, get_pretrained_cfg
from torch import Tensor, nn

from pestzoo.models._timm_compat import update_model_args
from pestzoo.models.backbone import Backbone, remap_key
from pestzoo.models.hub_backbone import build_with_verified_backbone
from pestzoo.models.staged import StagedModel, clear_label_names

IMAGENET_TERMS = "ImageNet's own terms are non-commercial, and may bind weights trained on it."
# Has one checkpoint directory per tag. The config stays here even if the weights are on the Hub.
ZOO_DIRECTORY = Path(__file__).parents[1] / "zoo"
# The location of each tag's weights: a directory in the package, or "hf-hub:org/name@revision".
TRAINED_SOURCES = {
    config.parent.name: f"local-dir:{config.parent}"
    for config in sorted(ZOO_DIRECTORY.glob("*/config.json"))
}


def read_trained_cfgs(architecture: str) -> dict[str, dict[str, Any]]:
    """Return the pretrained config of each crop-trained tag of `architecture`, by model name."""
    names = [name for name in TRAINED_SOURCES if name.startswith(f"{architecture}.")]
    return {name: _read_trained_cfg(name, TRAINED_SOURCES[name]) for name in names}


def _read_trained_cfg(name: str, source: str) -> dict[str, Any]:
    """Read the pretrained config of the zoo model `name`, whose weights are at `source`."""
    config = json.loads((ZOO_DIRECTORY / name / "config.json").read_bytes())
    scheme, _, location = source.partition(":")
    is_on_hub = scheme == "hf-hub"
    source_cfg = {"hf_hub_id": location} if is_on_hub else {"file": f"{location}/model.safetensors"}
    cfg = {
        **config["pretrained_cfg"],
        "label_names": config["label_names"],
        "notes": [IMAGENET_TERMS],
    }
    cfg = {key: tuple(value) if isinstance(value, list) else value for key, value in cfg.items()}
    return cfg | source_cfg | {"pool_size": tuple(side // 32 for side in cfg["input_size"][1:])}


def backbone_cfg(backbone: Backbone, tag: str, size: int) -> dict[str, Any]:
    """Create the pretrained config of a model that loads only its backbone's timm weights.

    Args:
        backbone: The timm model and its partition into stages.
        tag: timm's pretrained tag of the backbone, such as "a1_in1k".
        size: The side length of the input images, in pixels.

    Returns:
        A config for `timm.models.generate_default_cfgs`.
    """
    timm_cfg: Any = get_pretrained_cfg(f"{backbone.architecture}.{tag}")
    return {
        "hf_hub_id": timm_cfg.hf_hub_id,
        "description": f"ImageNet backbone {timm_cfg.hf_hub_id}; not trained on pests",
        "license": timm_cfg.license,
        "notes": (IMAGENET_TERMS,),
        "num_classes": timm_cfg.num_classes,
        "input_size": (3, size, size),
        "pool_size": (size // 32, size // 32),
        "crop_pct": 1.0,
        "interpolation": timm_cfg.interpolation,
        "mean": timm_cfg.mean,
        "std": timm_cfg.std,
        "first_conv": remap_key(f"{timm_cfg.first_conv}.", backbone.prefixes()).removesuffix("."),
        "classifier": "classifier",
    }


def checkpoint_filter_fn(state_dict: dict[str, Tensor], model: StagedModel) -> dict[str, Tensor]:
    """Convert a backbone's state dict to a `StagedModel`'s, and validate the keys.

    timm skips its key check when `num_classes` changes, which would silently leave weights random.

    Args:
        state_dict: The weights of either the timm backbone or the whole model.
        model: The model that will load the weights.

    Returns:
        The state dict of the whole model. Backbone weights are completed with the initial
        weights of the added modules.

    Raises:
        RuntimeError: The weights have missing or unknown keys.
    """
    model_state = model.state_dict()
    prefixes = model.backbone_prefixes
    # A directory or a Hub repository sets `source`, and must contain the whole model. So must a
    # file that replaces a tag's weights, if it uses the staged model's key names.
    has_staged_keys = any(
        key in model_state and not key.startswith("classifier.") for key in state_dict
    )
    if "source" not in vars(model)["pretrained_cfg"] and not has_staged_keys:
        added_state = {
            key: tensor
            for key, tensor in model_state.items()
            if not key.startswith(tuple(prefixes.values()))
        }
        backbone_state = {
            remap_key(key, prefixes): tensor
            for key, tensor in state_dict.items()
            if not key.startswith(tuple(model.discarded_prefixes))
        }
        state_dict = backbone_state | added_state
    validate_state_dict_keys(state_dict, model, classifier_prefixes=("classifier.",))
    return state_dict


def validate_state_dict_keys(
    state_dict: dict[str, Tensor], model: nn.Module, classifier_prefixes: tuple[str, ...]
) -> None:
    """Validate that `state_dict` has the same keys as `model`.

    Args:
        state_dict: The weights to load.
        model: The model that will load them.
        classifier_prefixes: The key prefixes of the classifiers, which timm itself checks or
            replaces.

    Raises:
        RuntimeError: `state_dict` has missing or unknown keys.
    """
    model_state = model.state_dict()

    def is_validated(key: str) -> bool:
        # Older ResNet checkpoints have no `num_batches_tracked` buffers.
        return not key.startswith(classifier_prefixes) and not key.endswith(".num_batches_tracked")

    missing_keys = [key for key in model_state if key not in state_dict and is_validated(key)]
    unknown_keys = [key for key in state_dict if key not in model_state and is_validated(key)]
    if missing_keys or unknown_keys:
        raise RuntimeError(
            f"The weights do not fit this model: {_format_key_count(missing_keys, 'missing')}, "
            f"{_format_key_count(unknown_keys, 'unknown')}. Create the model with the name and "
            "arguments that the weights were saved with."
        )


def _format_key_count(keys: list[str], adjective: str) -> str:
    return f"{len(keys)} {adjective} keys" + (f" (such as {keys[0]})" if keys else "")


def build(
    model_class: type[StagedModel],
    variant: str,
    backbone: Backbone,
    pretrained: bool,
    **kwargs: Any,
) -> nn.Module:
    """Create a staged model and load its weights, on behalf of a timm entry point.

    Args:
        model_class: `AMMSFF` or `GHANet`.
        variant: The name under which the entry point is registered with timm.
        backbone: The timm model and its partition into stages.
        pretrained: Load the weights that the pretrained config names.
        **kwargs: The entry point's keyword arguments, for timm and for `model_class`.

    Returns:
        The model, or timm's feature extractor around it if `features_only=True`.
    """
    model = build_with_verified_backbone(
        partial(build_model_with_cfg, model_class),
        variant,
        pretrained,
        pretrained_filter_fn=checkpoint_filter_fn,
        # timm's default feature extractor would skip the modules between the stages.
        feature_cfg={"feature_cls": "getter", "out_indices": tuple(range(len(backbone.stages)))},
        backbone=backbone,
        **kwargs,
    )
    if isinstance(model, StagedModel):
        # Save the resolved arguments with every checkpoint, so that it loads if a default changes.
        update_model_args(model, **model.architecture_args)
        if model.num_classes != vars(model)["pretrained_cfg"]["num_classes"]:
            clear_label_names(model)
    return model
