"""Facts about a model that timm's interface does not give, found by a trial forward pass."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.flop_counter import FlopCounterMode

from pestzoo._utils.devices import create_autocast

# The size of a covariance matrix grows with the square of the feature count.
MAX_OOD_FEATURES = 2048


@dataclass(frozen=True)
class ModelTrace:
    """What one forward pass shows of a model.

    Attributes:
        output_shape: The shape of the output for one image, or None if it is not a tensor.
        classifier: The linear layer with a bias whose output is the model's, if there is one.
        input_widths: The input feature count of each linear layer and convolution, after
            `subsample_features`, in the order of their last calls.
        spatial_layers: Those layers whose input is a feature map or a token sequence.
        flops: The floating-point operations for one image.
        has_unused_parameters: Whether any trainable parameter gets no gradient.
        supports_channels_last: Whether it runs in that memory format, which a `view` prevents.
    """

    output_shape: tuple[int, ...] | None
    classifier: nn.Linear | None
    input_widths: dict[nn.Module, int]
    spatial_layers: set[nn.Module]
    flops: float
    has_unused_parameters: bool
    supports_channels_last: bool


def trace_model(model: nn.Module, input_size: Sequence[int]) -> ModelTrace:
    """Trace `model`, which must be in evaluation mode, on inputs of `input_size` (C, H, W)."""
    # FlopCounterMode fails without gradients on a class token that is passed to a block.
    with torch.inference_mode(False), torch.enable_grad():
        images = create_dummy_batch(model, input_size)
        try:
            return _trace_forward(model, images.contiguous(memory_format=torch.channels_last))
        except RuntimeError:
            return _trace_forward(model, images)


def _trace_forward(model: Any, images: Tensor) -> ModelTrace:
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    head_modules = set((head if isinstance(head, nn.Module) else model).modules())
    input_widths: dict[nn.Module, int] = {}
    spatial_layers: set[nn.Module] = set()
    head_outputs: dict[nn.Linear, Tensor] = {}

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        input_widths.pop(layer, None)
        spatial_layers.discard(layer)
        if inputs and (pooled := pool_layer_input(layer, inputs[0])).shape[:-1] == (len(images),):
            input_widths[layer] = subsample_features(pooled).shape[1]
            if inputs[0].numel() > pooled.numel():
                spatial_layers.add(layer)
        if layer in head_modules and isinstance(layer, nn.Linear) and layer.bias is not None:
            head_outputs[layer] = output.clone()

    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    with register_thread_hooks(layers, record_call), FlopCounterMode(display=False) as counter:
        logits = model(images)
    is_tensor = isinstance(logits, Tensor)
    classifiers = [layer for layer, x in head_outputs.items() if is_tensor and x.equal(logits)]
    used = {getattr(node, "variable", None) for node in _collect_autograd_nodes(logits)}
    return ModelTrace(
        output_shape=tuple(logits.shape[1:]) if is_tensor else None,
        classifier=classifiers[-1] if classifiers else None,
        input_widths=input_widths,
        spatial_layers=spatial_layers,
        flops=counter.get_total_flops() / len(images),
        has_unused_parameters=any(p.requires_grad and p not in used for p in model.parameters()),
        supports_channels_last=not images.is_contiguous(),
    )


def find_last_map_module(model: nn.Module, images: Tensor) -> nn.Module | None:
    """Return the last module whose output for `images` is a feature map that the logits use."""
    outputs, logits = capture_outputs(model, model.modules(), images)
    nodes = _collect_autograd_nodes(logits)
    modules = [module for module, x in outputs.items() if is_feature_map(x) and x.grad_fn in nodes]
    return modules[-1] if modules else None


def capture_outputs(
    model: nn.Module, modules: Iterable[nn.Module], images: Tensor
) -> tuple[dict[nn.Module, Any], Tensor]:
    """Run `model` on `images` with gradients, and capture the outputs of `modules`.

    Returns:
        Each module's last output, in the order of those calls, and the model's output.
    """
    outputs: dict[nn.Module, Any] = {}

    def record_output(module: nn.Module, _: object, output: object) -> None:
        outputs.pop(module, None)
        outputs[module] = output

    with register_thread_hooks(modules, record_output):
        return outputs, model(images.clone().requires_grad_())


def supports_precision(precision: str, model: nn.Module, input_size: Sequence[int]) -> bool:
    """Return whether every operator of `model` runs under autocast to the dtype `precision`."""
    images = create_dummy_batch(model, input_size)
    try:
        with torch.no_grad(), create_autocast(images.device, precision):
            model(images)
    except RuntimeError:
        return False
    return True


def pool_layer_input(layer: nn.Module, x: Tensor) -> Tensor:
    """Average the input `x` of a linear layer or a convolution over its positions, to (B, D)."""
    if isinstance(layer, nn.Conv2d):
        return x.mean(dim=(-2, -1))
    return x.flatten(1, -2).mean(dim=1) if x.ndim > 2 else x


def subsample_features(features: Tensor) -> Tensor:
    """Keep every n-th of `features` (..., D), so that at most `MAX_OOD_FEATURES` remain."""
    return features[..., :: math.ceil(features.shape[-1] / MAX_OOD_FEATURES)]


def is_feature_map(output: object) -> bool:
    """Return whether `output` is a 4D tensor that is neither pooled nor a one-channel gate."""
    return isinstance(output, Tensor) and output.ndim == 4 and min(output.shape[1:]) > 1


def create_dummy_batch(model: nn.Module, input_size: Sequence[int]) -> Tensor:
    """Create a batch of two all-zero images of `input_size` on the device of `model`."""
    return torch.zeros(2, *input_size, device=next(model.parameters()).device)


@contextmanager
def register_thread_hooks(
    modules: Iterable[nn.Module], hook: Callable[..., None]
) -> Iterator[None]:
    """Register a forward `hook` on `modules` that ignores the calls of other threads."""
    thread_id = threading.get_ident()

    def call_hook(*arguments: object) -> None:
        if threading.get_ident() == thread_id:
            hook(*arguments)

    with ExitStack() as handles:
        for module in modules:
            handles.enter_context(module.register_forward_hook(call_hook))
        yield


def has_user_hooks(model: nn.Module) -> bool:
    """Return whether a hook or a patched `forward` from outside pestzoo can observe `model`."""
    hooks: list[object] = [
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
    ]
    for module in model.modules():
        hooks += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        # Accelerate patches the root's `forward`, from where no layer's activations are visible.
        if "forward" in vars(module) and module is not model:
            hooks.append(module.forward)
    return any(not str(getattr(hook, "__module__", "")).startswith("pestzoo.") for hook in hooks)


def _collect_autograd_nodes(output: object) -> set[Any]:
    nodes, pending = set(), [getattr(output, "grad_fn", None)]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return nodes
