"""Classify images with an exported model, using only ONNX Runtime, Pillow and NumPy.

    python examples/predict_onnx.py MODEL.onnx IMAGE...

`pestzoo export` writes MODEL.onnx, and MODEL.json with the labels and the resize settings.
"""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

# ONNX Runtime sends telemetry to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

MAX_ASPECT_RATIO = 32


def load_srgb_image(path: str | Path) -> Image.Image:
    """Decode the image at `path` as upright sRGB, with transparency composited onto white."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode in ("RGB", "RGBA") and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, inPlace=True)
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def load_pixels(path: str | Path, resize: dict[str, Any]) -> np.ndarray:
    """Decode and resize an image as pestzoo does.

    Args:
        path: The image file.
        resize: The "resize" entry of the exported JSON file.

    Returns:
        uint8 RGB pixels (H, W, 3). The exported model normalizes them.
    """
    image = load_srgb_image(path)
    input_size = np.array([resize["width"], resize["height"]])
    scaled_size = np.array([resize["scale_to"]["width"], resize["scale_to"]["height"]])
    # The mode "squash" stretches the image to `scaled_size`. The other two keep its aspect ratio.
    if resize["mode"] == "center":
        # Crop a very elongated image first, to bound the size to which it is scaled.
        max_ratio = int(MAX_ASPECT_RATIO * input_size.max() // input_size.min())
        x_margin, y_margin = (
            max(0, side - max_ratio * min(image.size)) // 2 for side in image.size
        )
        image = ImageOps.crop(image, (x_margin, y_margin))
        covering_size = np.array(image.size) * (scaled_size / image.size).max()
        scaled_size = np.maximum(scaled_size, covering_size + 1e-6).astype(int)
    elif resize["mode"] == "border":
        fitting_size = np.array(image.size) * (scaled_size / image.size).min()
        scaled_size = fitting_size.round().astype(int).clip(1)
    image = image.resize(scaled_size.tolist(), Image.Resampling[resize["interpolation"].upper()])

    # Center the image on a canvas of the input size, which crops or pads each axis.
    margin = (input_size - scaled_size) / 2
    offset = np.where(margin < 0, margin.round(), np.floor(margin)).astype(int)
    canvas = Image.new("RGB", input_size.tolist(), tuple(resize["fill"]))
    canvas.paste(image, offset.tolist())
    return np.asarray(canvas)


def main(model_path: str, *image_paths: str) -> None:
    """Print each image's label and confidence, or UNSURE if the model abstains."""
    metadata = json.loads(Path(model_path).with_suffix(".json").read_bytes())
    session = onnxruntime.InferenceSession(model_path)
    # A model that was exported with a fixed batch size accepts only full batches.
    batch_size = metadata["input"]["batch_size"] or 1
    for path in image_paths:
        batch = np.stack([load_pixels(path, metadata["resize"])] * batch_size)
        probabilities, unsure = (output[0] for output in session.run(None, {"pixels": batch}))
        label = metadata["labels"][probabilities.argmax()]
        print(path, "UNSURE" if unsure else f"{label} {probabilities.max():.1%}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
