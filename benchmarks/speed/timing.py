"""Time competing implementations in interleaved rounds, and compare them with a baseline."""

import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.result_files import Row
from pestzoo._utils.devices import get_fastest_precision
from pestzoo._utils.resources import count_cpu_cores


def describe_hardware(device: torch.device) -> str:
    """Return the name of a GPU `device`, or the model and instruction sets of a CPU on Linux."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} with {count_cpu_cores()} CPU cores"
    if device.type != "cpu":
        return device.type
    cpu_model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))[0]
    suffix = " and bfloat16" if get_fastest_precision(device) == "bfloat16" else ""
    return f"{cpu_model} with {torch.backends.cpu.get_cpu_capability()}{suffix}"


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that `function` takes, including the work that it queues on `device`."""

    def read_clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = read_clock()
    function()
    return read_clock() - start


def run_interleaved[K, V](
    functions: Mapping[K, Callable[[], V]], round_count: int
) -> dict[K, list[V]]:
    """Call each of `functions` once per round, rotating the order so that none is always first.

    Returns:
        The `round_count` return values of each function.
    """
    names = list(functions)
    results: dict[K, list[V]] = {name: [] for name in names}
    for round_index in range(round_count):
        offset = round_index % len(names)
        for name in names[offset:] + names[:offset]:
            results[name].append(functions[name]())
    return results


def time_interleaved[K](
    functions: Mapping[K, Callable[[], object]], round_count: int, device: torch.device
) -> dict[K, list[float]]:
    """Return the seconds of each of `functions` on `device` in `round_count` interleaved rounds."""
    timers = {name: partial(time_call, function, device) for name, function in functions.items()}
    return run_interleaved(timers, round_count)


def compare_with_baseline(
    case: str, metric: str, unit: str, results: Mapping[str, Sequence[float]], baseline: str
) -> Iterator[Row]:
    """Yield a result row for each implementation other than the baseline.

    Ratios to the baseline are taken within each round, so that a drift in the machine's speed
    cancels.

    Args:
        case: A description of the workload.
        metric: The name of the measured quantity.
        unit: The unit of the values.
        results: The value in each round, by implementation.
        baseline: The key of the baseline in `results`.

    Yields:
        The median values of the implementation and the baseline, and the median, minimum and
        maximum of their ratios.
    """
    baseline_values = results[baseline]
    for name, values in results.items():
        if name == baseline:
            continue
        ratios = [a / b for a, b in zip(values, baseline_values, strict=True)]
        yield {
            "case": case,
            "measure": metric,
            "contestant": name,
            "baseline": baseline,
            "unit": unit,
            "rounds": len(values),
            "value": f"{statistics.median(values):.4g}",
            "baseline_value": f"{statistics.median(baseline_values):.4g}",
            "ratio": f"{statistics.median(ratios):.4g}",
            "lowest": f"{min(ratios):.4g}",
            "highest": f"{max(ratios):.4g}",
        }
