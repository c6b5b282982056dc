"""The names and descriptions of the zoo's models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import split_model_name_tag

from pestzoo.models import pest_groups
from pestzoo.models.pretrained import TRAINED_SOURCES, ZOO_DIRECTORY

# The registry name of each model that predicts without training, by its short name. A key of
# TRAINED_SOURCES without a tag is the directory of an architecture that has only one entry.
READY_MODELS = {pest_groups.SHORT_NAME: pest_groups.NAME} | {
    name.removeprefix("gha_net."): name
    for name in sorted(TRAINED_SOURCES, key=lambda name: not name.startswith("gha_net."))
    if "." in name
}


def get_trained_source(name: str) -> str | None:
    """Return the location of a ready model's checkpoint.

    Args:
        name: A short name such as "maize", or a registry name such as "gha_net.maize".

    Returns:
        "local-dir:PATH" or "hf-hub:org/name[@revision]", or None if `name` is not a ready model.
    """
    name = READY_MODELS.get(name, name)
    if name in READY_MODELS.values() and name not in TRAINED_SOURCES:
        name = split_model_name_tag(name)[0]
    return TRAINED_SOURCES.get(name)


def get_crop_model_name(directory: Path) -> str | None:
    """Return the short name of the crop's `gha_net` if `directory` holds a ready crop model."""
    tag = split_model_name_tag(directory.name)[1]
    return tag if tag and directory.parent == ZOO_DIRECTORY else None


@dataclass(frozen=True)
class ModelInfo:
    """A description of one `architecture.tag` of the zoo.

    Attributes:
        name: The name in timm's registry.
        parameters: The parameter count, with the tag's own number of classes.
        input_size: The input width in pixels.
        weights: A description of the weights and their training data.
        license: The license under which the weights are published.
        terms: Other terms that may apply to the weights.
        short_name: The name to pass to `load`, or None if the model needs training first.
        labels: The class names of a model that is ready to predict.
    """

    name: str
    parameters: int
    input_size: int
    weights: str
    license: str
    terms: str
    short_name: str | None
    labels: tuple[str, ...]


def list_models() -> list[ModelInfo]:
    """Describe every model and tag of the zoo, the ready ones first. Nothing is downloaded."""
    short_names = {name: short_name for short_name, name in READY_MODELS.items()}
    tags = timm.list_models(module=["am_msff", "branched", "gha_net"], pretrained=True)
    names = dict.fromkeys([*short_names, *tags])
    return [_create_model_info(name, short_names.get(name)) for name in names]


def _create_model_info(name: str, short_name: str | None) -> ModelInfo:
    with torch.device("meta"):
        model: Any = timm.create_model(name)
    cfg = model.pretrained_cfg
    return ModelInfo(
        name,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        input_size=cfg["input_size"][-1],
        weights=cfg["description"],
        license=cfg["license"],
        terms=" ".join(cfg.get("notes", ())),
        short_name=short_name,
        labels=tuple(cfg.get("label_names", ())),
    )
