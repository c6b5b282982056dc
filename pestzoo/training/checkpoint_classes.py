"""The classes of a run that starts from a checkpoint: which are kept, added or dropped."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from timm.layers import to_2tuple

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import format_option, log_warning
from pestzoo.checkpoint.format import read_calibration
from pestzoo.checkpoint.sources import ModelSource, resolve_model_source, warn_if_provisional
from pestzoo.data.label_matching import match_labels, normalize_label, suggest_label
from pestzoo.data.records import Record
from pestzoo.data.splits import SPLIT_FILE, read_run_splits
from pestzoo.training.options import TrainingOptions
from pestzoo.training.plan import MIN_IMAGES_FOR_HOLDOUT
from pestzoo.uncertainty.relative import RelativeDistance


class ClassPlan(NamedTuple):
    """What a run does with a checkpoint's classifier.

    Attributes:
        labels: The classes of the new model. If the classifier is kept, the checkpoint's come
            first, in its order and in the data's spelling.
        keeps_classifier: Whether the new model starts from that classifier.
        adapted_scorer: The checkpoint's OOD scorer if the run adapts it, and otherwise None.
        temperature: The checkpoint's temperature if the run adapts it.
    """

    labels: Sequence[str]
    keeps_classifier: bool = False
    adapted_scorer: RelativeDistance | None = None
    temperature: float = 1.0


def get_label_names(config: Mapping[str, Any]) -> list[str]:
    """Return the class names in a checkpoint's `config`, which timm may store as a mapping."""
    names = config.get("label_names") or ()
    return list(map(str, names.values() if isinstance(names, Mapping) else names))


def resolve_class_plan(
    source: ModelSource,
    config: Mapping[str, Any],
    labels: Sequence[str],
    image_count: int,
    options: TrainingOptions,
) -> ClassPlan:
    """Decide whether to adapt, keep or replace the classifier of a checkpoint.

    It is adapted if the data has only some of its classes. A ready or published model is also
    adapted to data that has all of them, but is too small to fine-tune on. Data that has none of
    its classes is a new task.

    Args:
        source: The checkpoint's location.
        config: Its config.
        labels: The data's classes.
        image_count: The number of training and validation images.
        options: The run's options.

    Raises:
        PestzooError: The data lacks some classes, and they can be neither kept nor dropped.
    """
    checkpoint_labels = get_label_names(config)
    calibration = read_calibration(source.get_directory(), config)
    scorer = next(iter(calibration.ood_scorers.values()), None)
    if not isinstance(scorer, RelativeDistance):
        scorer = None
    if scorer is not None and _is_adaptation_allowed(options, config):
        matches = match_short_labels(labels, checkpoint_labels)
        new_labels = [label for label in labels if label not in matches.values()]
        _warn_of_similar_labels(source, new_labels, checkpoint_labels)
        # A run of the user's is usually continued on its own images, which cannot validate it.
        is_user_run = (source.get_directory() / SPLIT_FILE).exists()
        is_small = image_count < MIN_IMAGES_FOR_HOLDOUT and not is_user_run
        if matches and (is_small or len(matches) < len(checkpoint_labels)):
            warn_if_provisional(source.name, config["pestzoo"])
            kept_labels = _convert_label_spelling(checkpoint_labels, matches)
            return ClassPlan([*kept_labels, *new_labels], True, scorer, calibration.temperature)

    matches = _match_full_labels(labels, checkpoint_labels)
    missing = [label for label in checkpoint_labels if label not in matches]
    if matches and missing and not options.drop_classes:
        alternative = ""
        if scorer is not None and options.teacher is None:
            alternative = (
                f", or pass {format_option('recipe', 'probe')} without {format_option('epochs')} "
                f"or {format_option('img_size')}"
            )
        raise PestzooError(
            f"{source.name} also has the classes {format_truncated_list(map(repr, missing), 20)}. "
            "The new model would lose them, and assign their images to other classes. To keep "
            f"them, add images of each to the data{alternative}. To drop them, pass "
            f"{format_option('drop_classes', True)}."
        )
    if len(matches) == len(labels) == len(checkpoint_labels):
        return ClassPlan([matches[label] for label in checkpoint_labels], keeps_classifier=True)
    return ClassPlan(labels)


