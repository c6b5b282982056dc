"""The decisions of a run, tested without training."""

from dataclasses import replace

import pytest
import torch

from pestzoo import PestzooError, Recipe
from pestzoo.data.threads import resolve_worker_count
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.hardware import inspect_hardware
from pestzoo.training.model_factory import create_network
from pestzoo.training.options import TrainingOptions, collect_explicit_options
from pestzoo.training.plan import (
    align_to_intervals,
    resolve_training_plan,
    select_fold_count,
    select_model,
)
from pestzoo.training.recipe import RECIPES
from pestzoo.training.summaries import DataSummary, Hardware, ModelSummary
from tests.support import train_tiny
from tests.training.support import CPU, TWO_CORES, create_plan, create_small_network

GPU = Hardware("cuda", thread_count=2)
BRANCHED = ModelSummary((1e8,), has_branch=True)
ENSEMBLE = ModelSummary((1e8, 1e8))


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.fixture(scope="module")
def convnext():
    options = TrainingOptions(model="convnext_tiny.fb_in22k")
    return create_network("ab", options, CPU).summarize()


@pytest.mark.parametrize(
    ("image_count", "hardware", "recipe", "arguments", "expected"),
    [
        (300, TWO_CORES, None, {}, "gha_net"),
        (300, TWO_CORES, "probe", {}, "gha_net"),
        (15_000, TWO_CORES, None, {}, "gha_net"),
        (100_000, TWO_CORES, None, {}, "gha_net mobilenetv3_large_100.ra_in1k"),
        (100_000, GPU, None, {}, "gha_net"),
        (100_000, TWO_CORES, None, {"model": "resnet50"}, "resnet50"),
        (300, TWO_CORES, "am-msff", {}, "am_msff_r18"),
        (300, TWO_CORES, None, {"pretrained": False}, "am_msff_r18"),
        (300, TWO_CORES, None, {"model_kwargs": {"rga": False}}, "am_msff_r18"),
    ],
)
def test_select_model_follows_workload_and_hardware(
    image_count, hardware, recipe, arguments, expected
):
    options = TrainingOptions.from_dict(collect_explicit_options(recipe, **arguments))
    options = select_model(options, image_count, hardware)
    assert f"{options.model} {options.model_kwargs.get('backbone', '')}".strip() == expected


def test_plan_has_fewer_epochs_and_frozen_layers_for_more_images(convnext):
    plans = [create_plan(Recipe(), convnext, count) for count in (100, 1500, 25_000)]
    assert [(plan.epochs, plan.frozen) for plan in plans] == [(20, 0), (4, 1 / 3), (1, 1 / 3)]


@pytest.mark.usefixtures("two_threads")
def test_plan_has_more_epochs_for_more_processes(convnext):
    hardware = inspect_hardware(DistributedContext(CPU, world_size=16), "float32")
    plan = create_plan(Recipe(), convnext, 1500, hardware)
    assert (plan.epochs, plan.frozen) == (20, 0)


def test_plan_keeps_explicit_values(convnext):
    assert create_plan(Recipe(epochs=50), convnext, 1500).epochs == 50
    assert create_plan(Recipe(frozen=0), convnext, 1500).frozen == 0


def test_plan_counts_flops_of_a_model_that_passes_its_class_token_to_a_block():
    network = create_small_network("cait_xxs24_224", pretrained=False, depth=2)
    assert create_plan(Recipe(), network.summarize()).epochs == 20


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("has_bfloat16", "precision", "expected"),
    [("1", "bfloat16", 3), ("1", "float32", 1), ("0", "bfloat16", 1)],
)
def test_plan_has_more_epochs_with_native_bfloat16(
    has_bfloat16, precision, expected, convnext, monkeypatch
):
    monkeypatch.setenv("PESTZOO_CPU_BF16", has_bfloat16)
    hardware = inspect_hardware(DistributedContext(CPU), precision)
    assert create_plan(Recipe(), convnext, 4340, hardware).epochs == expected


