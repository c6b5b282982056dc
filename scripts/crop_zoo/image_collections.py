"""The public image collections of the crop models: their terms, and a fixed sample of each."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from benchmarks.accuracy.datasets import get_data_directory
from pestzoo.data.inspection import inspect_images
from pestzoo.data.readers import read_layout
from pestzoo.data.records import Record, add_digest
from scripts.crop_zoo.feature_cache import CACHE_DIRECTORY
from scripts.crop_zoo.taxonomy import SOURCE_CLASSES, SourceClass

# The maximum number of images of each class and collection.
MAX_IMAGE_COUNTS = {"train": 300, "val": 100, "test": 100}
# The number of those that are also read perturbed, to simulate another camera.
MAX_VIEW_COUNTS = {"train": 60, "val": 20}
UNVERIFIED_LICENSE_NOTICE = "Its license is CC BY 4.0, as mirrors and catalogs report it."


class Collection(NamedTuple):
    """What a model card says about a public collection.

    Attributes:
        title: Its published name.
        credit: A paragraph on its authors, its license and how it was prepared.
        weights_license: The license of weights that were trained on it, or None if none may ship.
    """

    title: str
    credit: str
    weights_license: str | None


COLLECTIONS = {
    "beans": Collection(
        "iBean",
        "iBean, photographed and labeled by the Makerere AI Lab and Uganda's National Crops "
        "Resources Research Institute (NaCRRI), 2020, under the MIT license. The split is the "
        "authors'. The images were downscaled to 288 px on the short side.",
        "apache-2.0",
    ),
    "coffee": Collection(
        "BRACOL",
        "BRACOL, photographed and labeled for Esgario, Krohling and Ventura, Computers and "
        "Electronics in Agriculture 169:105162, 2020, under the MIT license. The split is the "
        "authors' first fold.",
        "apache-2.0",
    ),
    "tom2024": Collection(
        "TOM2024",
        "TOM2024, photographed in Burkina Faso and labeled by Appiah, Hackman, Diallo, Ogunjobi, "
        "Ouedraogo, Bebe and Son (Mendeley Data, doi:10.17632/3d4yg89rtr.1). "
        f"{UNVERIFIED_LICENSE_NOTICE} "
        "We used a mirror's 224 px images, removed exact duplicates, images with two labels and "
        "classes of 30 images or fewer, and kept at most 400 images per class. The class names are "
        "model-made translations of the directory names. We split the images by day, so the test "
        "images were taken on other days than the training images.",
        "cc-by-4.0",
    ),
    "ccmt": Collection(
        "CCMT",
        "CCMT, photographed in Ghana and labeled for Mensah Kwabena et al. "
        f"(doi:10.1016/j.dib.2023.109306). {UNVERIFIED_LICENSE_NOTICE} "
        "We split it by blocks of 20 file "
        "numbers. Its tomato and cashew leaves are mostly picked, on a plain background.",
        "cc-by-4.0",
    ),
    "plantdoc": Collection(
        "PlantDoc",
        "PlantDoc, collected from the web and labeled by Singh et al. "
        "(doi:10.1145/3371158.3371196), under CC BY 4.0. The test split is the authors'. We "
        "removed images with two labels.",
        "cc-by-4.0",
    ),
    "rocole": Collection(
        "RoCoLe",
        "RoCoLe, robusta leaves on the plant, photographed and labeled for Parraga-Alava et al. "
        f"(doi:10.1016/j.dib.2019.104414). {UNVERIFIED_LICENSE_NOTICE} "
        "We merged its levels of rust, and "
        "split it by plant.",
        "cc-by-4.0",
    ),
    "paddy": Collection(
        "Paddy Doctor",
        "Paddy Doctor, rice plants in the field, photographed and labeled for Petchiammal et al. "
        f"(arXiv:2205.11108). {UNVERIFIED_LICENSE_NOTICE} "
        "We split it at random, so the test images show "
        "the same plots as the training images.",
        "cc-by-4.0",
    ),
    "plantvillage": Collection(
        "PlantVillage",
        "PlantVillage, picked leaves on a plain background, by Hughes and Salathé "
        "(arXiv:1511.08060).",
        None,
    ),
    "icassava": Collection(
        "iCassava",
        "iCassava, plants in Uganda's fields, by Mwebaze et al. (arXiv:1908.02900).",
        None,
    ),
}
TRAINING_COLLECTIONS = [name for name, entry in COLLECTIONS.items() if entry.weights_license]


def get_source_class(record: Record) -> SourceClass:
    """Return the row of the label table for a record of `load_sample`."""
    return SOURCE_CLASSES[record.label]


def list_collections(model: str) -> list[str]:
    """Return the collections that have images of the crops of `model`."""
    names = {row.collection for row in SOURCE_CLASSES.values() if row.is_in_scope(model)}
    return [name for name in COLLECTIONS if name in names]


def list_training_collections(model: str) -> list[str]:
    """Return the collections that `model` is trained on."""
    return [name for name in list_collections(model) if name in TRAINING_COLLECTIONS]


def select_records(model: str, collections: Iterable[str], *splits: str) -> list[Record]:
    """Return the sampled records in `collections` and `splits` of the crops of `model`."""
    return [
        record
        for collection in collections
        for record in load_sample(collection)
        if record.split in splits and get_source_class(record).is_in_scope(model)
    ]


@cache
def load_sample(collection: str) -> list[Record]:
    """Return up to `MAX_IMAGE_COUNTS` readable images of each class and split of `collection`.

    Of a collection whose weights may not ship, only test images are returned.

    Returns:
        Records whose label is a key of `SOURCE_CLASSES`. A held-out image that duplicates one in an
        earlier split has the split "leaked".
    """
    records = _add_duplicate_ids(collection, _sample_records(collection))
    first_splits: dict[object, str] = {}
    for split in MAX_IMAGE_COUNTS:
        first_splits = {r.identity: split for r in records if r.split == split} | first_splits
    return [
        r if first_splits[r.identity] == r.split else replace(r, split="leaked") for r in records
    ]


def create_views(records: Iterable[Record]) -> list[Record]:
    """Return a perturbed view of each of `records` that is within `MAX_VIEW_COUNTS`."""
    return [
        replace(record, view=1)
        for record in records
        if record in _select_perturbed_records(get_source_class(record).collection)
    ]


@cache
def _select_perturbed_records(collection: str) -> set[Record]:
    return set(_limit_class_sizes(load_sample(collection), MAX_VIEW_COUNTS))


def hash_text(text: str) -> int:
    """Return a pseudorandom number for `text`, which depends on no seed or library version."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest())


