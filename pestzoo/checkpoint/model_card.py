"""Rendering, finding and parsing a checkpoint's model card."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.text import escape_control_characters
from pestzoo.checkpoint.format import CARD_FILES, CONFIG_FILE
from pestzoo.checkpoint.licenses import (
    UNKNOWN,
    format_license_metadata,
    get_base_licenses,
    get_base_models,
    get_inherited_license,
    list_restrictive_licenses,
)
from pestzoo.data.splits import format_leaked_count
from pestzoo.metrics import format_accuracy
from pestzoo.models.pretrained import IMAGENET_TERMS

# `publish` searches saved cards for the next three strings and for the license sentences. When one
# is reworded, add its earlier form to _LEGACY_WORDING.
NO_LICENSE_NOTICE = (
    "No license is claimed: the terms of the training images and of the starting weights may "
    "apply to this model."
)
INSTALLATION_NOTICE = (
    "This needs pestzoo, which is not on PyPI. Get its source from the author of this model, and "
    "run `pip install .` in the source directory."
)
DIRECTORY_COMMENT = "  # the directory of this card"
# The current form of each phrase that earlier versions wrote differently.
_LEGACY_WORDING = {
    "No licence is claimed: the terms of the training photos and of the starting weights may "
    "bind this model.": NO_LICENSE_NOTICE,
    "The weights are under the licence `": "The weights are under the license `",
    "The licence of the starting weights": "The license of the starting weights",
    "The licence of some starting weights": "The license of some starting weights",
}
# Without a base_model_relation, the Hub lists a model with two base models as their merge.
BASE_MODEL_RELATION = "finetune"
_LIMITATIONS = (
    "The model predicts only these classes, and expects images like its training data. It abstains "
    "(`unsure=True`) when its confidence is low or the image is out of distribution, but a new "
    "species or disease that resembles a known class can still get a confident, wrong prediction."
)
_IMAGENET_NOTICE = (
    f"Most starting weights, including timm's, were trained on ImageNet. {IMAGENET_TERMS}"
)


def create_card_marker(config_file: bytes) -> str:
    """Return the HTML comment that identifies a checkpoint's card, even after it is edited.

    Args:
        config_file: The contents of the checkpoint's config.json.
    """
    # Serializing again makes the digest independent of line endings and indentation.
    normalized_config = json.dumps(json.loads(config_file)).encode()
    return f"<!-- The card of checkpoint {hashlib.sha256(normalized_config).hexdigest()[:12]} -->"


def find_card(directory: Path) -> str | None:
    """Return the text of the model card in a checkpoint `directory`, or None if it has none.

    In a pestzoo checkpoint, only a file that contains the checkpoint's marker counts as its card.
    """
    config_file = (directory / CONFIG_FILE).read_bytes()
    marker = create_card_marker(config_file) if "pestzoo" in json.loads(config_file) else ""
    paths = [directory / name for name in CARD_FILES if (directory / name).is_file()]
    texts = (path.read_text("utf-8-sig", "replace") for path in paths)
    return next((text for text in texts if marker in text), None)


def parse_card(text: str, directory: Path) -> ModelCard:
    """Parse the card `text` of the checkpoint in `directory`, or raise a `PestzooError`."""
    try:
        return ModelCard(text)
    except Exception as error:  # from the YAML parser or huggingface_hub
        raise PestzooError(
            f"The model card in {directory} has invalid metadata: {summarize_error(error)}"
        ) from error


def update_legacy_wording(text: str) -> str:
    """Replace the license sentences of earlier versions in a card's `text` with current ones."""
    for legacy_phrase, current_phrase in _LEGACY_WORDING.items():
        text = text.replace(legacy_phrase, current_phrase)
    return text


def render_model_card(config_file: bytes) -> str:
    """Render a training run's model card from `config_file`, the contents of its config.json."""
    config = json.loads(config_file)
    scores = config["pestzoo"]["validation"]
    metadata = create_card_metadata(
        config, config["architecture"], "Unnamed images", "validation", scores
    )
    return render_card(config_file, metadata, create_card_sections(config, "."))


