"""Train with a paper's recipe on one of its datasets, and compare with the published accuracy.

    python examples/reproduce.py am-msff ip102 DIRECTORY
    python examples/reproduce.py am-msff d0 DIRECTORY
    python examples/reproduce.py gha-net ip102 DIRECTORY
    python examples/reproduce.py gha-net cassava DIRECTORY
    python examples/reproduce.py gha-net ai-challenger DIRECTORY

DIRECTORY holds the dataset as its authors released it. A full run takes hours to days on a GPU.
These commands have been run only on a few synthetic images in each dataset's layout, never on the
full datasets.
"""

import argparse
import sys
from typing import Any

import pestzoo

DEFAULT_MODELS = {"am-msff": "am_msff_r50", "gha-net": "gha_net_csp50"}
# Top-1 accuracy in percent, by paper, dataset and model. The papers report single runs.
PUBLISHED_ACCURACIES = {
    ("am-msff", "ip102"): {"am_msff_r50": 72.64},
    ("am-msff", "d0"): {"am_msff_r50": 99.05},
    ("gha-net", "ip102"): {"gha_net_csp50": 57.1, "gha_net_r50": 56.9},
    ("gha-net", "cassava"): {"gha_net_csp50": 97.4, "gha_net_r50": 96.1},
    ("gha-net", "ai-challenger"): {"gha_net_csp50": 96.4, "gha_net_r50": 96.0},
}
DATASET_OPTIONS: dict[str, dict[str, Any]] = {
    "d0": {"batch_size": 32, "val_fraction": 0.09, "test_fraction": 0.21},
    # The paper has no validation split. Holding one out keeps test images out of model selection.
    "cassava": {"val_fraction": 0.08, "test_fraction": 0.2},
}
CAVEATS = {
    "am-msff": "The published accuracy is from one run, and the paper's split of D0 is not public.",
    "gha-net": "The published accuracy is from one run, on data filtered in unspecified ways.",
}


def reproduce_experiment(
    paper: str, dataset: str, directory: str, overrides: dict[str, Any], **run_options: Any
) -> None:
    """Train and evaluate one experiment, and print its accuracy with the published one.

    Args:
        paper: "am-msff" or "gha-net", which is also the name of the recipe.
        dataset: The name of one of that paper's datasets.
        directory: The directory that holds the dataset.
        overrides: Arguments of `pestzoo.finetune` that deviate from the paper's settings.
        **run_options: Other arguments of `pestzoo.finetune`, such as `out` and `resume`.
    """
    settings: dict[str, Any] = {"model": DEFAULT_MODELS[paper]}
    settings |= DATASET_OPTIONS.get(dataset, {}) | overrides
    run = pestzoo.finetune(
        directory, recipe=paper, model_kwargs={"wiring": "paper"}, **settings, **run_options
    )
    evaluation = pestzoo.evaluate(run, directory)

    accuracies, model = PUBLISHED_ACCURACIES[paper, dataset], settings["model"]
    published_model = model if model in accuracies else DEFAULT_MODELS[paper]
    print(evaluation["summary"])
    print(f"This run, {model}: {evaluation['accuracy']:.2%}")
    print(f"Published, {published_model} on the full dataset: {accuracies[published_model]}%")
    print(CAVEATS[paper])
    if overrides:
        print("Overrides:", ", ".join(f"{name}={value}" for name, value in overrides.items()))


def main(argv: list[str] | None = None) -> None:
    """Run the experiment that the command-line arguments `argv` describe."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paper", choices=DEFAULT_MODELS)
    parser.add_argument("dataset", choices=sorted({name for _, name in PUBLISHED_ACCURACIES}))
    parser.add_argument("directory", help="the directory that holds the dataset")
    parser.add_argument("--out", help="the run directory (default: runs/PAPER-DATASET)")
    parser.add_argument("--model", help="a model other than the paper's first, such as gha_net_r50")
    parser.add_argument("--epochs", type=int, help="override the paper's number of epochs")
    parser.add_argument("--img-size", type=int, help="override the paper's input size")
    parser.add_argument("--accumulate", type=int, help="micro-batches per batch, to save memory")
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run")
    arguments = parser.parse_args(argv)
    if (arguments.paper, arguments.dataset) not in PUBLISHED_ACCURACIES:
        parser.error(f"{arguments.paper} reports no accuracy on {arguments.dataset}")

    overrides = {name: getattr(arguments, name) for name in ("model", "epochs", "img_size")}
    try:
        reproduce_experiment(
            arguments.paper,
            arguments.dataset,
            arguments.directory,
            {name: value for name, value in overrides.items() if value is not None},
            out=arguments.out or f"runs/{arguments.paper}-{arguments.dataset}",
            accumulate=arguments.accumulate,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
        )
    except pestzoo.PestzooError as error:
        sys.exit(f"pestzoo: {error}")


if __name__ == "__main__":
    main()
