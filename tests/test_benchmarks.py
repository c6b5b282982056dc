"""The benchmarks' statistics, result files and generated tables."""

import importlib
import pkgutil
from types import SimpleNamespace

import pytest
import torch
from scipy import stats
from torch.utils.flop_counter import FlopCounterMode

import benchmarks
from benchmarks.accuracy import time_budget
from benchmarks.accuracy.scores import compute_paired_gain, score_predictions
from benchmarks.accuracy.suites import SUITES, list_pending_experiments
from benchmarks.result_files import append_result, read_results, replace_device_results
from benchmarks.speed.models import measure_peak_megabytes
from benchmarks.speed.naive_layers import convert_to_naive_layers
from benchmarks.speed.timing import compare_with_baseline, run_interleaved
from benchmarks.tables import fill_tables
from benchmarks.update_docs import TABLE_RENDERERS
from tests.models.zoo import create_perturbed_model


def test_benchmark_modules_import():
    names = {module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")}
    assert "benchmarks.speed.probe_scale" in names
    # This module needs imagehash, which only the extra "dev-slow" installs.
    for name in names - {"benchmarks.copies"}:
        importlib.import_module(name)


@pytest.mark.parametrize("name", ["am_msff_r18", "gha_net_r18"])
@torch.no_grad()
def test_naive_layers_give_same_logits_with_more_flops(name):
    model = create_perturbed_model(name).double()
    images = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    with FlopCounterMode(display=False) as optimized_counter:
        expected = model(images)
    with FlopCounterMode(display=False) as naive_counter:
        torch.testing.assert_close(convert_to_naive_layers(model)(images), expected)
    assert naive_counter.get_total_flops() > optimized_counter.get_total_flops()


def test_measure_peak_megabytes_adds_weights_and_peak_allocation():
    def allocate_4_megabytes_repeatedly(model, images):
        for _ in range(3):
            torch.empty(500_000) + 1

    model = torch.nn.Linear(500, 500, bias=False)  # Its weights take 1 MB.
    megabytes = measure_peak_megabytes(allocate_4_megabytes_repeatedly, model, torch.zeros(1))
    assert megabytes == pytest.approx(1 + 4, abs=0.01)


def test_comparison_takes_ratios_within_rounds_of_rotating_order():
    durations = iter([1, 2, 30, 10, 100, 700])
    results = run_interleaved({"a": lambda: next(durations), "b": lambda: next(durations)}, 3)
    (row,) = compare_with_baseline("case", "time", "s", results, "a")
    assert [row[key] for key in ("value", "ratio", "lowest", "highest")] == ["30", "3", "2", "7"]


@pytest.mark.parametrize("page", TABLE_RENDERERS, ids=lambda page: page.name)
def test_page_tables_match_recorded_results(page):
    message = "Run `python -m benchmarks.update_docs`."
    assert fill_tables(page, TABLE_RENDERERS[page]) == page.read_text("utf-8"), message


@pytest.mark.parametrize("suite", SUITES)
def test_accuracy_suite_recognizes_every_recorded_row(suite):
    assert len(SUITES[suite]) - len(list_pending_experiments(suite)) == len(read_results(suite))


def test_paired_gain_matches_t_test_and_widens_when_seeds_disagree():
    true_labels, predictions = list("aaaaabbbbbb"), [list("aaaabbbbbba"), list("aabbbbbbaaa")]
    training_labels = ["a"] * 11 + ["b"]
    better, worse = (score_predictions(true_labels, p, training_labels) for p in predictions)
    assert better["rare_accuracy"] == "0.8333"

    correctness = [
        [float(a == b) for a, b in zip(true_labels, p, strict=True)] for p in predictions
    ]
    gain, margin = compute_paired_gain([better], [worse])
    expected = stats.ttest_rel(*correctness).confidence_interval()
    assert (gain - margin, gain + margin) == pytest.approx(tuple(expected))
    assert compute_paired_gain([better, worse], [worse, worse])[1] > margin


def test_scale_time_budget_doubles_on_machine_half_as_fast():
    default_row = {"seconds": "600", "seconds_per_photo": "0.125"}
    assert time_budget.scale_time_budget(default_row, seconds_per_image=0.25) == 1200


@pytest.mark.parametrize(("epoch_seconds", "expected"), [(40, [4]), (25, [4]), (15, [4, 7])])
def test_train_for_duration_repeats_short_run_with_more_epochs(
    epoch_seconds, expected, monkeypatch
):
    epoch_counts = []
    clock = SimpleNamespace(monotonic=lambda: epoch_seconds * sum(epoch_counts))
    monkeypatch.setattr(time_budget, "time", clock)
    _, epochs, seconds = time_budget.train_for_duration(
        epoch_counts.append, min_seconds=100, seconds_per_epoch=30
    )
    assert epoch_counts == expected
    assert (epochs, seconds) == (expected[-1], expected[-1] * epoch_seconds)


def test_append_result_adds_new_columns(tmp_path):
    append_result("suite", {"name": "a, b", "old": 1}, tmp_path)
    append_result("suite", {"new": 2, "name": "c"}, tmp_path)
    assert (tmp_path / "suite.csv").read_text("utf-8") == 'name,old,new\n"a, b",1,\nc,,2\n'


def test_replace_device_results_keeps_other_devices(tmp_path):
    for device, value in [("old", 1), ("new", 2), ("new", 3)]:
        replace_device_results("suite", [{"device": device, "value": value}], tmp_path)
    assert (tmp_path / "suite.csv").read_text("utf-8") == "device,value\nold,1\nnew,3\n"
