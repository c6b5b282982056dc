"""The options of `finetune` that a run stores, so that it can be resumed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import nn

from pestzoo._utils.errors import PestzooError
from pestzoo.training.criteria import CUSTOM_LOSS
from pestzoo.training.recipe import RECIPES, Recipe, is_integer_in_range

PRECISIONS = ("float32", "bfloat16", "float16")
RECIPE_FIELDS = frozenset(recipe_field.name for recipe_field in fields(Recipe))


@dataclass(frozen=True)
class TrainingOptions:
    """A recipe, and the arguments of `finetune` that select the model and the execution."""

    recipe: Recipe = field(default_factory=Recipe)
    model: str | None = None
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    pretrained: bool = True
    drop_classes: bool = False
    precision: str | None = None
    accumulate: int = 1
    log_with: Sequence[str] = ()
    state_dir: str | None = None
    teacher: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise PestzooError(
                f"precision must be one of {', '.join(PRECISIONS)}, got {self.precision!r}."
            )
        if not is_integer_in_range(self.accumulate, 1):
            raise PestzooError(
                f"accumulate must be an integer of at least 1, got {self.accumulate!r}."
            )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> TrainingOptions:
        """Create options from any of the keys of `to_dict`. The others take their defaults."""
        recipe = Recipe(**{name: values[name] for name in RECIPE_FIELDS & values.keys()})
        return cls(recipe, **{name: values[name] for name in values.keys() - RECIPE_FIELDS})

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe's fields and the other options in one flat dict."""
        values = asdict(self)
        return values.pop("recipe") | values


def collect_explicit_options(recipe: str | Recipe | None, **arguments: Any) -> dict[str, Any]:
    """Collect the options that the caller of `finetune` has set.

    Args:
        recipe: A recipe or its name, which sets all of its fields.
        **arguments: Options that override the recipe. None means that one is not set.

    Returns:
        The options for `TrainingOptions.from_dict`, as JSON values, so that they compare equal to
        those that a resumed run reads back.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        if recipe not in RECIPES:
            raise PestzooError(f"recipe must be one of {', '.join(RECIPES)}, got {recipe!r}.")
        recipe = RECIPES[recipe]
    options = {name: value for name, value in arguments.items() if value is not None}
    if "val_fraction" in options:
        options["folds"] = 0
    if isinstance(options.get("model"), nn.Module):
        raise PestzooError(
            f"model must be a name, got an object of type {type(options['model']).__name__}. "
            "Register your network with timm.models.register_model, and pass its timm name."
        )
    if not isinstance(teacher := options.get("teacher", ""), str | os.PathLike):
        raise PestzooError(
            "teacher must be a checkpoint directory or a ready model's name, got an object of "
            f"type {type(teacher).__name__}."
        )
    if isinstance(options.get("loss"), nn.Module):
        options["loss"] = CUSTOM_LOSS
    if "model_kwargs" in options:
        options["model_kwargs"] = dict(options["model_kwargs"])
    if isinstance(options.get("log_with"), str):
        options["log_with"] = [options["log_with"]]
    if "state_dir" in options:
        options["state_dir"] = Path(options["state_dir"]).expanduser().resolve()
    options = (asdict(recipe) if recipe else {}) | options
    return {name: _to_json_value(name, value) for name, value in options.items()}


def _to_json_value(name: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value, default=os.fspath))
    except TypeError as error:
        raise PestzooError(
            f"{name} must hold only numbers, strings and lists, since a checkpoint stores it as "
            f"JSON, got {value!r}."
        ) from error
