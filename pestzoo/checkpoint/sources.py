"""Resolving a `model` argument to a checkpoint directory or a name in timm's registry."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from timm.models import parse_model_name

from pestzoo._utils.devices import preserve_random_state
from pestzoo._utils.downloads import HUB_PREFIX
from pestzoo._utils.errors import PestzooError, format_suggestion
from pestzoo._utils.logging import format_option, log_warning, on_command_line
from pestzoo.checkpoint import hub
from pestzoo.checkpoint.format import (
    CONFIG_FILE,
    Checkpoint,
    get_pretrained_tag,
    open_checkpoint,
    parse_config,
)
from pestzoo.checkpoint.licenses import (
    get_base_models,
    get_card_licenses,
    list_checkpoint_licenses,
)
from pestzoo.checkpoint.model_card import find_card, parse_card
from pestzoo.data.decoding.images import IMAGE_SUFFIXES
from pestzoo.models.catalog import READY_MODELS, get_trained_source
from pestzoo.models.hub_backbone import resolve_backbone_alias

LOCAL_PREFIX = "local-dir:"


@dataclass(frozen=True)
class ModelSource:
    """The location of a model. Exactly one of `directory` and `registry_name` is set.

    Attributes:
        name: The `model` argument, as a string.
        directory: The local checkpoint directory. For a Hub repository, its cached snapshot.
        hub_name: "hf-hub:org/name[@revision]" if `directory` is a snapshot of that repository.
        registry_name: The name to pass to `timm.create_model` when training starts from timm's
            registry.
    """

    name: str
    directory: Path | None = None
    hub_name: str | None = None
    registry_name: str | None = None

    def get_directory(self) -> Path:
        """Return `directory`, which is always set unless `allow_registry=True` was passed."""
        if self.directory is None:
            raise ValueError(f"{self.name} is in timm's registry and has no checkpoint directory.")
        return self.directory


def resolve_model_source(
    model: str | os.PathLike[str], *, allow_registry: bool = False, with_card: bool = False
) -> ModelSource:
    """Resolve a `model` argument, and download the checkpoint if it is on the Hub.

    A local checkpoint directory takes precedence over a zoo model of the same name.

    Args:
        model: A checkpoint directory, a zoo model's name or "hf-hub:org/name[@revision]".
        allow_registry: Also accept a name in timm's registry, as a starting point for training.
            An architecture's name then takes precedence over a directory of the same name. The
            default backbone's Hub name resolves to its registry name, and a zoo model without
            weights of its own, such as "pests", resolves to its base model.
        with_card: Also download the model card of a Hub repository.

    Returns:
        The model's location.

    Raises:
        PestzooError: `model` is not a string or a path, does not name a model, or cannot be
            downloaded.
    """
    name = _validate_model_argument(model)
    if is_onnx_file(name):
        raise PestzooError(
            f"{name} is an ONNX file, which can only predict and be evaluated. Pass the checkpoint "
            "that it was exported from."
        )
    is_architecture = allow_registry and "." not in name and timm.is_model(name)
    is_local = Path(name, CONFIG_FILE).is_file() and not is_architecture
    if zoo_source := get_trained_source(name):
        location = name if is_local else zoo_source
    elif allow_registry:
        location = resolve_backbone_alias(name)
        if _is_registry_name(location):
            return ModelSource(name, registry_name=location)
        location = _normalize_source_prefix(location)
    else:
        location = name

    hub_name = location if location.startswith(HUB_PREFIX) else None
    if hub_name:
        directory = hub.download_checkpoint(hub_name, with_card=with_card)
    else:
        directory = _find_local_checkpoint(location)
    if allow_registry and zoo_source and not is_local:
        config = parse_config(directory / CONFIG_FILE, directory)
        if get_pretrained_tag(config):
            (base_model,) = get_base_models(config)
            return ModelSource(name, registry_name=base_model.removeprefix("timm/"))
    return ModelSource(name, directory, hub_name)


def is_onnx_file(model: object) -> bool:
    """Return whether the argument `model` names an ONNX file, which need not exist."""
    name = _validate_model_argument(model)
    is_directory = Path(name).expanduser().is_dir()
    return name.lower().endswith(".onnx") and not (is_directory or name.startswith(HUB_PREFIX))


def _validate_model_argument(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    raise PestzooError(
        f"model must be a checkpoint directory, a ready model's name or hf-hub:ORG/NAME, got an "
        f"object of type {type(model).__name__}. Pass the directory that pestzoo.finetune wrote, "
        "or save a timm model with timm.models.save_for_hf(model, directory) and pass that."
    )


def _is_registry_name(name: str) -> bool:
    """Return whether `name` is in timm's registry. Raise if it cannot be a checkpoint either."""
    try:
        prefix, _ = parse_model_name(name)
    except ValueError:  # timm rejects a path without a source prefix
        return False
    if prefix:
        return False
    if timm.is_model(name):
        return True
    if Path(name).expanduser().exists():
        return False
    raise PestzooError(
        f"Unknown model {name!r}. Pass a checkpoint directory, or a name from pestzoo list or "
        f"timm.list_models().{format_suggestion(name, timm.list_models())}"
    )


