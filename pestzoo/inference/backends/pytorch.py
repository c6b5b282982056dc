"""The backend for any PyTorch device."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from pestzoo._utils.compilation import compile_function
from pestzoo._utils.devices import (
    copy_to_device,
    disable_autocast,
    get_fastest_precision,
    is_channels_last_faster,
    translate_out_of_memory,
)
from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option
from pestzoo.checkpoint.format import Checkpoint
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.inference.backends.base import (
    BatchOutput,
    BatchPredictor,
    Forward,
    InferenceBackend,
    find_excluded_predictions,
)
from pestzoo.inference.backends.float32_fallback import Float32Fallback
from pestzoo.inference.gradcam import NO_FEATURE_MAP_MESSAGE, compute_grad_cam
from pestzoo.inference.module import InferenceModule
from pestzoo.models.adapters import create_adapter
from pestzoo.models.tracing import has_user_hooks, supports_precision
from pestzoo.uncertainty.thresholds import AbstentionThresholds


class PyTorchBackend(InferenceBackend):
    """Runs an `InferenceModule`, and follows changes to the model's modules.

    A GPU with tensor cores predicts in float16, whose rounding error is an eighth of bfloat16's,
    and repeats in float32 the images that are near a decision boundary.

    Args:
        checkpoint: The model with its preprocessing and calibration. The model moves to `device`.
        thresholds: The thresholds at which predictions are unsure.
        device: The device to run on.
        compile: Compile the forward pass of `predict` with `torch.compile`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        thresholds: AbstentionThresholds,
        device: torch.device,
        *,
        compile: bool = False,
    ) -> None:
        self.thresholds, self.device, self._compile = thresholds, device, compile
        self._model, self._calibration = checkpoint.model, checkpoint.calibration
        self._preprocessing = Preprocessing(**checkpoint.preprocessing)
        self._supports_channels_last = True
        self._bound_modules: list[nn.Module] = []
        self._rebind_if_changed()

    def create_predictor(self, class_indices: list[int]) -> BatchPredictor:
        """Create a function from a batch to its predictions among `class_indices`."""
        forward = self._create_forward(class_indices)

        def predict_batch(pixels: Tensor) -> BatchOutput:
            self._rebind_if_changed()
            with torch.inference_mode(), disable_autocast(self.device):
                logits, ood_scores = forward(pixels)
                # The thresholds apply to all classes, so that excluding some cannot raise the
                # confidence above its threshold.
                is_low, is_ood = self.thresholds.find_rejections(logits.softmax(dim=1), ood_scores)
                unsure = is_low | is_ood | find_excluded_predictions(logits, class_indices)
                return BatchOutput(logits[:, class_indices].softmax(dim=1), unsure, is_ood)

        return predict_batch

    def get_model(self) -> nn.Module:
        """Return the model. Later calls follow changes to its weights, modules and hooks."""
        return self._model

    def set_model(self, model: nn.Module) -> None:
        """Replace the model with `model`, which must have the same OOD layers."""
        self._model = model

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        """Return the classifier's float32 input (B, D) for `pixels` (B, 3, H, W), on the CPU."""

        def embed_batch(batch: Tensor, memory_format: torch.memory_format) -> Tensor:
            images = self._preprocessing.normalize(batch).contiguous(memory_format=memory_format)
            return self._adapter.compute_embeddings(images)

        self._rebind_if_changed()
        with torch.inference_mode(), disable_autocast(self.device), _translate_out_of_memory():
            return self._run(embed_batch, pixels, "float32").float().cpu()

    @property
    def supports_attribution(self) -> bool:
        """Whether the model ends in a feature map."""
        self._rebind_if_changed()
        return self._adapter.has_feature_map

    def require_attribution(self) -> None:
        """Raise a `PestzooError` unless the model ends in a feature map."""
        if not self.supports_attribution:
            raise PestzooError(NO_FEATURE_MAP_MESSAGE)

    def compute_attribution(self, pixels: Tensor, class_index: int) -> Tensor:
        """Return the Grad-CAM map (h, w) of `class_index` for one image `pixels` (3, H, W)."""
        self._rebind_if_changed()
        with _translate_out_of_memory():
            (image,) = self._preprocessing.normalize(pixels[None].to(self.device))
            return compute_grad_cam(self._adapter, image, class_index)

    def _rebind_if_changed(self) -> None:
        if (modules := list(self._model.modules())) != self._bound_modules:
            self._bind_model()
            self._bound_modules = modules

    def _bind_model(self) -> None:
        """Create the objects that hold references to the model's modules."""
        with torch.inference_mode(False), _translate_out_of_memory():
            module = InferenceModule(self._model, self._preprocessing, self._calibration)
            self._module = module.to(self.device)
        self._adapter = create_adapter(self._model, self._preprocessing.input_size)
        self._supports_float16: bool | None = None
        self._compiled_module = compile_function(self._module) if self._compile else None

    def _select_precision(self) -> str:
        """Return the precision of all but the initial and the repeated images of a call."""
        is_enabled = self.device.type == "cuda" and os.environ.get("PESTZOO_GPU_FP16") != "0"
        has_tensor_cores = is_enabled and get_fastest_precision(self.device) != "float32"
        return "float16" if has_tensor_cores else "float32"

    def _check_float16_support(self) -> bool:
        if self._supports_float16 is None:
            input_size = self._preprocessing.input_size
            self._supports_float16 = supports_precision("float16", self._model, input_size)
        return self._supports_float16

    def _create_forward(self, class_indices: list[int]) -> Forward:
        """Create the forward function of one `predict` call."""
        self._rebind_if_changed()
        # A user's hook must see each image once.
        if (precision := self._select_precision()) == "float32" or has_user_hooks(self._model):
            return self._forward
        forward_half = partial(self._forward, precision=precision)
        return Float32Fallback(self._forward, forward_half, self.thresholds, class_indices)

    def _forward(self, pixels: Tensor, precision: str = "float32") -> tuple[Tensor, Tensor]:
        module = self._compiled_module or self._module
        try:
            with _translate_out_of_memory():
                if precision == "float16" and not self._check_float16_support():
                    precision = "float32"
                outputs = self._run(partial(module, precision=precision), pixels, precision)
                logits, ood_scores = (x.cpu() for x in outputs)
        except (AssertionError, RuntimeError) as error:  # timm asserts a transformer's input size.
            raise PestzooError(
                f"The model fails on its input size {self._preprocessing.input_size}: "
                f"{summarize_error(error)}"
            ) from error
        # JSON cannot hold NaN. A logit of −∞ is valid: it gives its class the probability 0.
        if precision == "float32" and not logits.amax(dim=1).isfinite().all():
            raise PestzooError("The model's logits are not finite, so its weights are damaged.")
        return logits, ood_scores

    def _run[T](
        self, function: Callable[[Tensor, torch.memory_format], T], pixels: Tensor, precision: str
    ) -> T:
        """Call `function` with `pixels` on the device, and the fastest working memory format."""
        pixels = copy_to_device(pixels, self.device)
        if self._supports_channels_last and self._should_use_channels_last(len(pixels), precision):
            try:
                return function(pixels, torch.channels_last)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # The model flattens a feature map with `view`.
                self._supports_channels_last = False
        return function(pixels, torch.contiguous_format)

    def _should_use_channels_last(self, batch_size: int, precision: str) -> bool:
        # It does not speed up a single image.
        return batch_size > 1 and is_channels_last_faster(self.device.type, precision)


def _translate_out_of_memory() -> AbstractContextManager[None]:
    return translate_out_of_memory(
        f"Pass {format_option('device', 'cpu')}, or in Python a smaller batch_size."
    )
