"""Render the crop models' tables from the image counts that `scripts.train_zoo` has recorded."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.result_files import ROOT, Row, list_distinct_values, read_results, select_rows
from benchmarks.tables import format_table
from pestzoo.metrics import compute_wilson_interval
from scripts.crop_zoo.experiments import CROSS_VALIDATED, LEFT_OUT, OTHER_CROPS, PLOTS, SHIPPED
from scripts.crop_zoo.image_collections import COLLECTIONS, TRAINING_COLLECTIONS
from scripts.crop_zoo.taxonomy import ALL_CROPS, MODEL_CROPS

PAGE = ROOT / "docs/reference/crop-models.md"
SUITE = "crop_models"
SCORE_TITLES = [
    "Images",
    "Top-1 (95% interval)",
    "Coverage",
    "Selective accuracy",
    "Sure and wrong",
]
UNSEEN_TITLES = [*SCORE_TITLES, "Sure and right", "Of a class that it has"]
_SUFFIXES = {
    SHIPPED: "",
    LEFT_OUT: ", left out",
    CROSS_VALIDATED: ", cross-validated",
    PLOTS: ", other plots",
}


def sum_counts(rows: Iterable[Row], column: str) -> int:
    """Return the sum of the image counts in `column` of `rows`."""
    return sum(int(row[column]) for row in rows)


def compute_rate(rows: Sequence[Row], column: str) -> float:
    """Return the fraction of the images of `rows` that `column` counts."""
    return sum_counts(rows, column) / sum_counts(rows, "images")


def group_by_collection(model: str, *, is_unseen: bool) -> dict[str, list[Row]]:
    """Return the rows of `model` by a title for each collection and way of holding images out.

    Args:
        model: The ready model.
        is_unseen: Select the collections that the scored model was not trained on, or the others.
    """
    groups: dict[str, list[Row]] = {}
    for row in select_rows(read_results(SUITE), model=model):
        is_new = row["kind"] == LEFT_OUT or row["collection"] not in TRAINING_COLLECTIONS
        if row["kind"] in _SUFFIXES and is_new == is_unseen:
            title = COLLECTIONS[row["collection"]].title + _SUFFIXES[row["kind"]]
            groups.setdefault(title, []).append(row)
    return groups


def format_scores(rows: Sequence[Row], *, is_unseen: bool) -> list[str]:
    """Return the cells under `UNSEEN_TITLES` or `SCORE_TITLES` for the images of `rows`."""
    columns = ("images", "correct", "accepted", "accepted_correct", "known")
    count, correct, accepted, accepted_correct, known = (sum_counts(rows, c) for c in columns)
    low, high = compute_wilson_interval(correct, count)
    cells = [
        str(count),
        f"{100 * correct / count:.1f} ({100 * low:.0f} to {100 * high:.0f})",
        _format_percent(accepted, count),
        _format_percent(accepted_correct, accepted),
        _format_percent(accepted - accepted_correct, count),
    ]
    unseen_cells = [_format_percent(accepted_correct, count), _format_percent(known, count)]
    return cells + unseen_cells * is_unseen


def render_table(name: str) -> str:
    """Render the docs' table `name`: "seen", "unseen" or "crops"."""
    if name == "crops":
        return format_table(_build_comparison_table())
    return format_table(_build_score_table(is_unseen=name == "unseen"))


def _build_score_table(*, is_unseen: bool) -> Iterator[list[str]]:
    yield ["Model", "Collection", *(UNSEEN_TITLES if is_unseen else SCORE_TITLES)]
    for model in list_distinct_values(read_results(SUITE), "model"):
        for title, rows in group_by_collection(model, is_unseen=is_unseen).items():
            yield [f"`{model}`", title, *format_scores(rows, is_unseen=is_unseen)]


def _build_comparison_table() -> Iterator[list[str]]:
    """Compare `crops` with each crop's own model, on the training collections' test images."""
    results = read_results(SUITE)
    rows = [
        r for r in select_rows(results, kind=SHIPPED) if r["collection"] in TRAINING_COLLECTIONS
    ]
    titles = ["Its own model: top-1", "`crops`: top-1", "`crops` names the crop"]
    yield ["Crop", *titles, "Its own model accepts other crops"]
    for model, crop in MODEL_CROPS.items():
        shared_rows = select_rows(rows, model=ALL_CROPS, crop=crop)
        rates = [
            compute_rate(select_rows(rows, model=model), "correct"),
            *(compute_rate(shared_rows, column) for column in ("correct", "correct_crop")),
            compute_rate(select_rows(results, model=model, kind=OTHER_CROPS), "accepted"),
        ]
        yield [f"`{model}`", *(f"{100 * rate:.1f}" for rate in rates)]
    all_rows = select_rows(rows, model=ALL_CROPS)
    other_rows = [row for row in all_rows if row["crop"] not in MODEL_CROPS.values()]
    for title, selected in {"PlantDoc's others": other_rows, "All": all_rows}.items():
        rates = [compute_rate(selected, column) for column in ("correct", "correct_crop")]
        yield [title, "", *(f"{100 * rate:.1f}" for rate in rates), ""]


def _format_percent(count: int, total: int) -> str:
    return f"{100 * count / total:.1f}" if total else ""