def require_new_images(records: Sequence[Record], model: str) -> None:
    """Raise a `PestzooError` if the run `model`, which is to be adapted, was trained on `records`.

    Such images would inflate the validation score and the calibration.
    """
    source = resolve_model_source(model, allow_registry=True)
    splits = read_run_splits(source.get_directory())
    records = [record for record in records if record.split != "test"]
    if splits and (count := sum(splits.splits.get(r.digest) == "train" for r in records)):
        raise PestzooError(
            f"{source.name} was trained on {count} of these images, so they cannot validate its "
            "adaptation. Pass only new images. Or pass all of its data too, and omit "
            f"{format_option('model')}."
        )


def _is_adaptation_allowed(options: TrainingOptions, config: Mapping[str, Any]) -> bool:
    """Return whether `options` leave the checkpoint's features and its classes as they are."""
    recipe, input_size = options.recipe, config["pretrained_cfg"]["input_size"][1:]
    keeps_size = list(to_2tuple(recipe.img_size or input_size)) == input_size
    is_fine_tuned = bool(recipe.epochs) or options.teacher is not None
    return recipe.probe and keeps_size and not (is_fine_tuned or options.drop_classes)


def _convert_label_spelling(
    checkpoint_labels: Sequence[str], matches: Mapping[str, str]
) -> list[str]:
    """Spell the labels as the data does: without their first word, if all `matches` omit it."""
    is_short = all(normalize_label(old) != normalize_label(new) for old, new in matches.items())
    return [
        matches.get(label, normalize_label(label).partition(" ")[2] if is_short else label)
        for label in checkpoint_labels
    ]


def _match_full_labels(labels: Sequence[str], checkpoint_labels: Sequence[str]) -> dict[str, str]:
    """Map each of `checkpoint_labels` to the one of the data's `labels` that names it, if any."""
    return {old: new for new, old in match_labels(labels, checkpoint_labels).items()}


def match_short_labels(labels: Sequence[str], checkpoint_labels: Sequence[str]) -> dict[str, str]:
    """Map each checkpoint label to the data's, which may omit a first word that all of them share.

    For the model "tomato", "late blight" thus names "tomato late blight".
    """
    matches = _match_full_labels(labels, checkpoint_labels)
    parts = {label: normalize_label(label).partition(" ") for label in checkpoint_labels}
    if len({first_word for first_word, _, _ in parts.values()}) > 1:
        return matches
    full_labels = {rest: label for label, (_, _, rest) in parts.items()}
    unmatched = [label for label in labels if label not in matches.values()]
    short_matches = match_labels(unmatched, full_labels)
    return {full_labels[old]: new for new, old in short_matches.items()} | matches


def _warn_of_similar_labels(
    source: ModelSource, new_labels: Sequence[str], checkpoint_labels: Sequence[str]
) -> None:
    """Warn of each new class that may be another spelling of one of the checkpoint's."""
    for label in new_labels:
        if similar := [other for other in checkpoint_labels if _are_similar(label, other)]:
            log_warning(
                f"Warning: {label!r} becomes a new class, although {source.name} has "
                f"{format_truncated_list(map(repr, similar))}. If it is the same, rename it."
            )


def _are_similar(label: str, checkpoint_label: str) -> bool:
    """Return whether one label has all the words of the other, or `label` has a typo."""
    words, other_words = ({*normalize_label(x).split()} for x in (label, checkpoint_label))
    short_label = normalize_label(checkpoint_label).partition(" ")[2]
    is_typo = bool(suggest_label(label, [checkpoint_label, short_label]))
    return words <= other_words or other_words <= words or is_typo
