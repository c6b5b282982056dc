"""The CPU backend, which runs MLPs in oneDNN on x86 without modifying the model.

ConvNeXt and the transformers spend most of their time in timm's `Mlp`. docs/reference/speed.md has
the measurements. This is the only module that calls torch's private oneDNN operators. If one of
them is missing, the model runs in plain PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from timm.layers import GELU, Mlp
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pestzoo._utils.devices import get_fastest_precision
from pestzoo.checkpoint.format import Checkpoint
from pestzoo.inference.backends.pytorch import PyTorchBackend
from pestzoo.models.tracing import has_user_hooks
from pestzoo.uncertainty.thresholds import AbstentionThresholds

REQUIRED_OPERATORS = (
    "_convolution_pointwise",
    "_reorder_convolution_weight",
    "_is_mkldnn_bf16_supported",
)
# With fewer weights in a layer or rows in its input, the overhead of oneDNN exceeds the gain.
MIN_WEIGHT_COUNT = 2**15
MIN_ROW_COUNT = 32
# The padding, stride, dilation and groups with which a 1×1 convolution is a matrix product.
_POINTWISE_ARGUMENTS = ([0, 0], [1, 1], [1, 1], 1)


class OneDnnBackend(PyTorchBackend):
    """The PyTorch backend with MLPs in oneDNN, and in bfloat16 on a CPU that supports it.

    Args:
        checkpoint: The model with its preprocessing and calibration.
        thresholds: The thresholds at which predictions are unsure.
        device: The CPU device.
        is_model_shared: Whether other code holds a reference to the model. If not, cached weights
            are not verified until `get_model` is called.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        thresholds: AbstentionThresholds,
        device: torch.device,
        *,
        is_model_shared: bool = True,
    ) -> None:
        super().__init__(checkpoint, thresholds, device)
        self._mlps.verifies_weights = is_model_shared

    def get_model(self) -> nn.Module:
        """Return the model, and verify the cached weights in every later forward pass."""
        self._mlps.verifies_weights = True
        return super().get_model()

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        """Return the embeddings (B, D) of `pixels` (B, 3, H, W), with the MLPs in oneDNN."""
        with self._enable_onednn():
            return super().compute_embeddings(pixels)

    def compute_attribution(self, pixels: Tensor, class_index: int) -> Tensor:
        """Return the Grad-CAM map (h, w), with oneDNN for the layers that need no gradient."""
        with self._enable_onednn():
            return super().compute_attribution(pixels, class_index)

    def _bind_model(self) -> None:
        super()._bind_model()
        self._mlps = OneDnnMlps(self._model)

    def _enable_onednn(self, *, bfloat16: bool = False) -> AbstractContextManager[Any]:
        self._rebind_if_changed()
        return self._mlps.enable(bfloat16=bfloat16)

    def _select_precision(self) -> str:
        return get_fastest_precision(self.device) if self._mlps else "float32"

    def _forward(self, pixels: Tensor, precision: str = "float32") -> tuple[Tensor, Tensor]:
        with self._mlps.enable(bfloat16=precision == "bfloat16"):  # The rest stays in float32.
            return super()._forward(pixels)

    def _should_use_channels_last(self, batch_size: int, precision: str) -> bool:
        return super()._should_use_channels_last(batch_size, precision) or bool(self._mlps)


class _CachedKernel(NamedTuple):
    """A weight in oneDNN's layout, which is specific to an input shape and a thread count."""

    layout_key: tuple[list[int], int]
    checksum: Tensor
    kernel: Tensor


