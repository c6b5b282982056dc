"""Compare the exported offline models in ONNX Runtime with `Classifier.predict`, on test images.

    python -m benchmarks.exported

The benchmark needs PESTZOO_DATA and an idle machine. It updates the table in docs/how-to/export.md.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import torch
from onnxruntime import InferenceSession
from PIL import Image
from torch.nn import functional as F

import pestzoo
from benchmarks.accuracy.datasets import get_data_directory, load_split
from benchmarks.accuracy.offline_models import OFFLINE_MODELS
from benchmarks.result_files import ROOT, Row, read_results, write_results
from benchmarks.speed.timing import run_interleaved
from benchmarks.tables import format_table, update_page
from examples.predict_onnx import load_pixels

PAGE = ROOT / "docs/how-to/export.md"
SUITE = "exported"
ROUND_COUNT, CALLS_PER_ROUND = 7, 20
METRIC_TITLES = {
    "same": "Agreement with `predict`",
    "accuracy": "Accuracy",
    "unsure": "Abstains: in-distribution",
    "insects_unsure": "Abstains: insects",
}


def load_aliased_pixels(path: str | Path, resize: dict[str, Any]) -> np.ndarray:
    """Resize the image at `path` without antialiasing, as OpenCV and most phones do by default.

    Returns:
        uint8 pixels (H, W, 3), at the height and width in `resize`.
    """
    image = torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1).float()
    resized = F.interpolate(image[None], (resize["height"], resize["width"]), mode="bilinear")
    return resized[0].permute(1, 2, 0).round().byte().numpy()


def predict_images(
    session: InferenceSession, images: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class indices (N,) and abstention flags (N,) of `session` for N uint8 `images`."""
    outputs = [session.run(None, {"pixels": image[None]}) for image in images]
    probabilities, abstentions = map(np.concatenate, zip(*outputs, strict=True))
    return probabilities.argmax(axis=1), abstentions


@torch.inference_mode()
def measure_speedup(
    classifier: pestzoo.Classifier, session: InferenceSession, path: Path, resize: dict[str, Any]
) -> float:
    """Return PyTorch's forward time over ONNX Runtime's, as the median of several rounds.

    The batch holds only the image at `path`, and its preprocessing is not timed.
    """
    images, pixels = classifier.transform(Image.open(path))[None], load_pixels(path, resize)[None]

    def time_calls(forward: Callable[[], object]) -> float:
        forward()  # The warm-up call also lets the other runtime's threads go idle.
        start = time.perf_counter()
        for _ in range(CALLS_PER_ROUND):
            forward()
        return time.perf_counter() - start

    timers = {
        "torch": lambda: time_calls(lambda: classifier.model(images)),
        "onnx": lambda: time_calls(lambda: session.run(None, {"pixels": pixels})),
    }
    durations = run_interleaved(timers, ROUND_COUNT)
    return median(np.divide(durations["torch"], durations["onnx"]))


def measure_export(dataset: str, *, int8: bool) -> Row:
    """Export the offline model of `dataset`, quantized if `int8`, and return its result row."""
    model_name = OFFLINE_MODELS[dataset]
    classifier, records = pestzoo.load(model_name, device="cpu"), load_split(dataset, "test")
    paths = [record.path for record in records]
    insect_paths = [record.path for record in load_split("forest99", "test")]
    targets = [classifier.labels.index(record.label) for record in records]
    torch_indices = [classifier.labels.index(p.label) for p in classifier.predict(paths)]
    with tempfile.TemporaryDirectory() as directory:
        data = get_data_directory(dataset) if int8 else None
        export = pestzoo.export(model_name, Path(directory, "model.onnx"), int8=int8, data=data)
        metadata, model = json.loads(export.metadata_path.read_bytes()), export.path.read_bytes()
    session, resize = InferenceSession(model), metadata["resize"]

    row = {
        "model": model_name,
        "int8": metadata["int8"] or "",
        "megabytes": f"{len(model) / 1e6:.1f}",
        "speedup": f"{measure_speedup(classifier, session, paths[0], resize):.1f}",
    }
    for prefix, load in (("", load_pixels), ("aliased_", load_aliased_pixels)):
        indices, abstentions = predict_images(session, (load(path, resize) for path in paths))
        _, insect_abstentions = predict_images(session, (load(p, resize) for p in insect_paths))
        flags_by_metric = {
            "same": indices == torch_indices,
            "accuracy": indices == targets,
            "unsure": abstentions,
            "insects_unsure": insect_abstentions,
        }
        row |= {prefix + key: f"{100 * flags.mean():.1f}" for key, flags in flags_by_metric.items()}
    return row


def render_table(suite: str) -> str:
    """Render the recorded rows of `suite`, with the results without antialiasing in parentheses."""
    rows = [["Model", "int8", "MB", "Speedup", *METRIC_TITLES.values()]]
    for row in read_results(suite):
        metrics = [f"{row[key]} ({row[f'aliased_{key}']})" for key in METRIC_TITLES]
        rows.append([f"`{row['model']}`", row["int8"], row["megabytes"], row["speedup"], *metrics])
    return format_table(rows)


if __name__ == "__main__":
    results = [measure_export(name, int8=int8) for name in OFFLINE_MODELS for int8 in (False, True)]
    write_results(SUITE, results)
    update_page(PAGE, render_table)
