"""Clustering of images into sets of near-duplicates."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo._utils.devices import disable_autocast
from pestzoo._utils.logging import create_progress_bar, log_warning
from pestzoo.data.duplicates.alignment import Match, match_thumbnails
from pestzoo.data.duplicates.fingerprints import Fingerprint
from pestzoo.data.duplicates.neighbors import (
    compute_ring_descriptors,
    find_nearest_neighbors,
    normalize_descriptors,
)
from pestzoo.data.duplicates.warp_search import WarpSearch, get_warp_searches

# The number of nearest neighbors per descriptor that are aligned with an image. The descriptors
# only propose candidates: the alignment determines whether a pair matches.
NEIGHBOR_COUNT = 3
# Different objects can have the same outline. If less than this fraction of an image has detail,
# its match must also exceed one of the pairs of thresholds below.
MIN_TEXTURED_FRACTION = 0.5
# Each is (similarity, cosine of the histograms). Chromaticity needs a higher similarity than color,
# because it ignores brightness and so separates fewer images.
COLOR_THRESHOLDS = ((0.85, 0.85),)
CHROMATICITY_THRESHOLDS = ((0.95, 0.9), (0.98, 0.7))
# In gray levels. A watermark or an insect causes a larger local difference; re-encoding does not.
MAX_REENCODING_DIFFERENCE = 16
BATCH_SIZE = 128

Pair = tuple[int, int]


def find_connected_components(node_count: int, edges: Iterable[Pair]) -> np.ndarray:
    """Return the (node_count,) component labels of the undirected graph with these `edges`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    endpoints = np.array(list(edges), dtype=int).reshape(-1, 2).T
    weights = np.ones(endpoints.shape[1])
    graph = coo_array((weights, tuple(endpoints)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


@disable_autocast(torch.device("cpu"))
def find_duplicates(
    fingerprints: Mapping[str, Fingerprint], query_digests: Container[str] | None = None
) -> dict[str, int]:
    """Cluster images into sets of near-duplicates.

    Args:
        fingerprints: The fingerprint of each file digest.
        query_digests: If given, only the sets of these digests are searched, in time proportional
            to their number.

    Returns:
        A label for each digest. Duplicates of one image have the same label.
    """
    digests = sorted(fingerprints)  # The result must not depend on file names or their order.
    if not digests:
        return {}
    is_query = np.array([query_digests is None or digest in query_digests for digest in digests])
    differences = _find_matching_pairs([fingerprints[digest] for digest in digests], is_query)
    components = find_connected_components(len(digests), differences)

    # The frames of a fixed camera match by their background, and form one oversized component.
    # There, only images without any local difference are duplicates.
    is_oversized = np.bincount(components) > min(100, max(4, len(digests) / 4))
    if is_oversized.any():
        log_warning(
            f"{is_oversized[components].sum()} images show the same scene as many others, as the "
            "frames of a fixed camera do. Of these, only images without any local difference "
            "count as duplicates."
        )
    links = (
        pair
        for pair, difference in differences.items()
        if difference < MAX_REENCODING_DIFFERENCE or not is_oversized[components[pair[0]]]
    )
    return dict(zip(digests, find_connected_components(len(digests), links).tolist(), strict=True))


def _find_matching_pairs(
    fingerprints: Sequence[Fingerprint], is_query: np.ndarray
) -> dict[Pair, float]:
    """Grow the component of each image in the (N,) mask `is_query` by aligning its neighbors.

    Returns:
        The largest local difference of each pair of indices that matches.
    """
    stages = _create_search_stages(fingerprints)
    differences: dict[Pair, float] = {}
    components = np.arange(len(fingerprints))
    was_queued = is_query.copy()
    is_pending = np.tile(is_query, (len(stages), 1))
    while is_pending.any():
        # Earlier stages finish first, so that later ones skip the pairs that are already connected.
        stage_index = is_pending.any(axis=1).argmax()
        search, descriptor_sets = stages[stage_index]
        queries = np.flatnonzero(is_pending[stage_index])
        tables = [
            find_nearest_neighbors(descriptors, queries, components, NEIGHBOR_COUNT)
            for descriptors in descriptor_sets
        ]
        pairs = {
            (min(query, neighbor), max(query, neighbor))
            for query, row in zip(queries.tolist(), np.hstack(tables).tolist(), strict=True)
            for neighbor in row
            if components[query] != components[neighbor]
        }
        differences.update(_verify_pairs(fingerprints, sorted(pairs), search))
        previous, components = components, find_connected_components(len(fingerprints), differences)

        # If all neighbors by one descriptor were new duplicates, more may rank below them.
        current_label, previous_label = components[queries, None], previous[queries, None]
        is_saturated = [
            ((components[table] == current_label) & (previous[table] != previous_label)).all(1)
            for table in tables
        ]
        is_pending[stage_index, queries] = np.any(is_saturated, axis=0)
        is_new_member = ~was_queued & (np.bincount(components)[components] > 1)
        is_pending |= is_new_member
        was_queued |= is_new_member
    return differences


def _create_search_stages(
    fingerprints: Sequence[Fingerprint],
) -> list[tuple[WarpSearch, list[Tensor]]]:
    """Pair each family of warps with the (N, D) descriptors that tolerate those warps."""
    colors = normalize_descriptors([entry.colors for entry in fingerprints])
    layouts = normalize_descriptors([entry.layout for entry in fingerprints])
    chromaticities = normalize_descriptors([entry.chromaticity for entry in fingerprints])
    thumbnails = [entry.thumbnail for entry in fingerprints]
    rings = normalize_descriptors(compute_ring_descriptors(thumbnails))
    crop_search, rotation_search = get_warp_searches()
    return [(crop_search, [colors, layouts]), (rotation_search, [chromaticities, rings])]


def _verify_pairs(
    fingerprints: Sequence[Fingerprint], pairs: list[Pair], search: WarpSearch
) -> Iterator[tuple[Pair, float]]:
    """Align `pairs`, and yield those that match with their largest local difference."""
    with create_progress_bar("Searching for duplicates", len(pairs), delay=2) as progress_bar:
        for start in range(0, len(pairs), BATCH_SIZE):
            batch = pairs[start : start + BATCH_SIZE]
            first, second = (
                torch.from_numpy(np.stack([fingerprints[index].thumbnail for index in indices]))
                for indices in zip(*batch, strict=True)
            )
            for match in match_thumbnails(first, second, search):
                pair = batch[match.batch_index]
                if _is_duplicate(fingerprints[pair[0]], fingerprints[pair[1]], match):
                    yield pair, match.difference
            progress_bar.update(len(batch))


def _is_duplicate(first: Fingerprint, second: Fingerprint, match: Match) -> bool:
    """Decide whether the `match` between two images is due to more than a shared outline."""
    if match.textured_fraction > MIN_TEXTURED_FRACTION:
        return True
    criteria = [
        (_compute_cosine(first.colors, second.colors), COLOR_THRESHOLDS),
        (_compute_cosine(first.chromaticity, second.chromaticity), CHROMATICITY_THRESHOLDS),
    ]
    return any(
        match.similarity > min_similarity and cosine > min_cosine
        for cosine, thresholds in criteria
        for min_similarity, min_cosine in thresholds
    )


def _compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return F.cosine_similarity(torch.tensor(first), torch.tensor(second), dim=0).item()
