"""The computation that prediction and export share, from uint8 pixels to calibrated outputs."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pestzoo._utils.devices import create_autocast
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.models.features import capture_features, register_feature_hooks
from pestzoo.models.tracing import subsample_features
from pestzoo.uncertainty.calibration import Calibration
from pestzoo.uncertainty.ood import compute_ood_scores


class InferenceModule(nn.Module):
    """A model with its input normalization, temperature scaling and OOD score.

    Args:
        model: The classifier, in evaluation mode. It gets a hook on each layer that an OOD scorer
            reads.
        preprocessing: The model's preprocessing, of which this module applies the normalization.
        calibration: The model's temperature and OOD scorers.
    """

    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, calibration: Calibration
    ) -> None:
        super().__init__()
        self.model, self.preprocessing, self.calibration = model, preprocessing, calibration
        # Registered as submodules so that `to` moves them. `ModuleDict` rejects dots in its keys.
        self.ood_scorers = nn.ModuleList(calibration.ood_scorers.values())
        register_feature_hooks(map(model.get_submodule, calibration.layer_names))

    def forward(
        self,
        pixels: Tensor,
        memory_format: torch.memory_format = torch.contiguous_format,
        precision: str = "float32",
    ) -> tuple[Tensor, Tensor]:
        """Classify a batch.

        Args:
            pixels: RGB images (B, 3, H, W) from 0 to 255, as `Preprocessing.resize` returns them.
            memory_format: The memory format of the model's input.
            precision: The name of the dtype that the model computes in. The rest is in float32.

        Returns:
            The logits (B, C) after temperature scaling, and the OOD scores (B,).
        """
        images = self.preprocessing.normalize(pixels).contiguous(memory_format=memory_format)
        # Entering a disabled autocast would add its nodes to an exported graph.
        is_float32 = precision == "float32"
        autocast = nullcontext() if is_float32 else create_autocast(images.device, precision)
        with capture_features() as layer_inputs, autocast:
            logits = self.model(images).float()
        features = {
            name: subsample_features(layer_inputs[self.model.get_submodule(name)])
            for name in self.calibration.layer_names
        }
        scorers: dict[str, Any] = dict(
            zip(self.calibration.ood_scorers, self.ood_scorers, strict=True)
        )
        return logits / self.calibration.temperature, compute_ood_scores(scorers, features, logits)
