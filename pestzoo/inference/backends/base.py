"""The interface between `Classifier` and a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from pestzoo._utils.errors import PestzooError


class BatchOutput(NamedTuple):
    """A backend's predictions for one batch, on the CPU.

    Attributes:
        probabilities: The calibrated probabilities (B, K) of the requested classes, which sum to 1.
        unsure: A mask (B,) of the abstentions. They are decided among all of the model's classes,
            and include every image whose best class was not requested.
        is_ood: A mask (B,) of the abstentions that the OOD score caused.
    """

    probabilities: Tensor
    unsure: Tensor
    is_ood: Tensor


type BatchPredictor = Callable[[Tensor], BatchOutput]
# From uint8 pixels (B, 3, H, W) to calibrated logits (B, C) and OOD scores (B,) on the CPU.
type Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


class InferenceBackend(ABC):
    """A runtime that classifies batches of uint8 RGB pixels (B, 3, H, W), given on the CPU.

    A subclass must implement `create_predictor`, which needs only a model's outputs. The other
    methods need its internals, and raise `PestzooError` unless they are overridden.
    """

    @abstractmethod
    def create_predictor(self, class_indices: list[int]) -> BatchPredictor:
        """Create a function that classifies the batches of one `predict` call, in order.

        The function may keep state between batches. Each thread creates its own.

        Args:
            class_indices: The classes to return probabilities for, in ascending order.
        """

    @property
    def fixed_batch_size(self) -> int | None:
        """The size to which the runtime pads each batch, or None if it takes any."""
        return None

    def get_model(self) -> nn.Module:
        """Return the PyTorch model, which the caller may then modify."""
        raise self._create_unsupported_error("a PyTorch model")

    def set_model(self, model: nn.Module) -> None:
        """Replace the PyTorch model with `model`, which must have the same OOD layers."""
        raise self._create_unsupported_error("a PyTorch model")

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        """Return the classifier's float32 input (B, D) for `pixels` (B, 3, H, W), on the CPU."""
        raise self._create_unsupported_error("embeddings")

    @property
    def supports_attribution(self) -> bool:
        """Whether `compute_attribution` is available."""
        return False

    def require_attribution(self) -> None:
        """Raise a `PestzooError` that gives the cause, unless `supports_attribution`."""
        raise self._create_unsupported_error("heatmaps")

    def compute_attribution(self, pixels: Tensor, class_index: int) -> Tensor:
        """Return a map (h, w) from 0 to 1 of the evidence for a class in `pixels` (3, H, W)."""
        raise self._create_unsupported_error("heatmaps")

    def _create_unsupported_error(self, feature: str) -> PestzooError:
        return PestzooError(
            f"An ONNX file does not provide {feature}. Load the checkpoint instead."
        )


def find_excluded_predictions(scores: Tensor, class_indices: list[int]) -> Tensor:
    """Return a mask (B,) of the rows of `scores` (B, C) whose maximum is not in `class_indices`."""
    return scores[:, class_indices].amax(dim=1) < scores.amax(dim=1)
