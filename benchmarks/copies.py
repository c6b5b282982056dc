"""Measure the audit's recall on synthetic duplicates, against two baselines.

    python -m benchmarks.copies DATA...

The baselines are a perceptual hash and the similarity of a backbone's embeddings. Each gets its
best threshold on the same data: the lowest that pairs under 1% of the original images.

A second table measures the audit on augmented exports, which hold three rotated versions of each
image and no original. The benchmark needs the package `imagehash`.
"""

import random
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import imagehash
import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import pestzoo
from benchmarks.synthetic_duplicates import (
    AXIS_ALIGNED_EDITS,
    EDITS,
    VERSION_COUNT,
    ExportSettings,
    write_augmented_export,
    write_duplicates,
)
from benchmarks.tables import format_header, format_row
from pestzoo.data.readers import read_layout

DUPLICATES_PER_EDIT = 100
EXPORT_SIZES = (60, 300)
EXPORTS = {
    "black": ExportSettings("black"),
    "black, stretched before": ExportSettings("black", stretch="before"),
    "white, expanded": ExportSettings("white", expand=True),
    "gray, expanded, stretched after": ExportSettings("gray", expand=True, stretch="after"),
    "reflected": ExportSettings("reflected"),
    "cropped": ExportSettings("cropped"),
}


def compute_audit_similarity(paths: list[Path]) -> np.ndarray:
    """Return an (N, N) matrix that is 1 where the audit puts two images in one set."""
    indices = {str(path): index for index, path in enumerate(paths)}
    similarity = np.eye(len(paths))
    for duplicates in pestzoo.audit([(path, "any") for path in paths])["copies"]:
        members = [indices[image["path"]] for image in duplicates["photos"]]
        similarity[np.ix_(members, members)] = 1
    return similarity


def compute_phash_similarity(paths: list[Path]) -> np.ndarray:
    """Return the (N, N) agreement of the hash bits, under the best of no flip and either flip."""
    flips = (lambda image: image, ImageOps.mirror, ImageOps.flip)
    bits = [[imagehash.phash(flip(Image.open(p))).hash.ravel() for p in paths] for flip in flips]
    signs = 2.0 * np.array(bits) - 1
    return (signs @ signs[0].T).max(axis=0)


@cache
def load_embedding_model() -> torch.nn.Module:
    """Load MobileNetV3 without its classifier."""
    return timm.create_model("mobilenetv3_large_100.ra_in1k", True, num_classes=0).eval()


@torch.no_grad()
def compute_embedding_similarity(paths: list[Path]) -> np.ndarray:
    """Return the (N, N) cosine of centered MobileNetV3 features, averaged over the flips."""
    model = load_embedding_model()
    transform = timm.data.create_transform(160, crop_mode="squash", crop_pct=1.0)
    rows = []
    for path in paths:
        x = transform(Image.open(path).convert("RGB"))
        rows.append(model(torch.stack([x, x.flip(1), x.flip(2), x.flip(1, 2)])).mean(0))
    features = torch.stack(rows)
    normalized = torch.nn.functional.normalize(features - features.mean(0))
    return (normalized @ normalized.T).numpy()


METHODS = {
    "`pestzoo audit`": compute_audit_similarity,
    "pHash": compute_phash_similarity,
    "MobileNetV3": compute_embedding_similarity,
}


def compare_methods(dataset_name: str, originals: list[Path]) -> None:
    """Print a row for each method, on `originals` and synthetic duplicates of them."""
    with tempfile.TemporaryDirectory() as directory:
        generated = []
        for seed, edits in enumerate([AXIS_ALIGNED_EDITS, ["rotated"]], 1):
            count = DUPLICATES_PER_EDIT * len(edits)
            generated += write_duplicates(originals, Path(directory), count, edits, seed)
        sources, duplicates, applied_edits = zip(*generated, strict=True)
        source_indices = [originals.index(source) for source in sources]
        for name, method in METHODS.items():
            start = time.process_time()
            similarity = method([*originals, *duplicates])
            seconds = time.process_time() - start
            np.fill_diagonal(similarity, -np.inf)
            nearest = similarity[: len(originals), : len(originals)].max(axis=1)
            threshold = np.sort(nearest)[-(len(originals) // 100) - 1]
            if method is compute_audit_similarity:
                threshold = 0.5
            is_found = similarity[source_indices, len(originals) :].diagonal() > threshold
            recalls = [is_found[np.array(applied_edits) == edit].mean() for edit in EDITS]
            fractions = [*recalls, is_found.mean(), (nearest > threshold).mean()]
            cells = [dataset_name, name, *(f"{x:.1%}" for x in fractions), f"{seconds:.0f}"]
            print(format_row(cells), flush=True)


def measure_exports(dataset_name: str, originals: list[Path], image_count: int) -> None:
    """Print how many of `image_count` images have all versions in one set, for each export."""
    sources = random.Random(1).sample(originals, image_count)
    complete_fractions, merged_count = [], 0
    for seed, settings in enumerate(EXPORTS.values(), 1):
        with tempfile.TemporaryDirectory() as directory:
            versions = write_augmented_export(sources, Path(directory), settings, seed)
            similarity = compute_audit_similarity([path for paths in versions for path in paths])
        blocks = similarity.reshape(image_count, VERSION_COUNT, image_count, VERSION_COUNT)
        complete_fractions.append(blocks.all(axis=(1, 3)).diagonal().mean())
        merged_count += int((blocks.any(axis=(1, 3)).sum(axis=1) > 1).sum())
    fractions = [*complete_fractions, merged_count / (image_count * len(EXPORTS))]
    print(format_row([dataset_name, image_count, *(f"{x:.1%}" for x in fractions)]), flush=True)


if __name__ == "__main__":
    datasets = {
        f"`{Path(data).name}`": [record.path for record in read_layout(data).records]
        for data in sys.argv[1:]
    }
    print(format_header(["Data", "Method", *EDITS, "found", "originals paired", "CPU time (s)"]))
    for dataset in datasets.items():
        compare_methods(*dataset)
    print()
    print(format_header(["Data", "Images", *EXPORTS, "images paired"]))
    for dataset in datasets.items():
        for size in EXPORT_SIZES:
            measure_exports(*dataset, size)
