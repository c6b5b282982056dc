"""Near-duplicate search. The oracle is the source image from which each version was generated."""

import random
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import pestzoo
from benchmarks.synthetic_duplicates import (
    AXIS_ALIGNED_EDITS,
    CORNER_MODES,
    ExportSettings,
    augment_image,
    rotate_image,
    write_augmented_export,
    write_duplicates,
)
from examples.drawn_leaves import draw_leaf
from pestzoo.data.duplicates.clustering import find_duplicates
from pestzoo.data.duplicates.corner_fill import detect_corner_fill
from pestzoo.data.duplicates.fingerprints import (
    FINGERPRINT_FILE,
    compute_fingerprint,
    read_fingerprint_file,
    serialize_fingerprints,
)
from pestzoo.data.duplicates.neighbors import find_nearest_neighbors
from pestzoo.data.inspection import add_fingerprints
from pestzoo.data.readers import read_layout
from pestzoo.data.records import Record, collect_fingerprints
from tests.support import make_textured_image, train_tiny

RELEASED_KEYS = ("grey", "colours", "layout", "sha256")


@pytest.fixture(scope="module", params=["beans", "coffee"])
def real_paths(request, real_data):
    """The image paths of a real dataset."""
    return [record.path for record in read_layout(real_data / request.param).records]


@cache
def load_fingerprinted_record(path):
    """Decode the file at `path` once for all tests that use it."""
    (record,), _ = add_fingerprints([Record(path, "leaf")], 0)
    return record


def find_duplicate_files(paths):
    """Return the sets of duplicates among the files at `paths`."""
    records = [load_fingerprinted_record(path) for path in paths]
    labels = find_duplicates(collect_fingerprints(records))
    paths_by_label = defaultdict(set)
    for record in records:
        paths_by_label[labels[record.digest]].add(record.path)
    return [members for members in paths_by_label.values() if len(members) > 1]


def find_duplicate_sets(images, queries=None):
    """Return the sorted index lists of the sets that have more than one of `images`."""
    fingerprints = {f"{index:04}": compute_fingerprint(image) for index, image in enumerate(images)}
    digests = None if queries is None else {f"{index:04}" for index in queries}
    labels = np.array(list(find_duplicates(fingerprints, digests).values()))
    index_lists = (np.flatnonzero(labels == label).tolist() for label in set(labels))
    return sorted(indices for indices in index_lists if len(indices) > 1)


def create_extreme_versions(image, settings):
    """Return two versions of `image` that differ by 30°, a flip and the full brightness range."""
    return [
        ImageEnhance.Brightness(rotate_image(image, 15, settings)).enhance(0.75),
        ImageEnhance.Brightness(ImageOps.flip(rotate_image(image, -15, settings))).enhance(1.25),
    ]


def create_thumbnail_batch(image):
    return torch.tensor(compute_fingerprint(image).thumbnail).float()[None, None]


@pytest.mark.parametrize("size", [(160, 160), (240, 120), (120, 160)], ids=str)
@pytest.mark.parametrize("expand", [False, True], ids=["canvas kept", "canvas expanded"])
@pytest.mark.parametrize("corners", CORNER_MODES)
def test_find_duplicates_groups_versions_30_degrees_apart(corners, expand, size):
    settings = ExportSettings(corners, expand)
    sources = [make_textured_image(seed).resize(size) for seed in range(8)]
    images = [version for image in sources for version in create_extreme_versions(image, settings)]
    assert find_duplicate_sets(images) == [[index, index + 1] for index in range(0, 16, 2)]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("stretch", ["before", "after"])
def test_find_duplicates_pairs_stretched_rotations_with_their_originals(stretch, mode):
    generator = random.Random(0)
    sources = [make_textured_image(seed).convert(mode).convert("RGB") for seed in range(30)]
    versions = [
        augment_image(image, ExportSettings(stretch=stretch), generator) for image in sources
    ]
    assert find_duplicate_sets(sources + versions) == [[index, index + 30] for index in range(30)]


