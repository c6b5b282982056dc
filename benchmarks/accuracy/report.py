"""Render the tables of docs/reference/results.md from the accuracy suites' CSV files."""

import math
from collections.abc import Iterator, Sequence
from statistics import mean

from benchmarks.accuracy.corruptions import CORRUPTIONS
from benchmarks.accuracy.offline_models import TEST_DATASETS
from benchmarks.accuracy.ood_detection import OOD_DATASETS
from benchmarks.accuracy.open_set import TARGET_COVERAGES
from benchmarks.accuracy.scores import compute_paired_gain
from benchmarks.accuracy.suites import SUITES
from benchmarks.result_files import ROOT, Row, list_distinct_values, read_results, select_rows
from benchmarks.tables import format_table
from examples.ablation import PROBES

PAGE = ROOT / "docs/reference/results.md"

# The cells of a table's header, and then of each of its rows.
type Table = Iterator[list[str]]


def render_table(suite: str) -> str:
    """Render the recorded results of `suite`, with a note if some experiments have not run."""
    rows, experiment_count = read_results(suite), len(SUITES[suite])
    if not rows:
        return f"None of these {experiment_count} experiments has been run.\n"
    table = format_table(_TABLE_BUILDERS[suite](rows))
    if len(rows) < experiment_count:
        table += f"\n{len(rows)} of the {experiment_count} experiments have been run.\n"
    return table


def _compute_mean(rows: Sequence[Row], column: str) -> float | None:
    """Return the mean of `column` over `rows`, or None if it was not recorded."""
    return mean(float(row[column]) for row in rows) if rows and rows[0].get(column) else None


def _format_percent(rows: Sequence[Row], column: str) -> str:
    """Format the mean of `column` over `rows` in percent, or return "" if it was not recorded."""
    fraction = _compute_mean(rows, column)
    return "" if fraction is None else f"{100 * fraction:.1f}"


def _format_percents(rows: Sequence[Row], *columns: str) -> list[str]:
    return [_format_percent(rows, column) for column in columns]


def _format_minutes(rows: Sequence[Row], column: str = "seconds") -> str:
    """Format the sum of `column` over `rows`, converted from seconds to minutes."""
    return f"{sum(int(row[column]) for row in rows) / 60:.1f}"


def _format_interval(gain: float, margin: float) -> str:
    return f"{100 * gain:+.1f} ± {100 * margin:.1f}"


def _format_gain(
    rows: Sequence[Row], baseline_rows: Sequence[Row], *, rare_only: bool = False
) -> str:
    """Format the gain over the baseline on their common seeds, or "" for the baseline itself."""
    pairs = [(a, b) for a in rows for b in baseline_rows if a["seed"] == b["seed"] and a != b]
    if not pairs or (rare_only and not rows[0]["rare_accuracy"]):
        return ""
    paired_rows, paired_baseline_rows = zip(*pairs, strict=True)
    gain, margin = compute_paired_gain(paired_rows, paired_baseline_rows, rare_only=rare_only)
    return _format_interval(gain, margin)


def _build_default_table(rows: list[Row]) -> Table:
    def format_scores(rows: list[Row]) -> list[str]:
        return [
            ", ".join(_format_percents(rows, "probe_accuracy", "accuracy")),
            _format_percent(rows, "macro_f1"),
            ", ".join(_format_percents(rows, "probe_val_accuracy", "val_accuracy")),
        ]

    def format_times(rows: list[Row]) -> str:
        return f"{_format_minutes(rows, 'first_seconds')}, {_format_minutes(rows)}"

    yield [
        "Dataset",
        "Test top-1: probe, default",
        "Test macro F1",
        "Validation top-1: probe, default",
        "Epochs: best, run, planned",
        "Precision",
        "Minutes: probe, default",
    ]
    for row in rows:
        name, scores = f"`{row['data']}`", format_scores([row])
        epochs = ", ".join(row[column] for column in ("best_epoch", "epochs_run", "epochs"))
        yield [name, *scores, epochs, row["precision"], format_times([row])]
    yield ["Mean (minutes: total)", *format_scores(rows), "", "", format_times(rows)]


def _build_branch_ablation_table(rows: list[Row]) -> Table:
    datasets = list_distinct_values(rows, "data")
    baseline_runs = [select_rows(rows, data=dataset, name="Plain") for dataset in datasets]
    yield ["Branch", *(f"`{name}`" for name in datasets), "Mean", "Gain", "Mean without the probe"]
    for name in list_distinct_values(rows, "name"):
        runs = [select_rows(rows, data=dataset, name=name) for dataset in datasets]
        gain = _format_mean_gain(runs, baseline_runs, is_deterministic=name in PROBES)
        yield [
            name,
            *(_format_percent(dataset_runs, "accuracy") for dataset_runs in runs),
            _format_mean_over_datasets(runs, "accuracy"),
            "" if name == "Plain" else gain,
            _format_mean_over_datasets(runs, "alone_accuracy"),
        ]


def _format_mean_gain(
    runs: list[list[Row]], baseline_runs: list[list[Row]], *, is_deterministic: bool
) -> str:
    """Format the mean gain over datasets, or return "" if a dataset lacks a seed.

    Args:
        runs: For each dataset, one row per seed.
        baseline_runs: The baseline's rows, in the same structure.
        is_deterministic: `runs` has one row per dataset, which stands for every seed.
    """
    intervals = []
    for rows, baseline_rows in zip(runs, baseline_runs, strict=True):
        if is_deterministic:
            rows = rows * len(baseline_rows)
        if not rows or len(rows) != len(baseline_rows):
            return ""
        intervals.append(compute_paired_gain(rows, baseline_rows))
    gains, margins = zip(*intervals, strict=True)
    # The datasets are independent, so their variances add.
    return _format_interval(mean(gains), math.hypot(*margins) / len(margins))


