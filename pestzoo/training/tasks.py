"""Training tasks: the forward pass and the loss, as one module that DDP can wrap."""

from typing import Any

import torch
from torch import Tensor, nn

from pestzoo._utils.compilation import compile_function
from pestzoo._utils.devices import create_autocast
from pestzoo.data.loader import MicroBatch

# After fine-tuning, logits = probe_logits + 0.5 * branch_logits.
BRANCH_LOGIT_WEIGHT = 0.5


class ClassificationTask(nn.Module):
    """Computes the loss of a model's logits.

    Args:
        model: The model that is trained.
        criterion: A module from logits (B, num_classes) and class indices (B,) to a scalar loss.
        precision: The name of the dtype for the model's forward pass. The loss is in float32.
        compile: Compile the forward pass and its backward pass with `torch.compile`.

    Attributes:
        auxiliary: A module that is trained with the model, and saved only to resume the run.
    """

    def __init__(
        self, model: nn.Module, criterion: nn.Module, precision: str, *, compile: bool = False
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.criterion = criterion
        self.auxiliary = nn.Module()
        self._precision = precision
        self._compiled_forward = compile_function(self.compute_outputs) if compile else None

    def load_targets(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return what `compute_loss` compares the outputs for `batch` with: its class indices."""
        return (batch.targets,)

    def forward(self, images: Tensor, *targets: Tensor) -> Tensor:
        """Return the scalar loss of normalized `images` (B, 3, H, W) and their `targets`."""
        with create_autocast(images.device, self._precision):
            outputs = (self._compiled_forward or self.compute_outputs)(images)
        return self.compute_loss([output.float() for output in outputs], targets)

    def compute_loss(self, outputs: list[Tensor], targets: tuple[Tensor, ...]) -> Tensor:
        """Return the mean loss of the heads, whose logits are `outputs`."""
        return torch.stack([self.criterion(logits, *targets) for logits in outputs]).mean()

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the logits (B, num_classes) of each head."""
        logits = self.model(images)
        return logits if isinstance(logits, tuple) else (logits,)


class SeparateHeadsTask(ClassificationTask):
    """Gives the probe and the branch of a `Branched` model a loss each.

    Their sum already fits the training images, so its loss would give the backbone no gradient.
    """

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        probe_logits, weighted_branch_logits = self.model.forward_heads(images)
        return probe_logits, weighted_branch_logits / BRANCH_LOGIT_WEIGHT
