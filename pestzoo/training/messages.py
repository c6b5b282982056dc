"""The log messages of a run: its plan, each row's scores, and warnings about the result."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pestzoo._utils.errors import format_truncated_list
from pestzoo._utils.logging import format_option, log_info, log_warning
from pestzoo.checkpoint.history import format_epoch_name, select_best_row
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.records import Record
from pestzoo.metrics import compute_wilson_interval, format_accuracy
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.network import Network
from pestzoo.training.plan import TrainingPlan
from pestzoo.training.recipe import Recipe

_ROW_TITLES = {
    "probe": "Frozen features",
    "adaptation": "Adapted on frozen features",
    "partner": "With the second backbone",
    "branch": "Frozen features, with the branch",
}


def log_data_summary(labels: Sequence[str], records: Sequence[Record], plan: TrainingPlan) -> None:
    """Log the class names `labels`, and the size of each split of `records`."""
    counts = Counter(record.split for record in records)
    validation = "scored by cross-validation" if plan.folds else f"{counts['val']} to validate on"
    log_info(
        f"{len(labels)} classes ({format_truncated_list(labels)}): {counts['train']} images to "
        f"train on, {validation}, {counts['test']} kept for testing."
    )


def log_training_plan(
    plan: TrainingPlan,
    network: Network,
    context: DistributedContext,
    stage_descriptions: Sequence[str],
    history: list[dict[str, Any]],
) -> None:
    """Log the model, the device and the stages, and where a run with a `history` resumes."""
    weights = "its own initial weights"
    if network.pretrained_names:
        repositories = [] if network.from_checkpoint else network.base_models
        weights = " and ".join(repositories) or "its saved weights"
    device = str(context.device)
    if context.world_size > 1:
        device = f"{context.world_size} {context.device.type} processes"
    height, width = network.preprocessing.input_size[1:]
    stages = ", then ".join(filter(None, stage_descriptions))
    log_info(
        f"Training {network.timm_config['architecture']} from {weights} on {device} in "
        f"{plan.precision}, at {width}x{height} px: {stages}."
        + (f" Resuming after {format_epoch_name(history[-1]['epoch'])}." if history else "")
    )


def warn_of_unused_options(
    requested: Recipe, plan: TrainingPlan, network: Network, *, compile: bool = False
) -> None:
    """Warn of `compile` and of each field of `requested` that is set, if `plan` does not use it."""
    causes = {}
    if not plan.epochs:
        names = ("lr", "backbone_lr_scale", "frozen", "sampler", "compile")
        causes = dict.fromkeys(names, "It applies to fine-tuning epochs, and this run has none")
        if plan.folds or not plan.separate_heads:
            causes["loss"] = (
                "It applies to a branch and to epochs, and this run only fits a logistic regression"
            )
    elif not network.pretrained_names and requested.frozen:
        causes["frozen"] = "It applies to pretrained layers, and this run has none"
    for name, cause in causes.items():
        if compile if name == "compile" else getattr(requested, name) != getattr(Recipe, name):
            log_warning(f"Warning: {format_option(name)} has no effect here. {cause}.")


def log_history_row(history: list[dict[str, Any]], epochs: int) -> None:
    """Log the scores in the last row of `history`, for a run of at most `epochs` epochs."""
    row = history[-1]
    title = _ROW_TITLES.get(row["step"], f"Epoch {row['epoch']}/{epochs}")
    log_info(
        f"{title}: training loss {row['train_loss']:.3f}, validation loss {row['val_loss']:.3f}, "
        f"accuracy {format_accuracy(row['val_accuracy'], row['val_photos'])}"
        + (" (best so far, saved)" if select_best_row(history) is row else "")
    )


def warn_of_weak_model(network: Network, dataset: ImageDataset, row: dict[str, Any]) -> None:
    """Warn if the model of the saved history `row` is at chance level or has untrained modules."""
    records, image_count = dataset.val_records or dataset.train_records, row["val_photos"]
    ((label, count),) = Counter(record.label for record in records).most_common(1)
    baseline, accuracy = f"Always predicting {label!r}", count / len(records)
    if count == len(records):  # A majority baseline of 100% would say nothing of the model.
        baseline, accuracy = "A random guess", 1 / len(network.labels)
    correct_count = round(row["val_accuracy"] * image_count)
    if compute_wilson_interval(correct_count, image_count)[0] <= accuracy:
        log_warning(
            f"Warning: on {image_count} validation images, the saved model is not significantly "
            f"better than chance. {baseline} scores {accuracy:.1%}. Check the labels, add images "
            "or train for longer."
        )
    # The stage has already logged it if a branch is untrained.
    if network.are_modules_untrained(row) and network.members[0].branch is None:
        log_warning(
            "Warning: the saved model's added modules are untrained, as only its classifier was "
            "fitted. Its scores are the backbone's, and do not measure those modules."
        )
