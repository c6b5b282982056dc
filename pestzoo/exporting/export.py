"""`pestzoo.export`, which writes a model as an ONNX file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from pestzoo._utils.devices import disable_autocast
from pestzoo._utils.errors import PestzooError, require_extra
from pestzoo._utils.files import validate_output_path, write_new_files
from pestzoo._utils.logging import format_option, log_info
from pestzoo.checkpoint.sources import open_model
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.readers import Data
from pestzoo.data.records import Record
from pestzoo.exporting.graph import ExportModule, convert_to_onnx
from pestzoo.exporting.images import load_pixels, select_quantization_images
from pestzoo.exporting.metadata import create_metadata
from pestzoo.exporting.quantization import quantize_graph
from pestzoo.exporting.verification import verify_graph
from pestzoo.inference.backends.onnx_runtime import (
    PROBABILITIES,
    UNSURE,
    OnnxRuntimeBackend,
    disable_telemetry,
)
from pestzoo.inference.exported_model import MAX_MODEL_BYTES
from pestzoo.inference.module import InferenceModule

if TYPE_CHECKING:
    from onnx import ModelProto

# Verification and quantization hold a whole batch in memory.
MAX_BATCH_SIZE = 256


@dataclass(frozen=True)
class Export:
    """The result of `export`. It is path-like, and stands for the ONNX file.

    Attributes:
        path: The ONNX file.
        metadata_path: The JSON file beside it.
        int8_cost: With `int8`, the effect of quantization. `photos` is the number of images
            compared, `same_label` the fraction whose label is unchanged, and `float_unsure` and
            `int8_unsure` the abstention rates before and after. Labeled images add
            `float_accuracy` and `int8_accuracy`.
        summary: The same information as text.
    """

    path: Path
    metadata_path: Path
    int8_cost: dict[str, float] | None
    summary: str

    def __fspath__(self) -> str:
        return str(self.path)


@disable_autocast(torch.device("cpu"))
def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    int8: bool = False,
    data: Data | None = None,
    answer_share: float | None = None,
    target_accuracy: float | None = None,
    columns: Mapping[str, str] | None = None,
    class_depth: int | None = None,
    encoding: str | None = None,
) -> Export:
    """Write one ONNX file from uint8 pixels to `probabilities` and `unsure`, and a JSON file.

    Nothing is written unless ONNX Runtime agrees with PyTorch. It needs the `[onnx]` extra.

    Args:
        model: A run directory, a ready model such as "pests", or "hf-hub:org/name".
        out: The new ".onnx" file. The JSON file gets the same stem.
        batch_size: Fix the batch size, for converters that need it. By default it is dynamic.
        int8: Quantize the model to 8 bits. It needs `data`.
        data: Images to calibrate `int8` on and to measure its cost on: any layout of
            docs/how-to/data.md, or a flat directory without labels.
        answer_share: The coverage: the fraction of in-distribution images whose prediction is not
            `unsure`. By default 0.97, and 0.8 for "pests". The ready crop models default to
            stricter thresholds.
        target_accuracy: Instead of a coverage, the minimum accuracy of the predictions that are not
            unsure, such as 0.95. It selects the widest coverage that reached this on the
            validation images, allowing for their number.
        columns: A table's columns where they are ambiguous, such as `{"label": "Species"}`.
        class_depth: The number of directory levels that name a class: 2 for `crop/disease/`, and 1
            for `disease/date/`.
        encoding: The encoding of a label file that is not UTF-8, such as cp1252 or gbk.

    Returns:
        The paths of both files, and with `int8` the effect of quantization.

    Raises:
        PestzooError: An option is invalid, an output file exists, the model cannot be converted,
            or the result differs too much from PyTorch.
    """
    require_extra("onnx", "Export")
    disable_telemetry()
    _validate_options(out, batch_size, int8, data)
    path = validate_output_path(out)
    metadata_path = validate_output_path(Path(out).with_suffix(".json"))
    run_directory, checkpoint = open_model(model)
    preprocessing, calibration = Preprocessing(**checkpoint.preprocessing), checkpoint.calibration
    module = ExportModule(
        InferenceModule(checkpoint.model, preprocessing, calibration),
        calibration.select_thresholds(answer_share, target_accuracy),
    )
    if sum(tensor.nbytes for tensor in module.state_dict().values()) >= MAX_MODEL_BYTES:
        raise PestzooError("This model is larger than the 2 GB that one ONNX file can hold.")
    images = None
    if data is not None:
        labels = checkpoint.labels
        images = select_quantization_images(
            data, columns, class_depth, run_directory, labels, encoding
        )

    log_info("Converting the model, which can take a minute or two.")
    graph = convert_to_onnx(module, batch_size)
    verify_graph(graph, module)
    int8_tensors, cost, int8_summary = None, None, ""
    if images:
        log_info(f"Calibrating 8-bit quantization on {len(images.calibration_records)} images.")
        pixels = list(load_pixels(images.calibration_records, preprocessing))
        float_graph = graph
        graph, int8_tensors = quantize_graph(float_graph, pixels)
        cost = _measure_cost(
            float_graph, graph, images.evaluation_records, preprocessing, checkpoint.labels
        )
        int8_summary = f" Its {int8_tensors} have 8 bits. {_format_cost(cost, images.description)}"

    metadata = create_metadata(
        checkpoint, module.thresholds, answer_share, int8_tensors, batch_size, target_accuracy
    )
    graph.graph.output.pop()  # The OOD score is not an output of the file.
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    metadata_json = json.dumps(metadata, indent=2).encode()
    write_new_files({path: graph.SerializeToString(), metadata_path: metadata_json})
    summary = f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB) and {metadata_path}."
    return Export(path, metadata_path, cost, summary + int8_summary)


def _validate_options(
    out: str | os.PathLike[str], batch_size: int | None, int8: bool, data: Data | None
) -> None:
    if int8 != (data is not None):
        raise PestzooError(
            f"{format_option('int8')} and {format_option('data')} must be given together: "
            "quantization is calibrated on the data's images."
        )
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise PestzooError(f"batch_size must be from 1 to {MAX_BATCH_SIZE}, got {batch_size}.")
    if Path(out).suffix.lower() != ".onnx":
        raise PestzooError(
            f"{format_option('out')} must have the suffix .onnx, got {os.fspath(out)!r}."
        )


def _measure_cost(
    float_graph: ModelProto,
    int8_graph: ModelProto,
    records: Sequence[Record],
    preprocessing: Preprocessing,
    labels: Sequence[str],
) -> dict[str, float]:
    """Compare both graphs on `records`, and return `Export.int8_cost`."""
    targets, predictions = np.array([record.label for record in records]), {}
    cost: dict[str, float] = {"photos": len(records)}
    for precision, graph in (("float", float_graph), ("int8", int8_graph)):
        outputs = OnnxRuntimeBackend(graph).run(load_pixels(records, preprocessing))
        predictions[precision] = np.array(labels)[outputs[PROBABILITIES].argmax(axis=1)]
        cost[f"{precision}_unsure"] = float(outputs[UNSURE].mean())
        if records[0].label:
            cost[f"{precision}_accuracy"] = float(np.mean(predictions[precision] == targets))
    return cost | {"same_label": float(np.mean(predictions["float"] == predictions["int8"]))}


def _format_cost(cost: Mapping[str, float], image_description: str) -> str:
    accuracy = "there are no labels to give an accuracy"
    if "int8_accuracy" in cost:
        accuracy = f"accuracy went from {cost['float_accuracy']:.1%} to {cost['int8_accuracy']:.1%}"
    return (
        f"On {cost['photos']} {image_description}, {cost['same_label']:.1%} of the predictions "
        f"stayed the same, the unsure rate went from {cost['float_unsure']:.1%} to "
        f"{cost['int8_unsure']:.1%}, and {accuracy}."
    )
