"""The experiments of each accuracy suite, in the order in which they run."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.accuracy import baselines, branch_ablation, linear_probe
from benchmarks.accuracy.corruptions import evaluate_corruptions
from benchmarks.accuracy.offline_models import OFFLINE_MODELS, evaluate_offline_model
from benchmarks.accuracy.ood_detection import evaluate_ood_detection
from benchmarks.accuracy.open_set import evaluate_unseen_classes
from benchmarks.accuracy.time_budget import evaluate_baseline, measure_seconds_per_image
from benchmarks.accuracy.training import train_and_score
from benchmarks.result_files import Row, read_results
from examples.ablation import PROBES
from pestzoo.models.ensemble import MAIN

SMALL_DATASETS = ("forest99", "coffee", "rice14", "beans")
ALL_DATASETS = (*SMALL_DATASETS, "tom2024")
SEEDS = (0, 1, 2)

# The suite "recipe" applies each override to base options that are small enough to take minutes.
MOBILENET_OPTIONS: dict[str, Any] = {
    "model": "mobilenetv3_large_100.ra_in1k",
    "img_size": 128,
    "epochs": 4,
    "frozen": 0.0,
}
MOBILENET_OVERRIDES: dict[str, dict[str, Any]] = {
    "MobileNetV3": {},
    "MobileNetV3, no linear probe": {"probe": False},
    "MobileNetV3, unfrozen batch norm": {"frozen_statistics": False},
    "MobileNetV3, no softening": {"softening": 1.0},
    "MobileNetV3, unfrozen batch norm and no softening": {
        "frozen_statistics": False,
        "softening": 1.0,
    },
}
CONVNEXT_OPTIONS = {"model": MAIN, "img_size": 128, "epochs": 2, "frozen": 1 / 3, "zoom": 0.5}
CONVNEXT_OVERRIDES: dict[str, dict[str, Any]] = {
    "ConvNeXt-T": {},
    "zoom 0.75 instead of 0.5": {"zoom": 0.75},
    "learning rate ×3, layer decay 0.9": {"backbone_lr_scale": 0.3, "layer_decay": 0.9},
    "no frozen layers": {"frozen": 0.0},
    "all but the last stage frozen": {"frozen": 0.8},
    "no linear probe": {"probe": False},
    "color jitter and rotation": {"augment": "zoom-flip-jitter"},
}
LOSSES = ("cross-entropy", "balanced-focal", "effective", "logit")
BASELINES = {
    "fastai": baselines.train_with_fastai,
    "timm loop": baselines.train_with_timm,
    "timm's train.py": baselines.train_with_timm_script,
}


class Experiment(NamedTuple):
    """One row of a suite, which `dataset`, `name` and `seed` identify in its CSV file.

    Attributes:
        run: Runs the experiment, and returns the row's other columns.
    """

    dataset: str
    name: str
    seed: int
    run: Callable[[], Row]


def _create_training_experiment(
    dataset: str, name: str, split: str, seed: int = 0, **options: Any
) -> Experiment:
    run = partial(train_and_score, dataset, name, seed, split, **options)
    return Experiment(dataset, name, seed, run)


def _evaluate_default_recipe(dataset: str) -> Row:
    row = train_and_score(dataset, "pestzoo", 0, "test", score_probe=True)
    return row | {"seconds_per_photo": f"{measure_seconds_per_image():.5f}"}


# A suite's name is also the name of its CSV file and of its marker in the docs.
SUITES = {
    "frozen": [
        Experiment(dataset, name, 0, partial(linear_probe.cross_validate_probe, dataset, settings))
        for dataset in linear_probe.SIMILARITY_THRESHOLDS
        for name, settings in linear_probe.VARIANTS.items()
    ],
    "recipe": [
        _create_training_experiment("coffee", name, "val", **options | override)
        for options, overrides in [
            (MOBILENET_OPTIONS, MOBILENET_OVERRIDES),
            (CONVNEXT_OPTIONS, CONVNEXT_OVERRIDES),
        ]
        for name, override in overrides.items()
    ],
    "default": [
        Experiment(dataset, "pestzoo", 0, partial(_evaluate_default_recipe, dataset))
        for dataset in ALL_DATASETS
    ],
    "trust": [
        Experiment(dataset, model_name, 0, partial(evaluate_offline_model, dataset))
        for dataset, model_name in OFFLINE_MODELS.items()
    ],
    "unsure": [
        Experiment(dataset, "gha_net", 0, partial(evaluate_ood_detection, dataset))
        for dataset in ("forest99", "tom2024")
    ],
    "phone": [Experiment("crops", "gha_net", 0, partial(evaluate_corruptions, "crops"))],
    "unseen": [Experiment("forest99", "probe", 0, partial(evaluate_unseen_classes, "forest99"))],
    "peers": [
        Experiment(dataset, name, 0, partial(evaluate_baseline, dataset, train))
        for name, train in BASELINES.items()
        for dataset in SMALL_DATASETS
    ],
    "modules": [
        Experiment(
            dataset, name, seed, partial(branch_ablation.evaluate_variant, dataset, name, seed)
        )
        for dataset in ALL_DATASETS
        # A probe is deterministic, so it needs only one seed.
        for names, seeds in [(list(PROBES), SEEDS[:1]), (branch_ablation.VARIANT_NAMES, SEEDS)]
        for seed in seeds
        for name in names
    ],
    "losses": [
        _create_training_experiment(
            "forest99", loss, "test", seed, loss=loss, probe=False, **MOBILENET_OPTIONS
        )
        for seed in SEEDS
        for loss in LOSSES
    ],
}


def list_pending_experiments(suite: str) -> list[Experiment]:
    """Return the experiments of `suite` that have no row in its CSV file."""
    completed = {(row["data"], row["name"], int(row["seed"])) for row in read_results(suite)}
    return [e for e in SUITES[suite] if (e.dataset, e.name, e.seed) not in completed]
