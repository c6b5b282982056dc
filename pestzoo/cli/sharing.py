"""The `export` and `publish` commands."""

from typing import Any

import pestzoo
from pestzoo._utils.text import escape_control_characters
from pestzoo.cli.options import inherit_options, parse_columns_option


@inherit_options(pestzoo.export)
def export(model: str, /, **options: Any) -> None:
    """Export a trained model to ONNX, with its labels and preprocessing in a JSON file."""
    result = pestzoo.export(model, **parse_columns_option(options))
    print(escape_control_characters(result.summary))


@inherit_options(pestzoo.publish)
def publish(model: str, repository: str, /, **options: Any) -> None:
    """Upload a checkpoint to the Hugging Face Hub, without its images or training state."""
    url = pestzoo.publish(model, repository, **options)
    print(f"Published as a {'public' if options.get('public') else 'private'} model: {url}")
