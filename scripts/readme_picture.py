"""Render docs/heatmaps.jpg for the README, with a model that is trained on drawn leaves.

python -m scripts.readme_picture
"""

import random
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import pestzoo
from benchmarks.result_files import ROOT
from examples.drawn_leaves import draw_leaf, draw_leaves
from examples.strangers import generate_ood_images

OUTPUT_PATH = ROOT / "docs/heatmaps.jpg"


def train_classifier() -> pestzoo.Classifier:
    """Train a linear probe on drawn leaves in a temporary directory, and load it."""
    with tempfile.TemporaryDirectory() as directory:
        leaves = draw_leaves(Path(directory, "leaves"), per_class=80)
        run = pestzoo.finetune(leaves, "am_msff_r18", out=Path(directory, "run"), recipe="probe")
        return pestzoo.load(run)


def create_panels(classifier: pestzoo.Classifier) -> list[tuple[Image.Image, str]]:
    """Classify two leaves and a diagram, and return the image and title of each panel.

    Each input is followed by its heatmap, unless `classifier` abstains on it.
    """
    leaves = [draw_leaf(label, random.Random(3)) for label in ("blight", "rust")]
    diagram = generate_ood_images()["diagram"][2].resize(leaves[0].size)
    panels = []
    for image in [*leaves, diagram]:
        (prediction,) = classifier.predict(image)
        if prediction.unsure:
            panels.append((image, "UNSURE"))
        else:
            panels.append((image, f"{prediction.label}, {prediction.confidence:.0%}"))
            panels.append((classifier.heatmap(image).image, "its heatmap"))
    return panels


def main() -> None:
    """Plot the panels in one row, and overwrite `OUTPUT_PATH`."""
    panels = create_panels(train_classifier())
    figure = Figure((2 * len(panels), 2.3), layout="constrained")
    for axes, (image, title) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.imshow(image)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(OUTPUT_PATH, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    main()
