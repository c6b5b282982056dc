"""Measure speed and memory, write a CSV file for each suite, and update docs/reference/speed.md.

Run this from the repository root, on an idle Linux machine.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.result_files import RESULTS_DIRECTORY, replace_device_results
from benchmarks.speed import (
    commands,
    default_model,
    first_model,
    gpu,
    int8,
    models,
    prediction,
    probe_scale,
    reading,
    report,
    student,
    training,
)
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.timing import describe_hardware
from benchmarks.tables import update_page
from pestzoo._utils.devices import resolve_device

# A suite's name is also the name of its CSV file and of its marker in the docs.
SUITES = {
    "default_model": default_model.run_suite,
    "commands": commands.run_suite,
    "int8": int8.run_suite,
    "student": student.run_suite,
    "models": models.run_suite,
    "training": training.run_suite,
    "gpu": gpu.run_suite,
    "first_model": first_model.run_suite,
    "probe_scale": probe_scale.run_suite,
    "prediction": prediction.run_suite,
    "reading": reading.run_suite,
}


def create_parser() -> argparse.ArgumentParser:
    """Create the parser of the command-line arguments."""
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="the suites (default: all)")
    parser.add_argument("--device", help="the device (default: a GPU if there is one)")
    parser.add_argument("--models", nargs="+", help="limit the suite 'models' to these models")
    parser.add_argument("--rounds", type=int, default=3, help="rounds per in-process operation")
    parser.add_argument("--command-rounds", type=int, default=1, help="rounds per whole command")
    parser.add_argument(
        "--out", type=Path, help="the directory for the CSV files (default: benchmarks/results)"
    )
    parser.add_argument(
        "--work-directory", type=Path, help="keep generated images here, to reuse them later"
    )
    parser.add_argument("--heic", type=Path, help="a 12-megapixel HEIC image, for the HEIC cases")
    return parser


def record_suite(suite: str, options: SuiteOptions, output_directory: Path) -> None:
    """Run `suite`, print its rows, and write them to its CSV file in `output_directory`."""
    rows = []
    for row in SUITES[suite](options):
        rows.append({"device": describe_hardware(options.device)} | row)
        print(*row.values(), sep=", ", flush=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    replace_device_results(suite, rows, output_directory)


def main() -> None:
    """Run the suites that the command line selects."""
    parser = create_parser()
    arguments = parser.parse_args()
    suites = arguments.suites or list(SUITES)
    beans_directory = Path(os.environ.get("PESTZOO_DATA", "")).resolve() / "beans"
    if set(suites) - {"models", "gpu"} and not beans_directory.is_dir():
        parser.error(
            f"{beans_directory} does not exist: set PESTZOO_DATA to the directory that holds "
            "the dataset 'beans', or run only the suites 'models' and 'gpu'"
        )
    device = resolve_device(arguments.device)
    if not arguments.out and (arguments.models or (device.type != "cpu" and suites != ["gpu"])):
        parser.error(
            "--models needs --out, and so does a GPU for any suite but 'gpu', because "
            "benchmarks/results holds only CPU results of the others, for all models"
        )

    with tempfile.TemporaryDirectory() as temporary_directory:
        options = SuiteOptions(
            device=device,
            beans_directory=beans_directory,
            work_directory=Path(arguments.work_directory or temporary_directory).resolve(),
            step_rounds=arguments.rounds,
            command_rounds=arguments.command_rounds,
            model_names=arguments.models,
            heic_path=arguments.heic,
        )
        for suite in suites:
            record_suite(suite, options, arguments.out or RESULTS_DIRECTORY)
    update_page(report.PAGE, report.render_table)


if __name__ == "__main__":
    main()
