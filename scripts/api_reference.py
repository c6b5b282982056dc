"""Generate docs/reference/api.md from the docstrings of the public API.

python -m scripts.api_reference
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import pestzoo

PAGE = Path(__file__).parents[1] / "docs/reference/api.md"
INTRODUCTION = """\
# API reference

Look up a public name here. Other names are internal and may change. To classify an image:

```python
import pestzoo

print(pestzoo.load("am_msff_mnv3.beans").predict("leaf.jpg")[0].label)
```

`python -m scripts.api_reference` generates this page from the docstrings."""

# For each module, its public names, each with its public methods and properties.
PUBLIC_API: dict[str, dict[str, tuple[str, ...]]] = {
    "pestzoo": {
        "audit": (),
        "evaluate": (),
        "export": (),
        "finetune": (),
        "list_models": (),
        "load": (),
        "publish": (),
        "Audit": (),
        "BalancedFocalLoss": ("forward",),
        "Callback": ("on_setup", "on_epoch_end", "on_save"),
        "ClassBalancedSampler": ("set_epoch",),
        "Classifier": (
            "model",
            "transform",
            "predict",
            "predict_each",
            "embed",
            "heatmap",
            "has_heatmaps",
        ),
        "Evaluation": (),
        "Export": (),
        "GroupLoss": ("forward",),
        "Heatmap": (),
        "ModelInfo": (),
        "PestzooError": (),
        "PhotoError": ("detached",),
        "Prediction": (),
        "Recipe": (),
        "TrainingResult": ("summary",),
    },
    "pestzoo.layers": {
        "FABM": ("rate", "boost", "forward", "drop_part"),
        "GeM": (),
        "MSFF": ("forward",),
        "RGA": (),
        "RGAC": (),
        "RGAS": (),
        "SRL": ("sample", "feature_bank", "reason", "group"),
    },
    "pestzoo.models": {
        "backbone_cfg": (),
        "build": (),
        "AMMSFF": (),
        "Backbone": ("prefixes",),
        "Branched": (
            "added_parameters",
            "group_matcher",
            "forward_intermediates",
            "prune_intermediate_layers",
            "forward_features",
        ),
        "Ensemble": ("reset_classifier",),
        "GHANet": (),
    },
}

# A section of a Google docstring: a title line, followed by indented lines.
SECTION_PATTERN = re.compile(r"^(\w+):\n((?:    .*\n?)+)", re.MULTILINE)
# The sections whose body consists of `name: description` items.
LIST_SECTIONS = ("Args", "Attributes", "Raises")
MAX_SIGNATURE_WIDTH = 100


def parse_definition(definition: Any) -> Any:
    """Return the AST node of the function or class `definition`."""
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def format_signature(name: str, function: object) -> str:
    """Format the parameters of `function` as a Markdown code block that calls `name`.

    The parameters come from the source, so that the result is the same on every Python version.
    Annotations and `self` are omitted.
    """
    arguments = parse_definition(function).args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    call = f"{name}({ast.unparse(arguments)})"
    return f"```text\n{textwrap.fill(call, MAX_SIGNATURE_WIDTH, subsequent_indent='    ')}\n```"


def format_section(match: re.Match[str]) -> str:
    """Convert a `match` of `SECTION_PATTERN` to Markdown."""
    title, body = match[1], textwrap.dedent(match[2])
    if title in LIST_SECTIONS:
        body = re.sub(r"\n +", " ", body)
        body = re.sub(r"^(\S+): ", r"- `\1`: ", body, flags=re.MULTILINE)
    return f"**{title}**\n\n{body}"


def format_docstring(definition: object) -> str:
    """Convert the Google docstring of the function or class `definition` to Markdown."""
    docstring = ast.get_docstring(parse_definition(definition)) or ""
    return SECTION_PATTERN.sub(format_section, docstring)


def has_public_constructor(cls: type) -> bool:
    """Return whether `cls` defines a constructor whose signature the page should show.

    A dataclass lists its fields under "Attributes", and only `pestzoo.load` creates a `Classifier`.
    """
    return "__init__" in vars(cls) and not is_dataclass(cls) and cls is not pestzoo.Classifier


def format_entry(name: str, definition: Any, member_names: Sequence[str]) -> Iterator[str]:
    """Yield the Markdown blocks for the function or class `definition` and its `member_names`."""
    yield f"### {name}"
    if inspect.isfunction(definition):
        yield format_signature(name, definition)
    elif has_public_constructor(definition):
        yield format_signature(name, definition.__init__)
    yield format_docstring(definition)
    for member_name in member_names:
        member = getattr(definition, member_name)
        yield f"#### {name}.{member_name}"
        if isinstance(member, property):
            yield format_docstring(member.fget)
        else:
            yield format_signature(member_name, member)
            yield format_docstring(member)


def render_page() -> str:
    """Return the Markdown text of the API reference."""
    blocks = [INTRODUCTION]
    for module_name, entries in PUBLIC_API.items():
        module = import_module(module_name)
        blocks.append(f"## {module_name}")
        for name, member_names in entries.items():
            blocks += format_entry(name, getattr(module, name), member_names)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
