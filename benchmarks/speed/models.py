"""The speed and memory of each model, against its backbone and its naive implementation.

All models run in eager mode, in float32 and in the channels-last memory format.
"""

import copy
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import pestzoo
from benchmarks.result_files import Row
from benchmarks.speed.naive_layers import convert_to_naive_layers
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.timing import compare_with_baseline, time_interleaved

BATCH_SIZE, CLASS_COUNT = 8, 102
# The baseline of each implementation. The docs and the CSV file call the naive one "literal".
BASELINES = {"pestzoo": "backbone", "literal": "pestzoo"}


def run_inference(model: nn.Module, images: Tensor) -> None:
    """Run the forward pass of `model` on `images` in inference mode."""
    with torch.inference_mode():
        model.eval()(images)


def run_training_step(model: nn.Module, images: Tensor) -> None:
    """Train `model` on `images` for one step of plain SGD, which has no optimizer state."""
    targets = torch.arange(len(images), device=images.device)
    F.cross_entropy(model.train()(images), targets).backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    optimizer.step()
    optimizer.zero_grad()


def measure_peak_megabytes(
    step: Callable[[nn.Module, Tensor], None], model: nn.Module, images: Tensor
) -> float:
    """Return the size of the weights plus the peak tensor allocation of `step(model, images)`."""
    if images.is_cuda:
        torch.cuda.reset_peak_memory_stats(images.device)
        initial_bytes = torch.cuda.memory_allocated(images.device)
        step(model, images)
        peak_bytes = torch.cuda.max_memory_allocated(images.device) - initial_bytes
    else:
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            step(model, images)
        with tempfile.TemporaryDirectory() as directory:
            profile.export_chrome_trace(f"{directory}/trace.json")
            events = json.loads(Path(directory, "trace.json").read_bytes())["traceEvents"]
        # A deallocation is an event with a negative size.
        changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
        peak_bytes = max(itertools.accumulate(size for _, size in changes))
    return (peak_bytes + sum(tensor.nbytes for tensor in model.state_dict().values())) / 1e6


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Measure the latency, batched inference and a training step of each selected architecture."""
    device = options.device
    for info in pestzoo.list_models():
        name = info.name.partition(".")[0]
        if info.short_name or (options.model_names and name not in options.model_names):
            continue
        models = _create_implementations(name, device)
        case = f"`{name}`, {info.input_size} px"
        for metric, step, batch_size, round_count in [
            ("latency", run_inference, 1, 3 * options.step_rounds),
            ("inference", run_inference, BATCH_SIZE, options.step_rounds),
            ("training step", run_training_step, BATCH_SIZE, options.step_rounds),
        ]:
            images = torch.randn(batch_size, 3, info.input_size, info.input_size, device=device)
            images = images.contiguous(memory_format=torch.channels_last)
            # The memory measurement comes first, because it also warms the models up.
            peaks = {key: [measure_peak_megabytes(step, m, images)] for key, m in models.items()}
            steps = {key: partial(step, model, images) for key, model in models.items()}
            durations = time_interleaved(steps, round_count, device)
            yield from _compare_implementations(case, metric, "s", durations)
            if batch_size == BATCH_SIZE and device.type in ("cpu", "cuda"):
                yield from _compare_implementations(case, f"{metric} memory", "MB", peaks)


def _create_implementations(name: str, device: torch.device) -> dict[str, nn.Module]:
    model: Any = timm.create_model(name, num_classes=CLASS_COUNT)
    backbone_name = model.pretrained_cfg["hf_hub_id"].removeprefix("timm/")
    backbone = timm.create_model(backbone_name, num_classes=CLASS_COUNT)
    models = {"backbone": backbone, "pestzoo": model}
    if name == "am_msff_r50":  # Only this model has large relation matrices.
        models["literal"] = convert_to_naive_layers(copy.deepcopy(model))
    return {key: m.to(device).to(memory_format=torch.channels_last) for key, m in models.items()}


def _compare_implementations(
    case: str, metric: str, unit: str, results: Mapping[str, list[float]]
) -> Iterator[Row]:
    for name, baseline in BASELINES.items():
        if name in results:
            pair = {name: results[name], baseline: results[baseline]}
            yield from compare_with_baseline(case, metric, unit, pair, baseline)