class OneDnnMlps:
    """Runs a model's MLPs in oneDNN, from a cached copy of their weights in its layout.

    It follows later changes to the model. It is false while no layer can be accelerated.

    Attributes:
        verifies_weights: Compare each weight with its cached copy in every forward pass. Only
            the holder of the sole reference to the model may clear it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self.verifies_weights = model, True
        self._kernels: dict[tuple[Tensor, torch.dtype], _CachedKernel] = {}

    def __bool__(self) -> bool:
        return bool(self.find_layers())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernels": {}}  # oneDNN's tensors can be neither copied nor pickled.

    def find_layers(self) -> dict[Tensor, bool]:
        """Return the weight of each layer to accelerate, and whether a GELU follows the layer."""
        if not _is_onednn_available():
            return {}
        if has_user_hooks(self._model):
            self.verifies_weights = True  # A global hook gets references to the modules.
            return {}
        mlps: Any = filter(_is_plain_mlp, self._model.modules())
        return {layer.weight: layer is mlp.fc1 for mlp in mlps for layer in (mlp.fc1, mlp.fc2)}

    def enable(self, *, bfloat16: bool = False) -> AbstractContextManager[Any]:
        """Return a context in which this thread runs the MLPs in oneDNN, unless gradients are on.

        Args:
            bfloat16: Compute the matrix products in bfloat16.
        """
        layers = self.find_layers()
        # Drop the kernels of replaced weights. Another thread may be adding entries.
        self._kernels = {key: x for key, x in self._kernels.copy().items() if key[0] in layers}
        return _OneDnnMode(self, layers, bfloat16) if layers else nullcontext()

    def apply_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *, has_gelu: bool, bfloat16: bool
    ) -> Tensor:
        """Return `F.linear(x, weight, bias)`, followed by a GELU if `has_gelu`.

        With `bfloat16`, a GELU's output stays in that dtype, because the next layer takes it.
        """
        is_emulated = bfloat16 and not _has_native_bfloat16()
        if x.ndim < 3 or x.numel() < MIN_ROW_COUNT * x.shape[-1] or is_emulated:
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16, cache_enabled=False):
                y = F.linear(x, weight, bias)
            return F.gelu(y) if has_gelu else y.to(weight.dtype)
        # As a 1×1 convolution the product runs in oneDNN, which on AMD is up to twice MKL's speed.
        dtype = torch.bfloat16 if bfloat16 else weight.dtype
        maps = x.to(dtype).reshape(len(x), -1, *x.shape[-2:]).permute(0, 3, 1, 2)
        activation: Any = ("gelu", [], "none") if has_gelu else ("none", [], "")
        kernel, bias = self._get_kernel(weight, maps), None if bias is None else bias.to(dtype)
        y = torch.ops.mkldnn._convolution_pointwise(
            maps, kernel, bias, *_POINTWISE_ARGUMENTS, *activation
        )
        y = y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
        return y if has_gelu else y.to(weight.dtype)

    def _get_kernel(self, weight: Tensor, maps: Tensor) -> Tensor:
        """Return `weight` in oneDNN's layout for `maps`. Other layouts are several times slower."""
        shape, cached = list(maps.shape), self._kernels.get((weight, maps.dtype))
        layout_key = (shape, torch.get_num_threads())
        # A write through `.data` or NumPy changes no version counter, so compare the values.
        if (
            cached is None
            or cached.layout_key != layout_key
            or (self.verifies_weights and not cached.checksum.equal(_compute_checksum(weight)))
        ):
            dense = weight.detach()[:, :, None, None].to(maps.dtype)
            kernel = torch.ops.mkldnn._reorder_convolution_weight(
                dense.contiguous(memory_format=torch.channels_last), *_POINTWISE_ARGUMENTS, shape
            )
            cached = _CachedKernel(layout_key, _compute_checksum(weight), kernel)
            self._kernels[weight, maps.dtype] = cached
        return cached.kernel


def _is_onednn_available() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in REQUIRED_OPERATORS)
    )


def _has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions that oneDNN uses.

    oneDNN also emulates bfloat16 on AVX-512, but then miscomputes some shapes, such as 1×5.
    """
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _compute_checksum(weight: Tensor) -> Tensor:
    return weight.mv(_get_checksum_vector(weight.shape[1]))


@cache
def _get_checksum_vector(length: int) -> Tensor:
    """Return distinct nonzero factors, so that reordering a row also changes its checksum."""
    return torch.arange(length, dtype=torch.float32, device="cpu").sin() + 2


def _is_plain_mlp(mlp: Any) -> bool:
    if type(mlp) is not Mlp or type(mlp.norm) is not nn.Identity:
        return False
    has_gelu = type(mlp.act) in (GELU, nn.GELU) and getattr(mlp.act, "approximate", "") != "tanh"
    has_plain_layers = all(
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and (layer.weight.is_cpu and layer.weight.dtype == torch.float32)
        for layer in (mlp.fc1, mlp.fc2)
    )
    return has_gelu and has_plain_layers and mlp.fc1.weight.numel() >= MIN_WEIGHT_COUNT


class _OneDnnMode(TorchFunctionMode):
    """Redirects `F.linear` in this thread only, so that other threads can compute gradients."""

    def __init__(self, mlps: OneDnnMlps, layers: Mapping[Tensor, bool], bfloat16: bool) -> None:
        self._mlps, self._layers, self._bfloat16 = mlps, layers, bfloat16
        # The last operation's output and arguments, if it included the GELU that should follow.
        self._fused_call: tuple[Tensor, Sequence[Any]] | None = None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if self._fused_call:
            (output, linear_args), self._fused_call = self._fused_call, None
            is_gelu = function is F.gelu and (kwargs or {}).get("approximate") != "tanh"
            if is_gelu and args and args[0] is output:
                return output
            # The weight was used outside its MLP, as a tied weight is. Undo the fused GELU.
            output.copy_(F.linear(*linear_args))
        is_accelerated = function is F.linear and len(args) == 3 and args[1] in self._layers
        if is_accelerated and not torch.is_grad_enabled():
            has_gelu = self._layers[args[1]]
            output = self._mlps.apply_linear(*args, has_gelu=has_gelu, bfloat16=self._bfloat16)
            self._fused_call = (output, args) if has_gelu else None
            return output
        return function(*args, **kwargs or {})