def _sample_records(collection: str) -> list[Record]:
    columns = {"group": "plot"} if collection == "paddy" else None
    records = read_layout(get_data_directory(collection), columns).records
    records = sorted(records, key=lambda record: hash_text(record.path.name))
    is_trained_on = collection in TRAINING_COLLECTIONS
    max_counts = MAX_IMAGE_COUNTS if is_trained_on else {"test": MAX_IMAGE_COUNTS["test"]}
    sample = _limit_class_sizes(records, max_counts)
    return [replace(record, label=f"{collection}/{record.label}") for record in sample]


def _limit_class_sizes(records: Iterable[Record], max_counts: Mapping[str, int]) -> list[Record]:
    """Return the first `max_counts[split]` of `records` of each class, for each listed split."""
    counts: Counter[tuple[str, object]] = Counter()
    selected = []
    for record in records:
        counts[record.label, record.split] += 1
        if counts[record.label, record.split] <= max_counts.get(str(record.split), 0):
            selected.append(record)
    return selected


def _add_duplicate_ids(collection: str, records: list[Record]) -> list[Record]:
    """Drop unreadable images and find duplicates. The search takes minutes, so it is cached."""
    names = [record.path.name for record in records]
    path = CACHE_DIRECTORY / f"{collection}-{hash_text(' '.join(names)) % 10**12}.json"
    if not path.exists():
        readable, _ = inspect_images(records, None)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({record.path.name: record.duplicate_id for record in readable}))
    duplicate_ids = json.loads(path.read_text())
    offset = hash_text(collection)  # It makes the IDs unique across collections.
    return [
        replace(add_digest(record), duplicate_id=offset + duplicate_ids[name])
        for name, record in zip(names, records, strict=True)
        if name in duplicate_ids
    ]
