"""Creation of the model to train, from timm's registry or from a checkpoint."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from timm.layers import to_2tuple
from timm.models import (
    get_pretrained_cfg,
    load_pretrained,
    resolve_model_input_args,
    split_model_name_tag,
)

from pestzoo._utils.downloads import (
    find_safetensors_error,
    format_download_error,
    is_hub_client_error,
    parse_hub_name,
)
from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option
from pestzoo.checkpoint import hub
from pestzoo.checkpoint.format import create_timm_config, read_config
from pestzoo.checkpoint.licenses import get_base_models
from pestzoo.checkpoint.sources import LOCAL_PREFIX, ModelSource, resolve_model_source
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.models.adapters import ModelAdapter, create_adapter
from pestzoo.models.hub_backbone import create_timm_model
from pestzoo.models.staged import reinitialize_oversized_classifier
from pestzoo.training.adaptation import create_prior_weights
from pestzoo.training.base_licenses import find_base_licenses
from pestzoo.training.checkpoint_classes import ClassPlan, get_label_names, resolve_class_plan
from pestzoo.training.logistic_regression import LinearWeights
from pestzoo.training.network import Network
from pestzoo.training.options import TrainingOptions

_DATA_DEPENDENT_ARGUMENTS = ("num_classes", "in_chans")


def create_network(
    labels: Sequence[str], options: TrainingOptions, device: torch.device, image_count: int = 0
) -> Network:
    """Create the model that `options` names, in evaluation mode.

    Args:
        labels: The data's class names.
        options: The run's options. `options.model` must be set.
        device: The device to move the model to.
        image_count: The number of training and validation images, on which it depends whether a
            checkpoint is adapted.

    Raises:
        PestzooError: The model or its weights cannot be loaded, or it does not suit the data.
    """
    for name in _DATA_DEPENDENT_ARGUMENTS:
        if name in options.model_kwargs:
            raise PestzooError(
                f"model_kwargs has {name}={options.model_kwargs[name]!r}, but {name} is determined "
                "by the data. Remove it."
            )
    source = resolve_model_source(str(options.model), allow_registry=True)
    config = read_config(source.directory) if source.directory else {}
    from_checkpoint = bool(source.directory) and options.pretrained
    class_plan = ClassPlan(labels)
    if from_checkpoint:
        class_plan = resolve_class_plan(source, config, labels, image_count, options)
    labels, is_adapted = class_plan.labels, class_plan.adapted_scorer is not None
    try:
        if source.registry_name:
            model = _create_from_registry(source.registry_name, len(labels), options)
        else:
            model = _create_from_checkpoint(f"{LOCAL_PREFIX}{source.directory}", options)
            if is_adapted:
                _prepare_adaptation(model, class_plan)
            elif not class_plan.keeps_classifier and (
                options.pretrained or get_label_names(config) != list(labels)
            ):
                model.reset_classifier(len(labels))
    except Exception as error:  # It may come from timm, the Hub client or a user's entry point.
        raise PestzooError(_explain_creation_error(source, error)) from error

    pretrained_cfg = getattr(model, "pretrained_cfg", {})
    preprocessing = _resolve_preprocessing(pretrained_cfg, options)
    adapter = create_adapter(model.to(device).eval(), preprocessing.input_size)
    _validate_outputs(adapter, source.name, len(labels))
    architecture = config.get("architecture") or split_model_name_tag(str(source.registry_name))[0]
    has_weights = options.pretrained and any(map(pretrained_cfg.get, ("hf_hub_id", "url", "file")))
    has_trained_modules = from_checkpoint and not config.get("pestzoo", {}).get("untrained_modules")
    return Network(
        adapter,
        create_timm_config(model, architecture, labels, asdict(preprocessing)),
        preprocessing,
        pretrained_names=_list_pretrained_names(model) if has_weights else frozenset(),
        base_models=_list_base_models(source, config, adapter) if has_weights else [],
        base_licenses=(
            find_base_licenses(source, adapter.members, options.model_kwargs) if has_weights else []
        ),
        from_checkpoint=from_checkpoint,
        has_fitted_classifier=class_plan.keeps_classifier and not is_adapted,
        adapted_scorer=class_plan.adapted_scorer,
        has_untrained_modules=bool(_list_added_names(model)) and not has_trained_modules,
    )


@torch.no_grad()
def _prepare_adaptation(model: Any, class_plan: ClassPlan) -> None:
    """Replace the classifier of `model` with its scaled copy, extended by the new classes."""
    previous, class_count = model.get_classifier(), len(class_plan.labels)
    weights = LinearWeights(previous.weight, previous.bias)
    prior = create_prior_weights(weights, class_plan.temperature, class_count)
    model.reset_classifier(class_count)
    model.get_classifier().load_state_dict(prior._asdict())


def _create_from_registry(name: str, class_count: int, options: TrainingOptions) -> Any:
    config, kwargs = get_pretrained_cfg(name), dict(options.model_kwargs)
    # A branched model passes `img_size` on to a backbone that needs it.
    if config and (config.fixed_input_size or "backbone" in kwargs):
        kwargs.setdefault("img_size", options.recipe.img_size)
    if options.pretrained and {"pretrained_cfg", "pretrained_cfg_overlay"} & kwargs.keys():
        # timm checks the keys of a user's weights only if the class count is unchanged.
        create_timm_model(name, True, **kwargs)
    model = create_timm_model(name, options.pretrained, num_classes=class_count, **kwargs)
    if config and config.num_classes != class_count and hasattr(model, "get_classifier"):
        reinitialize_oversized_classifier(model.get_classifier())
    return model


def _create_from_checkpoint(name: str, options: TrainingOptions) -> Any:
    config, kwargs = resolve_model_input_args(name)["pretrained_cfg"], dict(options.model_kwargs)
    if config["fixed_input_size"]:
        kwargs.setdefault("img_size", options.recipe.img_size)
    # The model keeps the checkpoint's class count while it loads, so that timm checks every key.
    class_count = config["num_classes"]
    model: Any = timm.create_model(name, options.pretrained, num_classes=class_count, **kwargs)
    if not hasattr(model, "pretrained_cfg"):  # A user's entry point may load no weights itself.
        model.pretrained_cfg = config
        if options.pretrained:
            load_pretrained(model, config, num_classes=class_count)
    return model


def _explain_creation_error(source: ModelSource, error: Exception) -> str:
    name = source.registry_name or source.name
    if isinstance(error, PestzooError):
        return str(error)
    if is_hub_client_error(error):
        return format_download_error(name, find_safetensors_error(error) or error)
    if isinstance(error, SafetensorError) and source.hub_name:
        hint = hub.format_cache_hint(source.hub_name)
        return f"Cannot create {name}: {summarize_error(error)}. {hint}"
    if "No pretrained weights exist" in str(error):
        return (
            f"{name} has no pretrained weights. To train from random weights, "
            f"pass {format_option('pretrained', False)}."
        )
    return f"Cannot create {name}: {summarize_error(error)}"


def _resolve_preprocessing(
    pretrained_cfg: dict[str, Any], options: TrainingOptions
) -> Preprocessing:
    size = options.recipe.img_size or options.model_kwargs.get("img_size")
    overrides = {
        "input_size": size and (3, *to_2tuple(size)),
        "crop_pct": 1.0,
        "crop_mode": options.recipe.crop_mode,
    }
    return Preprocessing(**timm.data.resolve_data_config(overrides, pretrained_cfg=pretrained_cfg))


def _validate_outputs(adapter: ModelAdapter, name: str, class_count: int) -> None:
    try:
        shapes = [member.trace.output_shape for member in adapter.members]
    except (RuntimeError, AssertionError, ValueError) as error:
        raise PestzooError(
            f"{name} cannot take an input of {adapter.input_size}: {summarize_error(error)}"
        ) from error
    if any(shape != (class_count,) for shape in shapes):
        raise PestzooError(f"{name} must return one logit for each of the {class_count} classes.")


def _list_base_models(
    source: ModelSource, config: dict[str, Any], adapter: ModelAdapter
) -> list[str]:
    if source.hub_name:
        return [parse_hub_name(source.hub_name)[0]]
    if source.directory:
        return get_base_models(config)
    if "file" in adapter.model.pretrained_cfg:
        return []
    member_configs = (getattr(member.model, "pretrained_cfg", {}) for member in adapter.members)
    return [parse_hub_name(cfg["hf_hub_id"])[0] for cfg in member_configs if cfg.get("hf_hub_id")]


def _list_added_names(model: Any) -> Collection[str]:
    return model.added_parameters() if hasattr(model, "added_parameters") else ()


def _list_pretrained_names(model: Any) -> frozenset[str]:
    added_names = _list_added_names(model)
    heads = model.pretrained_cfg.get("classifier") or ()
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    return frozenset(
        name
        for name, _ in model.named_parameters()
        if name not in added_names and not name.startswith(head_prefixes)
    )
