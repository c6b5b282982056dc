"""Print an exported model's outputs for a file of uint8 pixels, as JSON.

python run_model.py PACKAGE MODEL.onnx PIXELS.bin BATCH HEIGHT WIDTH
"""

import json
import os
import sys

import numpy as np

OUTPUT_NAMES = ["probabilities", "unsure"]


def run_openvino(model_path, pixels):
    os.environ["CI"] = "true"  # This turns off the telemetry that the import would send.
    import openvino

    model = openvino.Core().compile_model(model_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    outputs = model(pixels)
    return [outputs[name] for name in OUTPUT_NAMES]


def run_opencv(model_path, pixels):
    import cv2

    network = cv2.dnn.readNetFromONNX(model_path)
    network.setInput(pixels)
    return network.forward(OUTPUT_NAMES)


if __name__ == "__main__":
    package, model_path, pixels_path, *sizes = sys.argv[1:]
    pixels = np.fromfile(pixels_path, np.uint8).reshape(*map(int, sizes), 3)
    outputs = {"openvino": run_openvino, "opencv": run_opencv}[package](model_path, pixels)
    print(json.dumps([output.tolist() for output in outputs]))
