"""Run the accuracy experiments that have no result yet, and update docs/reference/results.md.

Each result is saved when its experiment ends, so the command can be interrupted and restarted. To
repeat an experiment, delete its row from its suite's CSV file in benchmarks/results.
"""

import argparse
import sys
from collections.abc import Iterable

from benchmarks.accuracy import report
from benchmarks.accuracy.datasets import MissingPrerequisiteError
from benchmarks.accuracy.suites import ALL_DATASETS, SUITES, Experiment, list_pending_experiments
from benchmarks.result_files import append_result
from benchmarks.tables import update_page


def run_experiments(suite: str, experiments: Iterable[Experiment]) -> None:
    """Run `experiments`, and after each one append its result to `suite` and update the page."""
    for dataset, name, seed, run in experiments:
        print(f"{suite}: {dataset}, {name}, seed {seed}", file=sys.stderr)
        try:
            append_result(suite, {"data": dataset, "name": name, "seed": seed} | run())
        except MissingPrerequisiteError as error:
            print(f"Skipped: {error}", file=sys.stderr)
        update_page(report.PAGE, report.render_table)


def main() -> None:
    """Run the pending experiments that the command line selects."""
    datasets = [*ALL_DATASETS, "crops"]
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="the suites (default: all)")
    parser.add_argument(
        "--data", nargs="+", choices=datasets, default=datasets, help="the datasets (default: all)"
    )
    parser.add_argument("--max-runs", type=int, help="the maximum number of experiments per suite")
    arguments = parser.parse_args()
    for suite in arguments.suites or SUITES:
        pending = [e for e in list_pending_experiments(suite) if e.dataset in arguments.data]
        run_experiments(suite, pending[: arguments.max_runs])
    update_page(report.PAGE, report.render_table)


if __name__ == "__main__":
    main()