def _format_mean_over_datasets(runs: list[list[Row]], column: str) -> str:
    """Format the mean of each dataset's mean of `column`, or return "" if a dataset lacks it."""
    means = [value for rows in runs if (value := _compute_mean(rows, column)) is not None]
    return f"{100 * mean(means):.1f}" if len(means) == len(runs) else ""


def _build_baseline_table(rows: list[Row]) -> Table:
    default_rows = read_results("default")
    score_titles = ["Test top-1", "Test macro F1", "pestzoo's gain"]
    yield ["Dataset", "Baseline", "Epochs", "Minutes", *score_titles]
    for row in rows:
        gain = _format_gain(select_rows(default_rows, data=row["data"]), [row])
        scores = _format_percents([row], "accuracy", "macro_f1")
        yield [
            f"`{row['data']}`",
            row["name"],
            row["epochs"],
            _format_minutes([row]),
            *scores,
            gain,
        ]


def _build_linear_probe_table(rows: list[Row]) -> Table:
    datasets = list_distinct_values(rows, "data")
    yield ["Setting", *(t for name in datasets for t in (f"`{name}` top-1", "Gain", "Macro F1"))]
    for name in list_distinct_values(rows, "name"):
        cells = [name]
        for dataset in datasets:
            runs = select_rows(rows, data=dataset, name=name)
            gain = _format_gain(runs, select_rows(rows, data=dataset, name=rows[0]["name"]))
            cells += [_format_percent(runs, "accuracy"), gain, _format_percent(runs, "macro_f1")]
        yield cells


def _build_recipe_table(rows: list[Row]) -> Table:
    yield ["Setting", "Validation top-1", "Cross-entropy", "Linear probe top-1"]
    for row in rows:
        accuracy, probe_accuracy = _format_percents([row], "val_accuracy", "probe_val_accuracy")
        yield [row["name"], accuracy, f"{float(row['val_loss']):.3f}", probe_accuracy]


def _build_loss_table(rows: list[Row]) -> Table:
    yield ["Dataset", "Loss", "Seeds", "Test top-1", "Gain", "Macro F1", "Rare-class top-1", "Gain"]
    for dataset in list_distinct_values(rows, "data"):
        dataset_rows = select_rows(rows, data=dataset)
        baseline_runs = select_rows(dataset_rows, name=rows[0]["name"])
        for name in list_distinct_values(dataset_rows, "name"):
            runs = select_rows(dataset_rows, name=name)
            yield [
                f"`{dataset}`",
                f"`{name}`",
                str(len(runs)),
                _format_percent(runs, "accuracy"),
                _format_gain(runs, baseline_runs),
                *_format_percents(runs, "macro_f1", "rare_accuracy"),
                _format_gain(runs, baseline_runs, rare_only=True),
            ]


def _build_offline_model_table(rows: list[Row]) -> Table:
    sources = (*TEST_DATASETS, "blank", "noise", "diagram")
    score_titles = ["Test top-1", "Selective accuracy", "Calibration error"]
    yield ["Trained on", "Model", *score_titles, *(f"Abstains: {source}" for source in sources)]
    for row in sorted(rows, key=lambda row: row["data"]):
        yield [
            f"`{row['data']}`",
            f"`{row['name']}`",
            *_format_percents([row], "accuracy", "answered_accuracy"),
            f"{float(row['calibration_error']):.3f}",
            *_format_percents([row], *sources),
        ]


def _build_ood_detection_table(rows: list[Row]) -> Table:
    titles = {
        "accuracy": "Test top-1",
        "answered_accuracy": "Selective accuracy",
        "unsure": "Abstains: in-distribution",
        "unfamiliar": "Flagged out-of-distribution",
    }
    ood_titles = [f"Abstains: `{dataset}`" for dataset in OOD_DATASETS]
    yield ["Trained on", *titles.values(), *ood_titles, "Abstains: synthetic images"]
    for row in rows:
        cells = [f"`{row['data']}`", *_format_percents([row], *titles)]
        for dataset in OOD_DATASETS:
            rate, rate_without_crop = _format_percents([row], dataset, f"{dataset}_left_out")
            cells.append(f"{rate} ({rate_without_crop})" if rate_without_crop else rate)
        yield [*cells, _format_percent([row], "drawn")]


def _build_corruption_table(rows: list[Row]) -> Table:
    yield ["Model", *map(str.capitalize, CORRUPTIONS)]
    for row in rows:
        pairs = (
            _format_percents([row], f"{name}_accuracy", f"{name}_unsure") for name in CORRUPTIONS
        )
        yield [f"`{row['data']}`", *(f"{accuracy} ({rate})" for accuracy, rate in pairs)]


def _build_open_set_table(rows: list[Row]) -> Table:
    titles, columns = [], []
    for prefix, description in {"new": "unseen", "known": "known"}.items():
        images = f"{rows[0][f'{prefix}_photos']} images of {description} species"
        titles += [f"Abstains: {images}", "Flagged out-of-distribution"]
        columns += [f"{prefix}_unsure", f"{prefix}_unfamiliar"]
    yield ["`answer_share`", *titles]
    for coverage in TARGET_COVERAGES:
        yield [str(coverage), *(_format_percent(rows, f"{name}_{coverage}") for name in columns)]


_TABLE_BUILDERS = {
    "trust": _build_offline_model_table,
    "unsure": _build_ood_detection_table,
    "phone": _build_corruption_table,
    "unseen": _build_open_set_table,
    "default": _build_default_table,
    "peers": _build_baseline_table,
    "frozen": _build_linear_probe_table,
    "recipe": _build_recipe_table,
    "modules": _build_branch_ablation_table,
    "losses": _build_loss_table,
}
