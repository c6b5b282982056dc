"""Runtimes that execute a model, behind the interface `InferenceBackend` in `base`.

- `pytorch`: any PyTorch device, with float16 on a GPU.
- `onednn`: PyTorch on the CPU, with MLPs in oneDNN and bfloat16 where they are faster.
- `onnx_runtime`: an exported graph. `open_exported_model` creates it, as it has no checkpoint.

A new backend is a module beside these, with a subclass of `InferenceBackend` that `create_backend`
selects. `create_predictor` suffices for `predict`. Embeddings, heatmaps and `Classifier.model`
raise an error unless the backend implements their methods too.
"""

import torch

from pestzoo.checkpoint.format import Checkpoint
from pestzoo.inference.backends.base import InferenceBackend
from pestzoo.inference.backends.onednn import OneDnnBackend
from pestzoo.inference.backends.pytorch import PyTorchBackend
from pestzoo.uncertainty.thresholds import AbstentionThresholds


def create_backend(
    checkpoint: Checkpoint,
    thresholds: AbstentionThresholds,
    device: torch.device,
    *,
    is_model_shared: bool = True,
    compile: bool = False,
) -> InferenceBackend:
    """Create the fastest backend for a checkpoint.

    Args:
        checkpoint: The model with its preprocessing and calibration. The model moves to `device`.
        thresholds: The thresholds at which predictions are unsure.
        device: The device to run on.
        is_model_shared: Whether other code holds a reference to the model, and so may change its
            weights. If not, a backend can skip verifying its cached copies of them.
        compile: Use `torch.compile`, which on a CPU replaces oneDNN's MLPs.
    """
    if device.type == "cpu" and not compile:
        return OneDnnBackend(checkpoint, thresholds, device, is_model_shared=is_model_shared)
    return PyTorchBackend(checkpoint, thresholds, device, compile=compile)
