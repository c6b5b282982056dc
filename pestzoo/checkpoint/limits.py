"""Range checks for the values in a checkpoint's config, made before a model is built from it."""

from collections.abc import Iterator, Mapping
from typing import Any

from pestzoo._utils.errors import summarize_error

MAX_INPUT_SIDE = 4096
MAX_CLASSES = 1_000_000
MIN_CROP_PCT, MAX_CROP_PCT = 0.25, 2
INTERPOLATIONS = ("bicubic", "bilinear", "box", "hamming", "lanczos", "nearest")


def validate_config_values(config: Mapping[str, Any]) -> None:
    """Check the input size, class count and preprocessing in a checkpoint's `config`.

    Raises:
        ValueError: A value has the wrong type or is out of range.
    """
    model_args = config.get("model_args") or {}
    sections = (
        config,  # timm's older configs have the preprocessing at the top level
        config.get("pretrained_cfg") or {},
        {"img_size": model_args.get("img_size")},
        {"img_size": (model_args.get("backbone_args") or {}).get("img_size")},
    )
    for section in sections:
        for key, is_valid, expected in _check_section(section):
            if section.get(key) is not None and not is_valid:
                actual = summarize_error(repr(section[key]))
                raise ValueError(f"its {key} must be {expected}, got {actual}.")


def _check_section(section: Mapping[str, Any]) -> Iterator[tuple[str, bool, str]]:
    """Yield each checked key, whether its value is valid, and a description of valid values."""
    size_limit = f"of at most {MAX_INPUT_SIDE} pixels"
    input_size = section.get("input_size")
    is_input_size = _are_in_range(input_size, 1, MAX_INPUT_SIDE, (3,), int)
    yield "input_size", is_input_size, f"a channel count, and a height and a width {size_limit}"

    is_valid = _are_in_range(section.get("img_size"), 1, MAX_INPUT_SIDE, (1, 2), int)
    yield "img_size", is_valid, f"one or two side lengths {size_limit}"

    is_valid = _are_in_range(section.get("num_classes"), 0, MAX_CLASSES, (1,), int)
    yield "num_classes", is_valid, f"from 0 to {MAX_CLASSES}"

    lengths = (1, section["input_size"][0] if is_input_size else 3)
    mean, std = section.get("mean"), section.get("std")
    is_valid = isinstance(mean, list) and _are_in_range(mean, -255, 255, lengths)
    yield "mean", is_valid, "a list of one number per channel"
    is_valid = isinstance(std, list) and _are_in_range(std, 1e-4, 255, lengths)
    yield "std", is_valid, "a list of one positive number per channel"

    crop_pct = section.get("crop_pct")
    is_valid = isinstance(crop_pct, int | float) and MIN_CROP_PCT <= crop_pct <= MAX_CROP_PCT
    yield "crop_pct", is_valid, f"from {MIN_CROP_PCT} to {MAX_CROP_PCT}"

    yield "crop_mode", isinstance(section.get("crop_mode"), str), "a string"

    is_valid = section.get("interpolation") in INTERPOLATIONS
    yield "interpolation", is_valid, f"one of {', '.join(INTERPOLATIONS)}"


def _are_in_range(
    value: object,
    minimum: float,
    maximum: float,
    lengths: tuple[int, ...],
    number_type: Any = int | float,
) -> bool:
    """Return whether `value` has one of `lengths` and is in range. A scalar has length 1."""
    numbers: list[Any] = value if isinstance(value, list) else [value]
    return len(numbers) in lengths and all(
        isinstance(number, number_type) and minimum <= number <= maximum for number in numbers
    )
