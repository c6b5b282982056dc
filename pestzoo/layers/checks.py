"""Validation of a layer's input."""

from collections.abc import Iterable, Mapping, Sequence

from timm.layers import register_notrace_function
from torch import Tensor


@register_notrace_function
def validate_channels(
    x: object, channels: int, layer_name: str, channels_last: bool = False
) -> Tensor:
    """Return `x` if it is one feature map with the expected channel count.

    Args:
        x: The layer's input.
        channels: The expected channel count, or 0 for any.
        layer_name: The layer's name in the error message.
        channels_last: Expect (B, H, W, C) instead of (B, C, H, W).

    Raises:
        ValueError: `x` has another type or shape.
    """
    hint = ""
    if isinstance(x, Tensor):
        if x.dim() == 4 and (not channels or x.shape[3 if channels_last else 1] == channels):
            return x
        if x.dim() == 4 and x.shape[3] == channels:
            hint = " It looks channels-last, as Swin's maps are: pass x.permute(0, 3, 1, 2)."
    elif isinstance(x, tuple) and len(x) == 2:
        hint = (
            " FABM returns two maps: call part, suppressed = fabm(x), "
            f"and pass one to {layer_name}."
        )
    channel_axis = channels or "C"
    expected = f"(B, H, W, {channel_axis})" if channels_last else f"(B, {channel_axis}, H, W)"
    raise ValueError(f"{layer_name} takes {expected}, got {_describe_input(x)}.{hint}")


@register_notrace_function
def validate_map_count(maps: object, map_count: int, layer_name: str) -> Sequence[Tensor]:
    """Return the items of `maps` if it is an iterable of the expected length.

    Args:
        maps: The layer's input.
        map_count: The expected number of feature maps.
        layer_name: The layer's name in the error message.

    Raises:
        ValueError: `maps` has another type or length.
    """
    if isinstance(maps, Iterable) and not isinstance(maps, Tensor | Mapping | tuple):
        maps = list(maps)
    if not isinstance(maps, list | tuple) or len(maps) != map_count:
        raise ValueError(
            f"{layer_name} takes a list of {map_count} feature maps, finest first, "
            f"got {_describe_input(maps)}."
        )
    return maps


def _describe_input(x: object) -> str:
    if isinstance(x, Tensor):
        return str(list(x.shape))
    return f"a {type(x).__name__} of {len(x)}" if isinstance(x, list | tuple) else type(x).__name__
