"""Write a trained model into pestzoo/zoo/, with a model card that reports its test scores."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

import pestzoo
from benchmarks.result_files import ROOT
from benchmarks.tables import format_table
from pestzoo._utils.files import write_atomically
from pestzoo.checkpoint import model_card
from pestzoo.checkpoint.format import CONFIG_FILE
from pestzoo.models.pretrained import ZOO_DIRECTORY
from scripts.crop_zoo.image_collections import Collection

RUNS_DIRECTORY = ROOT / "runs/shipping"
CARD_METRICS = ("accuracy", "macro_f1", "calibration_error", "answered", "answered_accuracy")


def overwrite_files(files: Mapping[Path, bytes]) -> None:
    """Replace each path in `files` atomically with its new content."""

    def commit_files(temporary_paths: Mapping[Path, Path]) -> None:
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)

    write_atomically(files, commit_files)


def ensure_finetuned(data: Path, run_directory: Path, **options: Any) -> Path:
    """Fine-tune on `data` unless `run_directory` holds a finished run, and return that directory.

    An interrupted run is resumed. The `options` are passed to `pestzoo.finetune`.
    """
    resume = (run_directory / "resume.pt").exists()
    if resume or not (run_directory / CONFIG_FILE).exists():
        pestzoo.finetune(data, out=run_directory, resume=resume, **options)
    return run_directory


def write_zoo_model(
    name: str, files: Mapping[str, bytes], data: Path, dataset: Collection, limitations: str
) -> None:
    """Write a checkpoint into the zoo, evaluate it there, and write its model card.

    Args:
        name: The model's name, as "architecture.tag".
        files: The content of each file of the checkpoint, by file name.
        data: The dataset whose test split is scored.
        dataset: That dataset's description.
        limitations: Text to append to the card's section on limitations.
    """
    config = json.loads(files[CONFIG_FILE])
    description = f"Trained on {dataset.title}: {', '.join(config['label_names'])}"
    config["pretrained_cfg"] |= {"description": description, "license": dataset.weights_license}
    config_file = json.dumps(config, indent=2).encode()
    files = {**files, CONFIG_FILE: config_file}
    directory = ZOO_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    overwrite_files({directory / file_name: content for file_name, content in files.items()})

    evaluation: Mapping[str, Any] = pestzoo.evaluate(directory, data, split="test")
    card = _render_card(name, config_file, dataset, limitations, evaluation)
    overwrite_files({directory / "README.md": card.encode()})
    print(name, {metric: evaluation[metric] for metric in CARD_METRICS})


def _render_card(
    name: str,
    config_file: bytes,
    dataset: Collection,
    limitations: str,
    evaluation: Mapping[str, Any],
) -> str:
    """Render a run's standard card, extended by the dataset, the test scores and the license."""
    config = json.loads(config_file)
    # "answered_accuracy" is None if the model abstains on every test image.
    scores = {key: evaluation[key] for key in CARD_METRICS if evaluation[key] is not None}
    scores["accuracy_95_low"], scores["accuracy_95_high"] = evaluation["accuracy_interval"]
    metadata = model_card.create_card_metadata(config, name, dataset.title, "test", scores)
    sections = {"Data": dataset.credit, "Test scores": _format_test_scores(scores, evaluation)}
    return render_zoo_card(name, config_file, metadata, sections, limitations)


def render_zoo_card(
    name: str,
    config_file: bytes,
    metadata: ModelCardData,
    sections: Mapping[str, str],
    limitations: str,
) -> str:
    """Render a run's standard card with additional text, and with the license in its config.

    Args:
        name: The model's name, as "architecture.tag".
        config_file: The content of its config.json.
        metadata: The card's YAML header.
        sections: The text under each heading that follows, or replaces, the list of classes.
        limitations: Text to append to the section on limitations.
    """
    config = json.loads(config_file)
    metadata.license = config["pretrained_cfg"]["license"]
    standard_sections = model_card.create_card_sections(config, name)
    first_sections = {heading: standard_sections.pop(heading) for heading in ("Use", "Classes")}
    all_sections = {**first_sections, **sections, **standard_sections}
    all_sections["Limitations"] += f"\n\n{limitations}"
    all_sections["License"] = all_sections["License"].replace(
        model_card.NO_LICENSE_NOTICE, model_card.format_license_sentence(metadata.license)
    )
    return model_card.render_card(config_file, metadata, all_sections)


def _format_test_scores(scores: Mapping[str, float], evaluation: Mapping[str, Any]) -> str:
    class_rows = [
        [label, metrics["photos"], f"{metrics['precision']:.3f}", f"{metrics['recall']:.3f}"]
        for label, metrics in evaluation["per_class"].items()
    ]
    paragraphs = [
        f"On the {evaluation['photos']} images of the test split.",
        model_card.format_score_table(scores),
        format_table([["Class", "Images", "Precision", "Recall"], *class_rows]).strip(),
    ]
    return "\n\n".join(paragraphs)
