"""The fingerprint of an image, under 5 kB, by which its near-duplicates are found."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from pestzoo._utils.errors import PestzooError, summarize_error

THUMBNAIL_SIDE = 64
# The file holds a thumbnail of every image. It is hidden so that `cp run/*` does not copy it.
FINGERPRINT_FILE = ".pestzoo-fingerprints"

# The color histograms are means of random Fourier features, which approximate a Gaussian kernel.
# The divisors are the kernel's bandwidths. NumPy never changes the stream of `RandomState`.
_NORMAL_SAMPLES = np.random.RandomState(0).normal(size=(3, 48))
# The axes are Y, Cb and Cr.
_COLOR_FREQUENCIES = (_NORMAL_SAMPLES / [[12], [4], [4]]).astype(np.float32)
# The axes are log(Y / mean Y), Cb / Y and Cr / Y.
_CHROMATICITY_FREQUENCIES = (_NORMAL_SAMPLES[:, :32] / [[0.33], [0.03], [0.03]]).astype(np.float32)
_CHROMATICITY_SIZE = 2 * _CHROMATICITY_FREQUENCIES.shape[1]
# Pixels are weighted by a Gaussian about the image center, which crops and rotations preserve.
_GAUSSIAN = np.exp(-2 * np.linspace(-1, 1, THUMBNAIL_SIDE // 2, dtype=np.float32) ** 2)
_CENTER_WEIGHTS = np.outer(_GAUSSIAN, _GAUSSIAN).ravel() / _GAUSSIAN.sum() ** 2
_DCT_BASIS = np.cos(
    np.outer(range(8), np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE
).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """A thumbnail and three descriptors that are invariant to flips and 90° rotations.

    Attributes:
        thumbnail: (64, 64) uint8. The image in grayscale, resized to a square.
        colors: (96,) A smooth color histogram, which tolerates crops.
        layout: (35,) The magnitudes of the lowest spatial frequencies, which tolerate new colors.
        chromaticity: (64,) A smooth histogram that tolerates brightness changes and rotations.
            All zeros if the fingerprint was read from a file without this column.
    """

    thumbnail: np.ndarray
    colors: np.ndarray
    layout: np.ndarray
    chromaticity: np.ndarray


def compute_fingerprint(image: Image.Image) -> Fingerprint:
    """Compute the fingerprint of an RGB `image` of any size."""
    resized = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    ycbcr = resized.convert("YCbCr")
    thumbnail = np.asarray(ycbcr.getchannel(0))
    pixels = np.asarray(ycbcr.reduce(2), np.float32).reshape(-1, 3)
    red, green, blue = np.asarray(resized.reduce(2)).reshape(-1, 3).T
    is_clipped = np.maximum(np.maximum(red, green), blue) >= 250
    return Fingerprint(
        thumbnail=thumbnail,
        colors=_compute_histogram(pixels @ _COLOR_FREQUENCIES, _CENTER_WEIGHTS),
        layout=_compute_layout(thumbnail),
        chromaticity=_compute_chromaticity(pixels, is_clipped),
    )


def _compute_histogram(phases: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average the cosines and sines of (P, F) `phases` with (P,) `weights`, into (2 F,)."""
    return np.concatenate([weights @ np.cos(phases), weights @ np.sin(phases)])


def _compute_layout(thumbnail: np.ndarray) -> np.ndarray:
    """Compute a (35,) unit vector from the lowest 8 × 8 DCT coefficients of `thumbnail`."""
    coefficients = _DCT_BASIS @ (thumbnail - thumbnail.mean(dtype=np.float32)) @ _DCT_BASIS.T
    magnitudes = np.sqrt(np.abs(coefficients))
    layout = (magnitudes + magnitudes.T)[np.triu_indices(len(magnitudes))][1:]
    return layout / (np.linalg.norm(layout) + 1e-6)


def _compute_chromaticity(pixels: np.ndarray, is_clipped: np.ndarray) -> np.ndarray:
    """Compute a histogram of (P, 3) YCbCr `pixels` that is invariant to a brightness factor.

    Dark, clipped and neutral pixels get little weight: the ratios of the first two are unreliable,
    and black, white and gray are the fill colors of rotated images.
    """
    luma = pixels[:, 0] + 1
    blue_ratio, red_ratio = (pixels[:, 1] - 128) / luma, (pixels[:, 2] - 128) / luma
    saturation_weights = (np.hypot(blue_ratio, red_ratio) / 0.15).clip(0.02, 1)
    weights = _CENTER_WEIGHTS**2 * saturation_weights * np.minimum(luma / 40, 1)
    weights[is_clipped] *= 0.01
    weights /= weights.sum()
    features = np.stack([np.log(luma / (weights @ luma) + 0.05), blue_ratio, red_ratio], axis=1)
    return _compute_histogram(features @ _CHROMATICITY_FREQUENCIES, weights)


def serialize_fingerprints(fingerprints: Mapping[str, Fingerprint]) -> bytes:
    """Serialize `fingerprints`, keyed by SHA-256 hex digest, as a `FINGERPRINT_FILE`."""
    rows = fingerprints.values()
    digest_bytes = np.frombuffer(bytes.fromhex("".join(fingerprints)), np.uint8)
    columns = {
        "sha256": digest_bytes.reshape(len(rows), -1),
        "grey": np.stack([row.thumbnail for row in rows]),
        "colours": np.stack([row.colors for row in rows]),
        "layout": np.stack([row.layout for row in rows]),
        "chromaticity": np.stack([row.chromaticity for row in rows]),
    }
    return safetensors.numpy.save(columns)


def read_fingerprint_file(path: Path) -> dict[str, Fingerprint]:
    """Read the fingerprints in the `FINGERPRINT_FILE` at `path`, keyed by SHA-256 hex digest.

    Raises:
        PestzooError: The file is corrupt or lacks a required column.
    """
    try:
        columns = safetensors.numpy.load(path.read_bytes())
        digests = [digest.tobytes().hex() for digest in columns["sha256"]]
        columns.setdefault("chromaticity", np.zeros((len(digests), _CHROMATICITY_SIZE), np.float32))
        keys = ("grey", "colours", "layout", "chromaticity")
        rows = zip(digests, *(columns[key] for key in keys), strict=True)
        return {digest: Fingerprint(*arrays) for digest, *arrays in rows}
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise PestzooError(
            f"{path} is damaged: {summarize_error(error)}. Restore the file, or move it away."
        ) from error