def test_plan_stops_early_only_with_a_branch_and_default_epochs(convnext):
    branched = create_small_network("gha_net").summarize()
    cases = [(branched, None), (branched, 20), (convnext, None)]
    plans = [create_plan(Recipe(epochs=epochs), model) for model, epochs in cases]
    assert [(p.epochs, p.patience, p.schedule, p.label_smoothing) for p in plans] == [
        (20, 5, "restarts", 0.1),
        (20, 0, "cosine", 0.1),
        (20, 0, "cosine", 0),
    ]


def test_align_to_intervals_gives_whole_intervals_of_at_least_three_epochs():
    actual = [align_to_intervals(epochs) for epochs in (1, 2, 5, 7, 11, 17, 20)]
    assert actual == [(1, 1), (2, 2), (5, 5), (6, 3), (9, 3), (16, 4), (20, 5)]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "model", [BRANCHED, ENSEMBLE, replace(BRANCHED, has_fitted_classifier=True)]
)
def test_plan_is_complete_and_stays_the_same_on_faster_hardware(recipe, model):
    plan = create_plan(RECIPES[recipe], model, 30_000)
    assert None not in vars(plan).values()
    resolved = plan.apply_to(TrainingOptions(RECIPES[recipe])).recipe
    assert create_plan(resolved, model, 30_000, replace(TWO_CORES, thread_count=64)) == plan


@pytest.mark.parametrize(
    ("recipe", "model", "distinct_count", "has_val_split", "expected"),
    [
        (Recipe(), BRANCHED, 199, False, 10),
        (Recipe(), BRANCHED, 200, False, 0),
        (Recipe(), BRANCHED, 50, True, 0),
        (Recipe(epochs=1), BRANCHED, 50, False, 0),
        (Recipe(views=1), BRANCHED, 50, False, 0),
        (Recipe(), ModelSummary((1e8,)), 50, False, 0),
        (Recipe(epochs=0), ModelSummary((1e8,)), 50, False, 10),
        (Recipe(epochs=0), ENSEMBLE, 50, False, 0),
        (Recipe(folds=3), BRANCHED, 5000, False, 3),
    ],
)
def test_select_fold_count_cross_validates_only_a_small_probe(
    recipe, model, distinct_count, has_val_split, expected
):
    assert select_fold_count(recipe, model, distinct_count, has_val_split) == expected


def test_select_fold_count_refuses_folds_with_epochs():
    with pytest.raises(PestzooError, match="folds=3"):
        select_fold_count(Recipe(folds=3, epochs=1), BRANCHED, 50, False)


def test_cross_validated_plan_has_no_epochs():
    plan = resolve_training_plan(Recipe(), DataSummary(50, 0, fold_count=10), BRANCHED, TWO_CORES)
    assert (plan.folds, plan.epochs, plan.probe) == (10, 0, True)


@pytest.mark.parametrize(
    ("decoder_count", "cached_count", "expected"),
    # A pass that decodes every image takes 20,000 × 0.026 / 2 = 260 s, so 1500 s allow 5.8 passes.
    # The check, the probe and the first epoch take 3. With half cached, the rest is 5.5 epochs.
    # Once the GPU is the limit, an epoch takes 94 s.
    [(2, 0, 4), (2, 10_000, 7), (2, 20_000, 9), (16, 0, 15)],
)
def test_plan_counts_decoding_on_a_gpu(decoder_count, cached_count, expected, convnext):
    data = DataSummary(17_000, 3000, decode_seconds=0.026, cached_image_bytes=1000)
    hardware = replace(GPU, decoder_count=decoder_count, cache_bytes=1000 * cached_count)
    plan = resolve_training_plan(Recipe(frozen=0), data, convnext, hardware)
    assert plan.epochs == expected


def test_run_plans_fewer_epochs_for_files_that_are_slow_to_decode(
    shared_images, tmp_path, monkeypatch
):
    # Each of the 60 PNG files has 1,920 pixels, so that a pass takes 480 s on each thread.
    seconds_per_pixel = 8 * resolve_worker_count(None) / 1920
    monkeypatch.setattr("pestzoo.data.decoding.cost.DEFAULT_SECONDS_PER_PIXEL", seconds_per_pixel)
    monkeypatch.setattr("pestzoo.training.hardware.get_total_memory", lambda: 0)
    assert len(train_tiny(shared_images, tmp_path, epochs=None).history) == 2
