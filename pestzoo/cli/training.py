"""The `list`, `train` and `run` commands."""

import ast
import json
import os
import runpy
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import pestzoo
from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.text import escape_control_characters
from pestzoo.cli.options import JsonFlag, inherit_options, parse_columns_option, require_data_paths
from pestzoo.models.pretrained import IMAGENET_TERMS


def list_models(*, as_json: JsonFlag = False) -> None:
    """List the models of the zoo."""
    models = pestzoo.list_models()
    if as_json:
        print("\n".join(json.dumps(asdict(model)) for model in models))
        return
    print("Ready to use, as in: pestzoo predict crops leaf.jpg")
    for model in models:
        if model.short_name:
            labels = format_truncated_list(model.labels)
            print(f"  {model.short_name:22}{len(model.labels)} classes: {labels}")
    print(f"\n{'Model':28}{'Parameters':>11}{'Input':>8}  Weights")
    for model in models:
        sizes = f"{model.parameters / 1e6:9.1f} M{model.input_size:5} px"
        print(f"{model.name:28}{sizes}  {model.weights}")
    print(f"\nAll of them start from ImageNet weights. {IMAGENET_TERMS}")


@inherit_options(pestzoo.finetune)
def train(*data: Path, **options: Any) -> None:
    """Fine-tune a model on labeled images, and save its best validation epoch."""
    assignments = options.get("model_kwargs")
    options["model_kwargs"] = dict(map(_parse_model_argument, assignments)) if assignments else None
    result = pestzoo.finetune(require_data_paths(data), **parse_columns_option(options))
    if os.environ.get("RANK", "0") == "0":  # Under a distributed launcher, only rank 0 prints.
        print(escape_control_characters(result.summary))


def _parse_model_argument(assignment: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. The value is a Python literal if it parses as one, and else a string."""
    key, separator, value = assignment.partition("=")
    if not (key and separator):
        raise PestzooError(
            f"--model-kwargs takes KEY=VALUE, such as rga=False, not {assignment!r}."
        )
    # Accept these constants in any case, because the string "false" would be truthy.
    literal = value.capitalize() if value.lower() in ("true", "false", "none") else value
    try:
        return key, ast.literal_eval(literal)
    except ValueError, SyntaxError:
        return key, value


def run_script(
    script: Path, /, *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]
) -> None:
    """Run a Python script, such as timm's train.py, with the zoo's models registered.

    Args:
        script: The path of the script.
        arguments: The script's arguments, which are passed on unchanged.
    """
    if not script.is_file():
        raise PestzooError(
            f"The script {script} does not exist. The timm package does not install train.py or "
            "validate.py: clone https://github.com/huggingface/pytorch-image-models to get them."
        )
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))  # `python SCRIPT` does this for local imports.
    runpy.run_path(str(script), run_name="__main__")
