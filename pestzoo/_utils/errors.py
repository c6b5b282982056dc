"""Exceptions for errors that the user can fix, and helpers for their one-line messages."""

import difflib
import importlib.util
from collections.abc import Iterable

MAX_ERROR_SUMMARY_LENGTH = 240

# The top-level modules that each optional dependency group provides.
_EXTRA_MODULES = {
    "train": ("accelerate", "jinja2", "matplotlib", "openpyxl", "psutil", "sklearn"),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
}


class PestzooError(ValueError):
    """A problem with the data, an option or a checkpoint. The message names the cause."""


class PhotoError(PestzooError):
    """An image that cannot be read or decoded."""

    def detached(self) -> PhotoError:
        """Return a copy without the traceback, whose frames would keep the image in memory."""
        return PhotoError(str(self))


class DivergenceError(PestzooError):
    """A loss or a feature that is NaN or infinite."""


def require_extra(extra: str, feature_name: str) -> None:
    """Check that an optional dependency group is installed.

    Args:
        extra: The group's name: "train" or "onnx".
        feature_name: What needs the group, as the subject of the error message.

    Raises:
        PestzooError: A package of the group is missing.
    """
    if all(importlib.util.find_spec(module) for module in _EXTRA_MODULES[extra]):
        return
    message = (
        f"{feature_name} needs the [{extra}] extra: install pestzoo[{extra}], "
        f'for example with pip install ".[{extra}]" in a clone.'
    )
    if extra == "onnx":
        message += " Use Python 3.14, as ONNX Runtime has no build for 3.15."
    raise PestzooError(message)


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the candidate closest to `name`, or "" if none is close."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas, and append the number of omitted ones."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def summarize_error(error: object) -> str:
    """Return the message of `error` as one truncated line, or its type's name if it has none."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) > MAX_ERROR_SUMMARY_LENGTH:
        return f"{text[:MAX_ERROR_SUMMARY_LENGTH]}..."
    return text
