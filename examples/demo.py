"""Fine-tune, evaluate and predict with the command line, in about three minutes on two cores.

    python examples/demo.py [DIRECTORY]

DIRECTORY has one subdirectory of images per class. Without it, the demo draws synthetic leaves.
"""

import csv
import shlex
import sys
from pathlib import Path

from drawn_leaves import draw_leaves

import pestzoo.cli
from pestzoo.data.readers import read_layout

RUN_DIRECTORY = Path("runs/demo")
PREDICTIONS_PATH = Path("runs/demo-predictions.csv")
# The number of images, summed over all epochs, that two cores train on in about 150 seconds.
IMAGE_BUDGET = 3200
MAX_EPOCHS = 8
MAX_PREDICTIONS = 5


def run_command(*arguments: object) -> None:
    """Print and run `pestzoo ARGUMENTS`, and exit with its status if it fails."""
    argv = [str(argument) for argument in arguments]
    print(f"\n$ pestzoo {shlex.join(argv)}", flush=True)
    if exit_status := pestzoo.cli.main(argv):
        sys.exit(exit_status)


def select_training_options(data: Path) -> list[object]:
    """Return options for `pestzoo train` that fit the time budget and hold out test images."""
    splits = [record.split or "train" for record in read_layout(data).records]
    train_count = splits.count("train")
    if train_count > IMAGE_BUDGET:
        print(f"One epoch of {train_count} images will take longer than the usual three minutes.")
    epochs = max(1, min(MAX_EPOCHS, round(IMAGE_BUDGET / max(1, train_count))))
    # am_msff_r18 trains faster than the default model.
    options = ["--model", "am_msff_r18", "--epochs", epochs, "--img-size", 128]
    return options if "test" in splits else [*options, "--test-fraction", 0.15]


def run_demo(data: Path) -> None:
    """Train on `data`, evaluate on its test split, and classify one test image per class."""
    options = select_training_options(data)
    run_command("train", data, "--out", RUN_DIRECTORY, "--overwrite", *options)

    PREDICTIONS_PATH.unlink(missing_ok=True)  # `eval` never overwrites a file.
    run_command("eval", RUN_DIRECTORY, data, "--predictions", PREDICTIONS_PATH)

    with PREDICTIONS_PATH.open(encoding="utf-8-sig", newline="") as file:
        path_by_label = {row["true_label"]: row["path"] for row in csv.DictReader(file)}
    run_command("predict", RUN_DIRECTORY, *list(path_by_label.values())[:MAX_PREDICTIONS])


def main(arguments: list[str]) -> None:
    """Run the demo on the directory `arguments[0]`, or on synthetic leaves if there is none."""
    if arguments:
        run_demo(Path(arguments[0]).expanduser())
    else:
        print("These leaves are drawn, not photographed: the scores do not apply to real crops.")
        print("For real images, run: make demo DATA=DIRECTORY")
        run_demo(draw_leaves(Path("runs/drawn-leaves"), per_class=80))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except pestzoo.PestzooError as error:
        sys.exit(f"pestzoo: {error}")
