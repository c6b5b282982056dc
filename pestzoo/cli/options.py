"""Command-line options and their help, derived from the Python function that a command calls."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import CycloptsError, Parameter

from pestzoo._utils.errors import PestzooError

StringList = Annotated[list[str] | None, Parameter(consume_multiple=True)]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON object per line.")]

# The parameters for which the command line accepts a narrower type than Python does.
_TYPE_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(("data", "out", "predictions", "report", "state_dir"), Path),
    **dict.fromkeys(("device", "loss", "model", "recipe"), str),
    **dict.fromkeys(("columns", "log_with", "model_kwargs"), StringList),
    "img_size": int,
    "pretrained": Annotated[bool | None, Parameter(negative="--no-pretrained")],
    "callbacks": Annotated[Any, Parameter(parse=False)],
}
# The parameters whose docstring entries show Python syntax.
_HELP_OVERRIDES = {
    "columns": "The table column for each ambiguous role, such as label=Species group=Trap.",
    "model_kwargs": "Arguments of the model, such as rga=False wiring=paper.",
}


def inherit_options[Command: Callable[..., None]](
    function: Callable[..., object],
) -> Callable[[Command], Command]:
    """Create a decorator that replaces a command's `**options` with the parameters of `function`.

    Each parameter that the command does not declare itself becomes a keyword option. The help of
    every shared parameter comes from the `Args` section of the docstring of `function`.
    """
    function_parameters = inspect.signature(function).parameters
    descriptions = _parse_argument_descriptions(function) | _HELP_OVERRIDES

    def format_flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')}" if match[1] in function_parameters else match[0]

    def add_help(parameter: inspect.Parameter, annotation: Any) -> inspect.Parameter:
        if parameter.name in function_parameters:
            help_text = re.sub(r"`(\w+)`", format_flag, descriptions.get(parameter.name, ""))
            annotation = Annotated[annotation, Parameter(help=help_text)]
        return parameter.replace(annotation=annotation)

    def wrap_function(command: Any) -> Any:
        *declared_parameters, _ = inspect.signature(command).parameters.values()
        parameters = {
            parameter.name: add_help(parameter, parameter.annotation)
            for parameter in declared_parameters
        }
        for name, parameter in function_parameters.items():
            if name not in parameters:
                option = parameter.replace(kind=parameter.KEYWORD_ONLY)
                parameters[name] = add_help(option, _TYPE_OVERRIDES.get(name, option.annotation))
        command.__signature__ = inspect.Signature(list(parameters.values()))
        command.__annotations__ = {
            name: parameter.annotation for name, parameter in parameters.items()
        }
        return command

    return wrap_function


def _parse_argument_descriptions(function: Callable[..., object]) -> dict[str, str]:
    """Return each entry of the `Args` section of a Google-style docstring, on one line."""
    docstring = re.sub(r"\n {8,}", " ", inspect.getdoc(function) or "")
    section = re.split(r"\n(?=\S)", docstring.partition("\nArgs:\n")[2])[0]
    return dict(re.findall(r"^ {4}(\w+): (.*)", section, re.MULTILINE))


def parse_columns_option(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the `ROLE=NAME` values of `--columns` converted to a dictionary.

    Raises:
        PestzooError: A value has no equals sign.
    """
    assignments: Sequence[str] = options.get("columns") or ()
    if invalid := [assignment for assignment in assignments if "=" not in assignment]:
        raise PestzooError(f"--columns takes ROLE=NAME, such as label=Species, not {invalid[0]!r}.")
    return options | {"columns": dict(assignment.split("=", 1) for assignment in assignments)}


def require_data_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the `DATA` arguments as a list, and raise a usage error if there are none."""
    if not paths:
        raise CycloptsError(msg="DATA is missing. Pass a directory of images, or a label table.")
    return list(paths)
