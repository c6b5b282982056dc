"""The metadata that a client needs to use an exported file."""

import math
from typing import Any

from pestzoo.checkpoint.format import Checkpoint
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.inference.backends.onnx_runtime import PIXELS, PROBABILITIES, UNSURE
from pestzoo.uncertainty.thresholds import AbstentionThresholds
from pestzoo.version import __version__

_RESIZE_INSTRUCTIONS = {
    "squash": "Resize it to scale_to, ignoring the aspect ratio",
    "center": "Resize it, preserving the aspect ratio, until it just covers scale_to",
    "border": "Resize it, preserving the aspect ratio, until it just fits in scale_to",
}


def create_metadata(
    checkpoint: Checkpoint,
    thresholds: AbstentionThresholds,
    answer_share: float | None,
    int8: str | None,
    batch_size: int | None,
    target_accuracy: float | None = None,
) -> dict[str, Any]:
    """Create the metadata that is stored in the ONNX file and in the JSON file beside it.

    Args:
        checkpoint: The exported checkpoint.
        thresholds: The thresholds that the graph applies.
        answer_share: The requested coverage, or None for the checkpoint's default.
        int8: Which tensors have 8 bits, as `quantize_graph` reports it, or None for float32.
        batch_size: The fixed batch size, or None if it is dynamic.
        target_accuracy: The requested accuracy, if it selected the thresholds.
    """
    calibration = checkpoint.calibration
    is_calibrated = bool(calibration.thresholds)
    uses_default_thresholds = answer_share is None and calibration.default_thresholds
    has_coverage = is_calibrated and target_accuracy is None and not uses_default_thresholds
    return {
        "labels": checkpoint.labels,
        **({"taxa": checkpoint.taxa} if checkpoint.taxa else {}),
        "input": {
            "name": PIXELS,
            "type": "uint8",
            "layout": "NHWC",
            "channels": "RGB",
            "batch_size": batch_size,
        },
        "resize": describe_resizing(Preprocessing(**checkpoint.preprocessing)),
        "preprocessing": checkpoint.preprocessing,
        "outputs": {
            PROBABILITIES: "One for each of the labels.",
            UNSURE: "True where the answer must not be acted on.",
        },
        "calibrated": is_calibrated,
        "confidence_threshold": thresholds.confidence,
        "answer_share": (answer_share or calibration.answer_share) if has_coverage else None,
        "target_accuracy": target_accuracy,
        "int8": int8,
        "pestzoo_version": __version__,
    }


def describe_resizing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the metadata's `resize` entry, with which a client reproduces `preprocessing`."""
    (height, width), crop_pct = preprocessing.input_size[1:], preprocessing.crop_pct
    # timm treats an unknown crop mode as "center".
    mode = preprocessing.crop_mode if preprocessing.crop_mode in _RESIZE_INSTRUCTIONS else "center"
    return {
        "rule": "Apply the EXIF orientation, convert the image to 8-bit sRGB, and composite it on "
        f"white. {_RESIZE_INSTRUCTIONS[mode]}, with antialiasing. "
        "Center-crop it to width by height pixels, padding with fill.",
        "mode": mode,
        "scale_to": {
            "width": math.floor(width / crop_pct),
            "height": math.floor(height / crop_pct),
        },
        "width": width,
        "height": height,
        "interpolation": preprocessing.interpolation,
        "fill": [round(255 * channel_mean) for channel_mean in preprocessing.mean],
    }
