"""The training and test images of the shipped models, and of those that estimate their limits."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pestzoo.data.records import Record
from scripts.crop_zoo.image_collections import (
    get_source_class,
    hash_text,
    list_collections,
    list_training_collections,
    select_records,
)
from scripts.crop_zoo.taxonomy import ALL_CROPS

FOLD_COUNT = 3
# The values of `Experiment.kind`.
SHIPPED, LEFT_OUT, CROSS_VALIDATED, PLOTS = "shipped", "left out", "cross-validated", "plots"
# The kind of a recorded result on images of crops that the model is not meant for.
OTHER_CROPS = "other crops"


class Experiment(NamedTuple):
    """One model to train, and the images to score it on.

    Attributes:
        model: The ready model whose crops and labels it has.
        kind: How the images are divided.
        held_out: The collection or the fold that is held out, if any.
        train: The training images.
        val: The images that weight the branch, and that the model is calibrated on.
        test: The images to score.
    """

    model: str
    kind: str
    held_out: str
    train: list[Record]
    val: list[Record]
    test: list[Record]

    @property
    def name(self) -> str:
        """A unique name, for files and messages."""
        return "-".join(f"{self.model} {self.kind} {self.held_out}".split())

    @property
    def labels(self) -> list[str]:
        """The model's classes."""
        return sorted({get_source_class(record).get_label(self.model) for record in self.train})

    def get_targets(self, records: list[Record]) -> list[int]:
        """Return the class index of each of `records`, or -1 for a class that the model lacks."""
        indices = {label: index for index, label in enumerate(self.labels)}
        return [indices.get(get_source_class(r).get_label(self.model), -1) for r in records]


def create_shipped_experiment(model: str) -> Experiment:
    """Train on every collection that may ship, and test on those and on the others."""
    collections = list_collections(model)
    splits = (select_records(model, collections, split) for split in ("train", "val", "test"))
    return Experiment(model, SHIPPED, "", *splits)


def iter_left_out_experiments(model: str) -> Iterator[Experiment]:
    """Leave out each training collection of `model` in turn, if it has several."""
    collections = list_training_collections(model)
    for left_out in collections if len(collections) > 1 else ():
        remaining = [name for name in collections if name != left_out]
        train, val = (select_records(model, remaining, split) for split in ("train", "val"))
        test = select_records(model, [left_out], "test")
        yield Experiment(model, LEFT_OUT, left_out, train, val, test)


def iter_plantdoc_folds(model: str) -> Iterator[Experiment]:
    """Cross-validate on all splits of PlantDoc, whose test split has 8 images per class."""
    records = select_records(model, ["plantdoc"], "train", "val", "test")
    distinct = list({record.identity: record for record in records}.values())

    def get_fold_key(record: Record) -> object:
        return record.identity if get_source_class(record).collection == "plantdoc" else None

    return _iter_folds(model, CROSS_VALIDATED, distinct, get_fold_key)


def iter_plot_folds() -> Iterator[Experiment]:
    """Cross-validate `rice` over its plots, each of which is one variety at one age."""
    records = select_records("rice", ["paddy"], "test")
    return _iter_folds("rice", PLOTS, records, lambda record: record.group)


def list_estimating_experiments(model: str) -> list[Experiment]:
    """Return the experiments that estimate how `model` scores on images unlike its own."""
    experiments = [] if model == ALL_CROPS else list(iter_left_out_experiments(model))
    if model in ("maize", "tomato"):
        experiments += iter_plantdoc_folds(model)
    return experiments + (list(iter_plot_folds()) if model == "rice" else [])


def _iter_folds(
    model: str, kind: str, scored: list[Record], get_fold_key: Callable[[Record], object]
) -> Iterator[Experiment]:
    """Hold out the images of each fold. One whose key is None is never held out."""
    shipped = create_shipped_experiment(model)

    def get_fold(record: Record) -> int | None:
        key = get_fold_key(record)
        return None if key is None else hash_text(str(key)) % FOLD_COUNT

    for fold in range(FOLD_COUNT):
        train, val = (
            [record for record in split if get_fold(record) != fold]
            for split in (shipped.train, shipped.val)
        )
        test = [record for record in scored if get_fold(record) == fold]
        yield Experiment(model, kind, str(fold), train, val, test)
