"""Cleanup of the labels that the readers return: whitespace, spelling and unlabeled markers."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import log_warning
from pestzoo.data.label_matching import match_labels, normalize_label
from pestzoo.data.readers.path_names import is_unlabeled_name
from pestzoo.data.records import UNLABELED, Record, get_labels


def clean_label(text: str) -> str:
    """Return `text` in NFC form, with single spaces and without zero-width characters."""
    words = re.sub("[\0\u200b\ufeff]", "", text).split()
    return unicodedata.normalize("NFC", " ".join(words))


def rename_labels(records: Sequence[Record], new_labels: Mapping[str, str]) -> list[Record]:
    """Return the records, with each label that is a key of `new_labels` replaced by its value."""
    changes = {old: new for old, new in new_labels.items() if old != new}
    return [
        replace(record, label=changes[record.label]) if record.label in changes else record
        for record in records
    ]


def mark_unlabeled(records: Sequence[Record], class_names: Collection[str]) -> list[Record]:
    """Replace labels such as "unsure" with `UNLABELED`, unless they are in `class_names`."""
    markers = {
        label
        for label in get_labels(records).difference(class_names)
        if any(map(is_unlabeled_name, label.split("/")))
    }
    if markers:
        count = sum(record.label in markers for record in records)
        log_warning(
            f"Left out {count} unlabeled images, under "
            f"{format_truncated_list(map(repr, sorted(markers)))}."
        )
    return rename_labels(records, dict.fromkeys(markers, UNLABELED))


def unify_label_spellings(
    records: Sequence[Record], class_names: Collection[str], dataset_name: str
) -> list[Record]:
    """Give each label the model's spelling, or else the training split's.

    Args:
        records: The labeled records of the whole dataset.
        class_names: A model's class names, or an empty collection.
        dataset_name: The dataset's name, for the error message.

    Returns:
        The records, with one spelling per class.

    Raises:
        PestzooError: Two spellings remain that may be one class or two, such as "Leaf rust" and
            "leaf_rust" in the training split.
    """
    training_labels = get_labels(record for record in records if record.split in (None, "train"))
    new_classes = training_labels - match_labels(training_labels, class_names).keys()
    spellings = match_labels(get_labels(records), {*class_names, *new_classes})
    records = rename_labels(records, spellings)

    label_by_key: dict[str, str] = {}
    for label in sorted(get_labels(records).difference(class_names)):
        if (first_label := label_by_key.setdefault(normalize_label(label), label)) != label:
            raise PestzooError(
                f"{dataset_name} has the labels {first_label!r} and {label!r}, which may be one "
                "class. Use one spelling, or give the two classes more distinct names."
            )
    return records
