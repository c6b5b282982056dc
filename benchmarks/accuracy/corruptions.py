"""The suite "phone": a crop model's robustness to changes that another camera could cause."""

import io
import random
from collections.abc import Callable

from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import pestzoo
from benchmarks.accuracy.scores import format_rate
from benchmarks.result_files import Row
from pestzoo.data.decoding.images import load_image
from scripts.crop_zoo.image_collections import (
    TRAINING_COLLECTIONS,
    get_source_class,
    select_records,
)

IMAGE_COUNT = 100


def _pad_to_4_by_3(image: Image.Image) -> Image.Image:
    size = (max(image.width, image.height * 4 // 3), max(image.height, image.width * 3 // 4))
    return ImageOps.pad(image, size)


def _compress_as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=40)
    return buffer.getvalue()


# Each key is the prefix of two columns in the CSV file.
CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image | bytes]] = {
    "original": lambda image: image,
    "rotated": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "padded": _pad_to_4_by_3,
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "recompressed": _compress_as_jpeg,
}


def evaluate_corruptions(model: str) -> Row:
    """Return the accuracy and abstention rate of the ready `model` under each of `CORRUPTIONS`."""
    records = select_records(model, TRAINING_COLLECTIONS, "test")
    records, classifier = random.Random(0).sample(records, IMAGE_COUNT), pestzoo.load(model)
    labels = [get_source_class(record).get_label(model) for record in records]
    row = {}
    for name, corrupt in CORRUPTIONS.items():
        predictions = classifier.predict(corrupt(load_image(record.path)) for record in records)
        pairs = zip(predictions, labels, strict=True)
        row[f"{name}_accuracy"] = format_rate(p.label == label for p, label in pairs)
        row[f"{name}_unsure"] = format_rate(prediction.unsure for prediction in predictions)
    return row