def test_find_duplicates_searches_only_the_sets_of_the_queries():
    sources = [make_textured_image(seed) for seed in range(20)]
    versions = [image.rotate(13, expand=True) for image in sources]
    assert find_duplicate_sets(sources + versions, queries=[3]) == [[3, 23]]


@pytest.mark.parametrize("angle", [3, 15])
@pytest.mark.parametrize("expand", [False, True], ids=["canvas kept", "canvas expanded"])
@pytest.mark.parametrize("corners", ["black", "white"])
def test_find_duplicates_ignores_identical_corner_fill(corners, expand, angle):
    # The content is faint and of one color, so the fill is the strongest structure in each image.
    background = Image.new("RGB", (160, 120), (70, 140, 60))
    sources = [
        Image.blend(background, make_textured_image(seed).filter(ImageFilter.GaussianBlur(4)), 0.1)
        for seed in range(12)
    ]
    images = [rotate_image(image, angle, ExportSettings(corners, expand)) for image in sources]
    assert find_duplicate_sets(images) == []


def test_find_duplicates_separates_frames_that_differ_only_in_a_plain_corner():
    scene = rotate_image(make_textured_image(0), 15, ExportSettings("white", expand=True))
    frames = [scene.copy() for _ in range(6)]
    for index, frame in enumerate(frames):
        frame.paste("black", (8 + 7 * index, 8, 14 + 7 * index, 14))
    assert find_duplicate_sets([*frames, frames[2].resize((120, 100))]) == [[2, 6]]


def test_find_duplicates_groups_brightened_rotations_of_an_object_on_a_plain_background():
    images = []
    for seed in range(6):
        source = Image.new("RGB", (192, 192), (200, 200, 200))
        tinted_object = ImageOps.colorize(
            make_textured_image(seed).convert("L"), "black", (240, 160, 40 * seed)
        )
        source.paste(tinted_object.resize((96, 72)), (48, 60))
        darkened = ImageEnhance.Brightness(source.rotate(12)).enhance(0.8)
        images += [source, darkened]
    assert find_duplicate_sets(images) == [[index, index + 1] for index in range(0, 12, 2)]


@pytest.mark.parametrize("fill_value", [0, 255])
def test_detect_corner_fill_matches_the_rotated_alpha_channel(fill_value):
    image = make_textured_image(0).rotate(12, expand=True, fillcolor=(fill_value,) * 3)
    alpha = Image.new("L", (160, 120), 255).rotate(12, expand=True).resize((64, 64))
    fill = detect_corner_fill(create_thumbnail_batch(image))[0, 0].numpy()
    assert fill[np.asarray(alpha) == 0].mean() > 0.9
    assert not fill[1:-1, 1:-1][np.asarray(alpha)[1:-1, 1:-1] > 128].any()


def test_detect_corner_fill_ignores_a_plain_background():
    image = draw_leaf("rust", random.Random(0))
    assert not detect_corner_fill(create_thumbnail_batch(image)).any()


