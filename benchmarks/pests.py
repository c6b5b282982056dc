"""Evaluate the model "pests", for its docs page and its model card. This needs PESTZOO_DATA.

python -m benchmarks.pests        # score the test split, and update both pages
python -m benchmarks.pests val    # only print the scores of the validation split
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

import pestzoo
from benchmarks.insect_groups import INSECTS, LEAVES, list_insect_images
from benchmarks.result_files import (
    ROOT,
    Row,
    list_distinct_values,
    read_results,
    select_rows,
    write_results,
)
from benchmarks.tables import format_table, update_page
from pestzoo.models.pest_groups import DIRECTORY, GROUPS

PAGES = (ROOT / "docs/reference/pests.md", DIRECTORY / "README.md")
SUITE = "pests"
# The CSV columns that count all, correct, accepted (not abstained) and correct accepted images.
COUNT_COLUMNS = ("photos", "right", "sure", "sure_and_right")
METRIC_TITLES = ("Images", "Accuracy", "Coverage", "Selective accuracy")


def evaluate_split(split: str) -> list[Row]:
    """Return one row of `COUNT_COLUMNS` for each dataset and insect group in `split`."""
    classifier = pestzoo.load("pests")
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for dataset in (*INSECTS, "tom2024", *LEAVES):
        paths, correct_groups = zip(*list_insect_images(dataset, [split]), strict=True)
        for prediction, groups in zip(classifier.predict(paths), correct_groups, strict=True):
            is_correct, is_accepted = prediction.label in groups, not prediction.unsure
            increments = map(int, (True, is_correct, is_accepted, is_correct and is_accepted))
            key = (dataset, groups[0] if groups else "")
            counts[key].update(dict(zip(COUNT_COLUMNS, increments, strict=True)))
    return [
        {"data": dataset, "group": group, **group_counts}
        for (dataset, group), group_counts in counts.items()
    ]


def render_table(marker: str) -> str:
    """Render the recorded results by dataset if `marker` is "sets", and otherwise by group."""
    rows = read_results(SUITE)
    return _format_dataset_table(rows) if marker == "sets" else _format_group_table(rows)


def _format_dataset_table(rows: Sequence[Row]) -> str:
    body = [
        [f"`{dataset}`", *_format_metrics(select_rows(rows, data=dataset))]
        for dataset in list_distinct_values(rows, "data")
    ]
    return format_table([["Dataset", *METRIC_TITLES], *body])


def _format_group_table(rows: Sequence[Row]) -> str:
    body = [
        [*description.values(), *_format_metrics(select_rows(rows, group=group))]
        for group, description in GROUPS.items()
    ]
    return format_table([["Group", "Taxon", "Examples", *METRIC_TITLES], *body])


def _format_metrics(rows: Sequence[Row]) -> list[str]:
    """Format the cells under `METRIC_TITLES`, from the summed counts of `rows`."""
    image_count, correct_count, accepted_count, correct_accepted_count = (
        sum(int(row[column]) for row in rows) for column in COUNT_COLUMNS
    )
    if not image_count:
        return [""] * len(METRIC_TITLES)
    coverage = _format_percent(accepted_count, image_count)
    if not rows[0]["group"]:  # No label is correct for a leaf, so it has no accuracy.
        return [str(image_count), "", coverage, ""]
    accuracy = _format_percent(correct_count, image_count)
    selective_accuracy = _format_percent(correct_accepted_count, accepted_count)
    return [str(image_count), accuracy, coverage, selective_accuracy]


def _format_percent(count: int, total: int) -> str:
    return f"{100 * count / total:.1f}" if total else ""


def main(split: str = "test") -> None:
    """Print the scores of `split`. For the test split, also record them and update `PAGES`."""
    rows = evaluate_split(split)
    print(_format_dataset_table(rows))
    if split == "test":
        write_results(SUITE, rows)
        for page in PAGES:
            update_page(page, render_table)


if __name__ == "__main__":
    main(*sys.argv[1:])