def render_card(config_file: bytes, metadata: ModelCardData, sections: Mapping[str, str]) -> str:
    """Assemble a model card from its metadata, marker, title, summary and sections.

    Args:
        config_file: The contents of the checkpoint's config.json.
        metadata: The card's YAML header.
        sections: The Markdown text under each heading, in order.

    Returns:
        The contents of README.md.
    """
    config = json.loads(config_file)
    training = config["pestzoo"]
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        create_card_marker(config_file),
        f"# {metadata.model_name}, fine-tuned with pestzoo",
        f"An image classifier with {config['num_classes']} classes, trained on "
        f"{training['photos']['train']} images. {_describe_weights(training)}",
        *(f"## {heading}\n\n{text}" for heading, text in sections.items()),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _describe_weights(training: Mapping[str, Any]) -> str:
    if training.get("trained_branch"):
        description = "The branch and the classifier were trained, on a frozen backbone."
    elif "kept_classes" in training:
        description = "An earlier model's classifier was adapted, on frozen features."
        if kept_count := int(training["kept_classes"]):
            description += f" The scores do not cover {kept_count} classes that had no new image."
    elif training["epoch"]:
        description = f"These are the weights after epoch {training['epoch']}."
    else:
        description = "Only the classifier was fitted, on frozen features."
    if training.get("provisional_calibration"):
        description += " The run had not ended, so the abstention thresholds are provisional."
    if training.get("untrained_modules"):
        description += " The modules that the architecture adds to its backbone are untrained."
    return description


def create_card_sections(config: Mapping[str, Any], model_name: str) -> dict[str, str]:
    """Create the standard sections of a model card.

    Args:
        config: The checkpoint's config.
        model_name: The argument of `pestzoo.load` in the usage example.

    Returns:
        The Markdown text under each heading, in order.
    """
    training = config["pestzoo"]
    settings = config["model_args"] | training["recipe"]
    setting_lines = [f"{name}: {json.dumps(value)}" for name, value in settings.items()]
    validation_table = format_score_table(training["validation"])
    return {
        "Use": f"{format_requirements(config)}\n\n{_format_usage_example(model_name)}",
        "Classes": _format_code_block(config["label_names"]),
        **({"Teacher": _format_teacher(training["teacher"])} if "teacher" in training else {}),
        "Validation scores": f"{format_validation_score(training)}\n\n{validation_table}",
        "Limitations": _LIMITATIONS,
        "License": _format_license_section(config),
        "Settings": _format_code_block(setting_lines),
    }


def create_card_metadata(
    config: Mapping[str, Any],
    model_name: str,
    dataset_name: str,
    split: str,
    scores: Mapping[str, float],
) -> ModelCardData:
    """Create the YAML header of a model card.

    Args:
        config: The checkpoint's config.
        model_name: The name in the card's title and evaluation results.
        dataset_name: The dataset on which `scores` were measured.
        split: The split on which `scores` were measured.
        scores: Metrics by name. "accuracy" and "macro_f1" are reported.
    """
    base_models, inherited_license = get_base_models(config), get_inherited_license(config)
    results = [
        EvalResult(
            task_type="image-classification",
            dataset_type="imagefolder",
            dataset_name=dataset_name,
            dataset_split=split,
            metric_type=metric_type,
            metric_name=metric_name,
            metric_value=round(scores[metric_name], 4),
        )
        for metric_type, metric_name in (("accuracy", "accuracy"), ("f1", "macro_f1"))
    ]
    license_metadata: dict[str, Any] = {}
    if inherited_license:
        license_metadata = format_license_metadata(inherited_license)
    return ModelCardData(
        library_name=get_library_name(config),
        pipeline_tag="image-classification",
        tags=["pestzoo"],
        base_model=base_models or None,
        base_model_relation=BASE_MODEL_RELATION if base_models else None,
        metrics=[result.metric_type for result in results],
        model_name=model_name,
        eval_results=results,
        **license_metadata,
    )


