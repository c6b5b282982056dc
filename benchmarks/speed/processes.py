"""Run commands in new processes, so that no measurement inherits another's caches or memory."""

import re
import subprocess
import sys

from benchmarks.result_files import ROOT

# This script runs the CLI and then prints its own memory statistics. The parent cannot use
# `ru_maxrss` instead, because a child process inherits that value from its parent.
CLI_WITH_MEMORY_REPORT = """
import sys
from pestzoo.cli import main
exit_status = main(sys.argv[1:])
print(open("/proc/self/status").read())
sys.exit(exit_status)
"""


def run_python(*arguments: object) -> str:
    """Run `python ARGUMENTS` and return its stdout, or exit with its stderr if it fails."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    if process.returncode:
        sys.exit(process.stderr)
    return process.stdout


def run_pestzoo(*arguments: object) -> str:
    """Run `pestzoo ARGUMENTS` and return its stdout, or exit with its stderr if it fails."""
    return run_python("-m", "pestzoo", *arguments)


def parse_peak_megabytes(output: str) -> float:
    """Return the peak resident memory in the `output` of `CLI_WITH_MEMORY_REPORT`."""
    return int(re.findall(r"VmHWM:\s*(\d+)", output)[0]) * 1024 / 1e6


def measure_command_megabytes(*arguments: object) -> float:
    """Run `pestzoo ARGUMENTS`, and return its peak resident memory."""
    return parse_peak_megabytes(run_python("-c", CLI_WITH_MEMORY_REPORT, *arguments))