def _normalize_source_prefix(name: str) -> str:
    """Convert the other spellings that timm accepts for a prefix, such as "hf_hub:"."""
    try:
        prefix, identifier = parse_model_name(name)
    except ValueError:
        return name
    return f"{prefix}:{identifier}" if prefix else name


def _find_local_checkpoint(name: str) -> Path:
    """Return the checkpoint directory `name`, or raise an error that says what `name` is."""
    path = Path(name.removeprefix(LOCAL_PREFIX)).expanduser()
    if (path / CONFIG_FILE).is_file():
        return path
    ready_models = ", ".join(READY_MODELS)
    if name in timm.list_pretrained() or name in timm.list_models():
        command = "pestzoo train" if on_command_line.get() else "finetune"
        raise PestzooError(
            f"{name} has only ImageNet weights and is not trained on pests. Train it first, with "
            f"{command} and {format_option('model', name)}, then pass that run's directory. "
            f"Or use a ready model: {ready_models}."
        )
    if path.is_dir():
        cause = f"The model is missing: {path} is not a checkpoint, as it has no {CONFIG_FILE}"
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        cause = f"The model is missing: it comes first, and {path} is an image"
    elif path.exists():
        cause = f"The model is missing: {path} is a file, and a checkpoint is a directory"
    else:
        cause = f"The model directory {path} does not exist"
    raise PestzooError(
        f"{cause}. Pass crops for a leaf or a plant, or pests for an insect. Or pass the directory "
        f"that pestzoo train wrote, hf-hub:ORG/NAME, or any ready model: {ready_models}."
        f"{format_suggestion(name, READY_MODELS)}"
    )


def open_model(model: str | os.PathLike[str]) -> tuple[Path, Checkpoint]:
    """Resolve a `model` argument and load its checkpoint, with a warning if it is uncalibrated.

    Args:
        model: A checkpoint directory, a zoo model's name or "hf-hub:org/name[@revision]".

    Returns:
        The checkpoint's directory, and the loaded checkpoint.

    Raises:
        PestzooError: The checkpoint does not exist, cannot be downloaded or is damaged.
    """
    with preserve_random_state():  # weight initialization consumes random numbers
        source = resolve_model_source(model)
        directory = source.get_directory()
        try:
            checkpoint = open_checkpoint(directory)
        except PestzooError as error:
            if not source.hub_name or not isinstance(error.__cause__, SafetensorError):
                raise
            hint = hub.format_cache_hint(source.hub_name)
            raise PestzooError(f"{str(error).rstrip('.')}. {hint}") from error
    warn_if_provisional(source.name, checkpoint.training)
    if not checkpoint.calibration.thresholds:
        warning = (
            f"{source.name} was not calibrated by pestzoo, so it cannot detect "
            "out-of-distribution images, and is unsure only below 50% confidence."
        )
        if checkpoint.labels == [str(index) for index in range(len(checkpoint.labels))]:
            warning += " It has no label names, so its labels are indices, possibly ImageNet's."
        log_warning(warning)
    return directory, checkpoint


def warn_if_provisional(name: str, training: Mapping[str, Any]) -> None:
    """Warn if the config section `training` of the model `name` has a provisional calibration."""
    if training.get("provisional_calibration"):
        log_warning(
            f"The run that saved {name} had not ended, so its OOD score is fitted only to the "
            f"validation images. Training it with {format_option('resume', True)} completes that."
        )


def read_licenses(directory: Path, hub_name: str | None = None) -> list[str]:
    """Return the licenses that apply to a checkpoint, from its config and its model card.

    An unreadable card only logs a warning, so that a cached model still trains offline.

    Args:
        directory: The checkpoint directory, which may be a plain timm one.
        hub_name: The checkpoint's name on the Hub, if `directory` is a cached snapshot.
    """
    card_licenses = []
    try:
        if hub_name:
            hub.download_card(hub_name, directory)
        if (text := find_card(directory)) and text.lstrip().startswith("---"):
            card_licenses = get_card_licenses(parse_card(text, directory).data)
    except PestzooError as error:
        log_warning(f"{error} Any license on that card is not recorded in the new checkpoint.")
    return list_checkpoint_licenses(parse_config(directory / CONFIG_FILE, directory), card_licenses)
