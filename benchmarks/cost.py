"""Count the multiply-accumulates of am_msff_r50 and of its naive implementation.

python -m benchmarks.cost
"""

import sys

import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.naive_layers import convert_to_naive_layers

INPUT_SIZE = 256
MAX_GMAC = 13


def count_gmac(model: nn.Module, input_size: int) -> float:
    """Count the billions of multiply-accumulates (GMAC) in the forward pass of one image.

    Args:
        model: A model on the meta device.
        input_size: The height and width of the image.
    """
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, 3, input_size, input_size, device="meta"))
    return counter.get_total_flops() / 2e9


def main() -> None:
    """Print both counts, and exit with an error if am_msff_r50 exceeds `MAX_GMAC`."""
    model = timm.create_model("am_msff_r50", device="meta")
    gmac = count_gmac(model, INPUT_SIZE)
    naive_gmac = count_gmac(convert_to_naive_layers(model), INPUT_SIZE)
    print(f"am_msff_r50: {gmac:.2f} GMAC; naive implementation: {naive_gmac:.2f} GMAC")
    if gmac > MAX_GMAC:
        sys.exit(f"am_msff_r50 needs {gmac:.2f} GMAC, which exceeds MAX_GMAC={MAX_GMAC}.")


if __name__ == "__main__":
    main()
