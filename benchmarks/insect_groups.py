"""Images of insects and leaves, with the labels of the model "pests" that count as correct."""

import csv
from collections.abc import Container
from pathlib import Path

from benchmarks.accuracy.datasets import get_data_directory
from pestzoo.data.readers import read_layout

INSECTS, LEAVES = ("forest99", "rice14"), ("beans", "coffee")
CATERPILLAR_LABELS = ("maize armyworm", "onion caterpillar")
# The insect datasets label an image by species, whatever its life stage, so the groups of the
# order's larvae and pupae also count as correct.
IMMATURE_GROUPS = {
    "Lepidoptera": ["caterpillar", "pupa"],
    "Coleoptera": ["beetle larva"],
    "Diptera": ["maggot"],
}
# The groups that insect-groups.csv names differently from the model.
GROUP_ALIASES = {"scarab": "scarab beetle"}


def list_insect_images(dataset: str, splits: Container[str | None]) -> list[tuple[Path, list[str]]]:
    """List the images of a dataset with their correct groups.

    Args:
        dataset: One of `INSECTS` or `LEAVES`, or "tom2024", of which only caterpillars are listed.
        splits: The names of the splits to include.

    Returns:
        Each image's path and its correct groups, the adult's group first. A leaf has no groups.
    """
    records = [r for r in read_layout(get_data_directory(dataset)).records if r.split in splits]
    if dataset in LEAVES:
        return [(record.path, []) for record in records]
    if dataset == "tom2024":
        return [(r.path, ["caterpillar"]) for r in records if r.label in CATERPILLAR_LABELS]
    groups_by_label = _read_correct_groups(dataset)
    return [(record.path, groups_by_label[record.label]) for record in records]


def _read_correct_groups(dataset: str) -> dict[str, list[str]]:
    lines = get_data_directory("insect-groups.csv").read_text("utf-8").splitlines()
    groups_by_label = {}
    for row in csv.DictReader(lines):
        if row["set"] == dataset:
            adult_group = GROUP_ALIASES.get(row["group"], row["group"])
            groups_by_label[row["label"]] = [adult_group, *IMMATURE_GROUPS.get(row["order"], [])]
    return groups_by_label
