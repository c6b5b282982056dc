"""Build the ready crop models on the default backbone, with their cards and the docs' tables.

    python -m scripts.train_zoo

PESTZOO_DATA must name the directory of the collections that docs/reference/crop-models.md lists.
Features are cached in runs/features/ and trained heads in runs/shipping/heads/, so an interrupted
build resumes. Delete the heads to train again.
"""

from benchmarks import crop_models
from benchmarks.result_files import Row, write_results
from benchmarks.tables import update_page
from pestzoo.checkpoint.format import CONFIG_FILE
from pestzoo.models.pretrained import ZOO_DIRECTORY
from scripts.crop_zoo.cards import render_crop_card
from scripts.crop_zoo.checkpoints import serialize_crop_model
from scripts.crop_zoo.default_rule import (
    DefaultRule,
    predict_left_out_collections,
    select_default_rule,
)
from scripts.crop_zoo.experiments import create_shipped_experiment, list_estimating_experiments
from scripts.crop_zoo.feature_cache import ARCHITECTURE
from scripts.crop_zoo.scoring import TrainedModel, count_other_crop_results, count_results
from scripts.crop_zoo.taxonomy import ALL_CROPS, MODELS
from scripts.zoo_files import overwrite_files


def build_model(name: str, rule: DefaultRule) -> list[Row]:
    """Train the ready model `name`, write its checkpoint into the zoo, and return its results."""
    model = TrainedModel(create_shipped_experiment(name))
    thresholds = rule.get_thresholds(model.calibration)
    directory = ZOO_DIRECTORY / f"{ARCHITECTURE}.{name}"
    directory.mkdir(exist_ok=True)
    files = serialize_crop_model(model, thresholds)
    overwrite_files({directory / file_name: content for file_name, content in files.items()})
    rows = count_results(model, thresholds)
    return rows if name == ALL_CROPS else [*rows, count_other_crop_results(model, thresholds)]


def estimate_generalization(name: str, rule: DefaultRule) -> list[Row]:
    """Train the recipe of the ready model `name` with images held out, and return its results."""
    return [
        row
        for model in map(TrainedModel, list_estimating_experiments(name))
        for row in count_results(model, rule.get_thresholds(model.calibration))
    ]


def write_reports(rows: list[Row]) -> None:
    """Record the results `rows`, and render every model card and the docs' tables from them."""
    write_results(crop_models.SUITE, rows)
    for name in MODELS:
        directory = ZOO_DIRECTORY / f"{ARCHITECTURE}.{name}"
        card = render_crop_card(name, (directory / CONFIG_FILE).read_bytes())
        overwrite_files({directory / "README.md": card.encode()})
    update_page(crop_models.PAGE, crop_models.render_table)


def main() -> None:
    """Select the default thresholds, build every model, and write the reports."""
    rule, rows = select_default_rule(predict_left_out_collections()), []
    print(rule)
    for name in MODELS:
        rows += [*build_model(name, rule), *estimate_generalization(name, rule)]
    write_reports(rows)


if __name__ == "__main__":
    main()
