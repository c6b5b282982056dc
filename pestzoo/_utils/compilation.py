"""`torch.compile`, with a one-line error if the machine cannot compile."""

from collections.abc import Callable

import torch

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option


def compile_function[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` compiled. Compilation happens in its first call with each input shape."""
    compiled = torch.compile(function)

    def call_compiled(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return compiled(*args, **kwargs)
        except RuntimeError as error:
            # torch does not export the compiler's exception types.
            if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise
            raise PestzooError(
                f"torch.compile failed: {summarize_error(error)}. It needs a C++ compiler, and "
                f"Triton on a GPU. Omit {format_option('compile', True)}."
            ) from error

    return call_compiled
