"""Validation of the keyword arguments of the models' entry points."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from pestzoo._utils.errors import PestzooError, format_suggestion, summarize_error

type EntryPoint = Callable[..., nn.Module]

# For each argument that pestzoo adds to timm's, the architectures that take it.
_ARCHITECTURES_BY_ARGUMENT: defaultdict[str, list[str]] = defaultdict(list)


class UnknownArgumentError(PestzooError, TypeError):
    """A model does not take an argument. timm's contract requires a `TypeError`."""


def list_module_arguments(module_class: type[nn.Module]) -> list[str]:
    """Return the constructor's parameters, except the first (its input) and timm's arguments."""
    _, *names = inspect.signature(module_class).parameters
    return [name for name in names if name not in ("global_pool", "timm_args")]


def validate_arguments(*accepted_names: str) -> Callable[[EntryPoint], EntryPoint]:
    """Make an entry point reject an argument that neither it nor its backbone takes.

    An argument of another pestzoo architecture is rejected before the backbone is created,
    because some timm models ignore unknown arguments.

    Args:
        *accepted_names: The arguments that the entry point takes in addition to timm's.

    Returns:
        A decorator, to apply below `register_model`.
    """

    def wrap_function(entry_point: EntryPoint) -> EntryPoint:
        architecture = entry_point.__name__
        for argument in accepted_names:
            _ARCHITECTURES_BY_ARGUMENT[argument].append(architecture)

        @wraps(entry_point)
        def create_model(pretrained: bool = False, **kwargs: Any) -> nn.Module:
            # A checkpoint may have recorded an argument that its backbone ignored.
            saved_names = kwargs.get("pretrained_model_args", ())
            for name, value in kwargs.items():
                is_accepted = name in accepted_names or name in saved_names
                if name in _ARCHITECTURES_BY_ARGUMENT and not is_accepted:
                    raise UnknownArgumentError(
                        _explain_misplaced_argument(architecture, name, value)
                    )
            try:
                return entry_point(pretrained, **kwargs)
            except TypeError as error:
                match = re.search(r"unexpected keyword argument '(\w+)'", str(error))
                if not match or match[1] not in kwargs:
                    raise
                hint = format_suggestion(match[1], accepted_names)
                if not hint and accepted_names:
                    hint = f" Besides timm's arguments, it takes {', '.join(accepted_names)}."
                raise UnknownArgumentError(
                    f"Neither {architecture} nor its backbone takes the argument {match[1]!r}."
                    + hint
                ) from error

        return create_model

    return wrap_function


def _explain_misplaced_argument(architecture: str, name: str, value: object) -> str:
    """Name the architectures that take the argument, those of the same paper first."""
    paper_prefix = architecture[: len("gha_net")]
    alternatives = sorted(
        _ARCHITECTURES_BY_ARGUMENT[name],
        key=lambda alternative: not alternative.startswith(paper_prefix),
    )
    example = f"timm.create_model({alternatives[0]!r}, {name}={summarize_error(repr(value))})"
    return (
        f"{architecture} does not take the argument {name!r}, which is for "
        f"{', '.join(alternatives)}. For example, call {example}."
    )
