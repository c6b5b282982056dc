"""The batch size for inference."""

import math
from collections.abc import Sequence

import torch

# The feature maps of a batch with this many pixels stay in the CPU cache, and in memory that the
# allocator reuses.
CPU_BATCH_PIXELS = 4 * 224**2
DEFAULT_MAX_BATCH_SIZE = 16
# A larger batch would only delay the first result, which matters most for a stream of images.
MAX_CUDA_BATCH_SIZE, MAX_STREAM_BATCH_SIZE = 128, 32
# An upper bound on the float32 activations and the workspace for each pixel of the input.
CUDA_BYTES_PER_PIXEL = 2000


def select_batch_size(
    device: torch.device, input_size: Sequence[int], max_size: int = DEFAULT_MAX_BATCH_SIZE
) -> int:
    """Return the fastest inference batch size.

    Args:
        device: The model's device.
        input_size: The shape (C, H, W) of one input.
        max_size: The limit on a device other than a CUDA GPU, whose free memory is the limit.
    """
    pixel_count = math.prod(input_size[1:])
    if device.type == "cpu":
        return min(math.ceil(CPU_BATCH_PIXELS / pixel_count), max_size)
    if device.type != "cuda":
        return max_size
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    size = max(1, free_bytes // (CUDA_BYTES_PER_PIXEL * pixel_count))
    # A power of two stays the same when the free memory changes slightly.
    return min(2 ** (size.bit_length() - 1), MAX_CUDA_BATCH_SIZE)
