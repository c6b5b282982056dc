"""Plot what the papers' modules attend to: RGA's spatial gates, or FABM's stripe gains.

    python examples/attention_maps.py MODEL IMAGE OUTPUT.png

MODEL is a trained AM-MSFF or GHA-Net, such as am_msff_mnv3.beans. The modules are initialized as
the identity, so their effect is small after a short training run: check the color bars.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor, nn

import pestzoo
from pestzoo.layers import FABM, RGAS

PANEL_INCHES = 3.2


@torch.no_grad()
def compute_attention_factors(model: nn.Module, image: Tensor) -> dict[str, Tensor]:
    """Compute the factor by which each attention module multiplies each position of its input.

    Args:
        model: The model, in evaluation mode.
        image: A normalized image (3, H, W).

    Returns:
        A map (h, w) for each `RGAS` and `FABM` module of `model`, keyed by a title for its plot.
    """
    attention_maps = {}

    def record_map(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        (x,) = inputs
        if isinstance(module, FABM):
            gain, _ = module.rate(x)
            attention_maps[f"Stripes of {name}"] = gain[0, 0]
        else:
            # RGAS returns gate * x, so a projection of its output onto x recovers the gate.
            gate = (output * x).sum(dim=1) / x.square().sum(dim=1)
            attention_maps[f"Gates of {name}"] = gate[0]

    for name, module in model.named_modules():
        if isinstance(module, RGAS | FABM):
            module.register_forward_hook(partial(record_map, name))
    model(image[None])
    return attention_maps


def plot_attention_maps(image: Tensor, attention_maps: dict[str, Tensor]) -> Figure:
    """Plot the normalized `image` (3, H, W), and each of `attention_maps` as an overlay on it."""
    pixels = ((image - image.min()) / (image.max() - image.min())).permute(1, 2, 0).numpy()
    height, width = image.shape[1:]
    panel_count = len(attention_maps) + 1
    figure_size = (PANEL_INCHES * panel_count, PANEL_INCHES * height / width + 0.9)
    figure = Figure(figure_size, layout="constrained")
    input_axes, *map_axes = figure.subplots(1, panel_count, subplot_kw={"xticks": [], "yticks": []})
    input_axes.imshow(pixels)
    input_axes.set_title("Model input")
    for axes, (title, values) in zip(map_axes, attention_maps.items(), strict=True):
        axes.imshow(pixels.mean(axis=2), cmap="gray")
        extent = (0, width, height, 0)
        overlay = axes.imshow(values.numpy(), cmap="inferno", alpha=0.6, extent=extent)
        figure.colorbar(overlay, location="bottom", shrink=0.85).ax.locator_params(nbins=4)
        axes.set_title(title)
    return figure


def main(model_name: str, image_path: str, output_path: str) -> None:
    """Save the attention maps of `model_name` on `image_path` as the new file `output_path`."""
    classifier = pestzoo.load(model_name, device="cpu")
    image = classifier.transform(ImageOps.exif_transpose(Image.open(image_path)).convert("RGB"))
    attention_maps = compute_attention_factors(classifier.model, image)
    if not attention_maps:
        sys.exit(f"{model_name} has no RGA or FABM module. Use an AM-MSFF or GHA-Net model.")
    with Path(output_path).open("xb") as file:
        plot_attention_maps(image, attention_maps).savefig(file, format="png")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