@pytest.mark.parametrize("row_count", [12, 64, 700])
def test_find_nearest_neighbors_matches_a_full_sort(row_count):
    generator = np.random.default_rng(0)
    descriptors = generator.normal(size=(row_count, 16)).astype(np.float32)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    components = generator.permutation(row_count) // 2
    queries = generator.permutation(row_count)[: row_count // 2]
    scores = np.where(components[:, None] == components, -np.inf, descriptors @ descriptors.T)
    actual = find_nearest_neighbors(torch.from_numpy(descriptors), queries, components, 3)
    np.testing.assert_array_equal(actual, np.argsort(-scores[queries])[:, :3])


def test_fingerprint_file_round_trips_under_stable_keys(tmp_path):
    fingerprints = {
        f"{seed:064x}": compute_fingerprint(make_textured_image(seed)) for seed in range(20)
    }
    content = serialize_fingerprints(fingerprints)
    assert set(safetensors.numpy.load(content)) == {*RELEASED_KEYS, "chromaticity"}
    assert len(content) < 5000 * len(fingerprints)
    (tmp_path / "file").write_bytes(content)
    restored = read_fingerprint_file(tmp_path / "file")
    for digest, expected in fingerprints.items():
        for name in ("thumbnail", "colors", "layout", "chromaticity"):
            np.testing.assert_array_equal(getattr(restored[digest], name), getattr(expected, name))


def test_fingerprint_matches_the_values_in_released_files():
    actual = compute_fingerprint(make_textured_image(0))
    np.testing.assert_array_equal(actual.thumbnail[::21, 30], [118, 101, 163, 224])
    np.testing.assert_allclose(actual.colors[::24], [-0.0099, 0.0003, 0.0274, 0.0531], atol=1e-3)
    np.testing.assert_allclose(actual.layout[::9], [0.3622, 0.2194, 0.1254, 0.0942], atol=1e-3)


def test_evaluate_finds_duplicates_with_a_released_fingerprint_file(tmp_path):
    generator = random.Random(0)
    for seed in range(20):
        image = make_textured_image(seed)
        versions = {
            f"data/{'ab'[seed % 2]}/{seed}.png": image,
            f"new/a/cropped {seed}.jpg": image.crop((8, 6, 150, 115)),
            f"new/a/rotated {seed}.jpg": augment_image(image, ExportSettings(), generator),
            f"new/b/unseen {seed}.jpg": make_textured_image(100 + seed),
        }
        for name, version in versions.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            version.save(tmp_path / name, compress_level=1)
    run_directory = tmp_path / "run"
    train_tiny(tmp_path / "data", run_directory)
    columns = safetensors.numpy.load((run_directory / FINGERPRINT_FILE).read_bytes())
    released_content = safetensors.numpy.save({key: columns[key] for key in RELEASED_KEYS})
    (run_directory / FINGERPRINT_FILE).write_bytes(released_content)

    result = pestzoo.evaluate(run_directory, tmp_path / "new")
    assert result["trained_on"] + result["selected_on"] == 40


def test_find_duplicates_finds_axis_aligned_edits_of_real_images(real_paths, tmp_path):
    originals = real_paths[::3]
    planted = write_duplicates(originals, tmp_path, 100, AXIS_ALIGNED_EDITS)
    duplicate_sets = find_duplicate_files([*originals, *tmp_path.iterdir()])
    is_found = [
        any({source, duplicate} <= members for members in duplicate_sets)
        for source, duplicate, _ in planted
    ]
    assert np.mean(is_found) >= 0.95
    original_counts = [len(members.intersection(originals)) for members in duplicate_sets]
    assert sum(count for count in original_counts if count > 1) < 0.01 * len(originals)


def test_find_duplicates_finds_rotations_of_real_images(real_paths, tmp_path):
    originals = real_paths[::6]
    planted = write_duplicates(originals, tmp_path, 60, ["rotated"], seed=3)
    duplicate_sets = find_duplicate_files([*originals, *tmp_path.iterdir()])
    expected = [{source, duplicate} for source, duplicate, _ in planted]
    assert np.mean([pair in duplicate_sets for pair in expected]) >= 0.95
    assert sum(members not in expected for members in duplicate_sets) <= 1


def test_audit_groups_the_versions_in_an_augmented_export(real_paths, tmp_path):
    versions = write_augmented_export(real_paths[::20][:60], tmp_path, ExportSettings(), seed=3)
    findings = pestzoo.audit([(path, "leaf") for path in tmp_path.iterdir()])["copies"]
    duplicate_sets = [{Path(image["path"]) for image in found["photos"]} for found in findings]
    assert sum(set(paths) in duplicate_sets for paths in versions) >= 59
