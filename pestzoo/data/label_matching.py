"""Comparison of class labels: within a dataset, between splits and against a model."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher


def normalize_label(label: str) -> str:
    """Return the key that is equal for two spellings of one class.

    It ignores letter case, Unicode form, the separator between words and an integer's decimals:
    "Leaf_Rust" equals "leaf rust", and "2.0" equals "2".
    """
    key = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", label).casefold())
    return re.sub(r"^(\d+)\.0+$", r"\1", key)


def match_labels(labels: Iterable[str], class_names: Collection[str]) -> dict[str, str]:
    """Map each label to the class that it names.

    Args:
        labels: The labels to look up.
        class_names: The classes of a model or of a training split.

    Returns:
        The class name of each label that has one. If several classes share a label's key, only
        the exact spelling matches.
    """
    names_by_key = defaultdict(list)
    for name in set(class_names):
        names_by_key[normalize_label(name)].append(name)
    matches = {}
    for label in set(labels):
        names = names_by_key[normalize_label(label)]
        if label in names or len(names) == 1:
            matches[label] = label if label in names else names[0]
    return matches


def suggest_label(label: str, class_names: Iterable[str]) -> str:
    """Return a question that offers the class of which `label` is a typo, or an empty string.

    A typo is one added, omitted or displaced letter. A looser match would offer another disease:
    "early blight" is close to "late blight", and "stage 1" to "stage 2".
    """
    key = normalize_label(label)
    for name in sorted(class_names):
        name_key = normalize_label(name)
        blocks = SequenceMatcher(None, key, name_key, autojunk=False).get_matching_blocks()
        is_one_edit = sum(block.size for block in blocks) >= max(len(key), len(name_key)) - 1
        is_substitution = len(key) == len(name_key) and sorted(key) != sorted(name_key)
        has_same_digits = re.findall(r"\d", key) == re.findall(r"\d", name_key)
        if is_one_edit and has_same_digits and not is_substitution and len(name_key) > 2:
            return f" Did you mean {name!r}?"
    return ""