def get_library_name(config: Mapping[str, Any]) -> str:
    """Return the card's `library_name` for a checkpoint's `config`.

    The Hub shows a usage example for that library, so it is "timm" only if timm can load the model
    without pestzoo.
    """
    return "timm" if _get_defining_package(config) == "timm" else "pestzoo"


def _get_defining_package(config: Mapping[str, Any]) -> str | None:
    """Return the top-level package that registers the architecture, or None if none does."""
    if not timm.is_model(config["architecture"]):
        return None
    return timm.model_entrypoint(config["architecture"]).__module__.partition(".")[0]


def format_validation_score(training: Mapping[str, Any]) -> str:
    """Return sentences with a run's validation accuracy, its confidence interval and its bias.

    Args:
        training: The "pestzoo" section of the checkpoint's config.
    """
    sample_count = training.get("cross_validated") or training["photos"]["val"]
    accuracy = format_accuracy(training["validation"]["accuracy"], sample_count)
    leak_notice = format_leaked_count(int(training.get("leaked_photos", 0)))
    if "cross_validated" in training:
        return (
            "The model was fitted to all images of a small dataset. By cross-validation on them, "
            f"its accuracy is {accuracy}.{leak_notice}"
        )
    return (
        f"The accuracy is {accuracy}. These images also selected the epoch, so expect a lower "
        f"accuracy on new ones.{leak_notice}"
    )


def format_score_table(scores: Mapping[str, float]) -> str:
    """Return a Markdown table with one row for each metric in `scores`."""
    rows = [f"| {name} | {value:.4f} |" for name, value in scores.items()]
    return "\n".join(["| Metric | Score |", "|---|---|", *rows])


def format_requirements(config: Mapping[str, Any]) -> str:
    """Return the paragraph on what to install and import to load the checkpoint with `config`."""
    if _get_defining_package(config) in ("timm", "pestzoo"):
        return INSTALLATION_NOTICE
    return (
        f"{INSTALLATION_NOTICE} This model's architecture is not part of timm or pestzoo: before "
        "the code below, import the author's module that registers it with timm."
    )


def format_license_sentence(license: str) -> str:
    """Return the sentence that declares `license` for the checkpoint's weights."""
    return f"The weights are under the license `{license}`."


def format_base_licenses(config: Mapping[str, Any]) -> str:
    """Return the paragraph on the starting weights' licenses in `config`, or "" if it has none."""
    licenses = get_base_licenses(config)
    known_licenses = " and ".join(f"`{name}`" for name in licenses if name != UNKNOWN)
    sentences = []
    if known_licenses:
        sentences.append(f"The starting weights are under {known_licenses}.")
    if list_restrictive_licenses(config):
        sentences.append("Read those terms before you use or share this model.")
    if UNKNOWN in licenses:
        quantifier = "some" if known_licenses else "the"
        sentences.append(f"The license of {quantifier} starting weights is unknown.")
    return " ".join(sentences)


def _format_license_section(config: Mapping[str, Any]) -> str:
    inherited_license = get_inherited_license(config)
    paragraphs = [
        format_license_sentence(inherited_license) if inherited_license else NO_LICENSE_NOTICE,
        format_base_licenses(config),
        _IMAGENET_NOTICE if get_base_models(config) else "",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _format_teacher(teacher: Mapping[str, Any]) -> str:
    lines = [f"{key}: {teacher[key]}" for key in ("name", "architecture", "digest")]
    return (
        "The model was distilled from the following teacher, whose licenses count among those of "
        "the starting weights. The digest is the SHA-256 of its parameters.\n\n"
        + _format_code_block(lines)
    )


def _format_usage_example(model_name: str) -> str:
    comment = DIRECTORY_COMMENT if model_name == "." else ""
    return (
        f'```python\nimport pestzoo\n\nclassifier = pestzoo.load("{model_name}"){comment}\n'
        '(prediction,) = classifier.predict(["leaf.jpg"])\n'
        'print("unsure" if prediction.unsure else prediction.label)\n```'
    )


def _format_code_block(lines: list[str]) -> str:
    """Return a code block that no line can close, so that labels are never parsed as markup."""
    text = "\n".join(map(escape_control_characters, lines))
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
