"""Train all layers of a model with one library, and print each epoch's seconds as a JSON list.

    python -m benchmarks.speed.trainers LIBRARY DATA_DIRECTORY MODEL BATCH_SIZE EPOCHS DEVICE

An epoch's time includes its validation. Timing starts after the imports, so the first epoch also
includes all setup, and the last ends when the call returns. Each training function returns that
start time and the end time of each epoch. A CPU computes in float32, and a GPU in half precision.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any, NamedTuple

import timm
import timm.optim
import torch
from torch.nn import functional as F

from benchmarks.speed.timm_loop import count_loader_workers

INPUT_SIZE = 224


class Workload(NamedTuple):
    directory: str
    model_name: str
    batch_size: int
    epochs: int
    device: torch.device


def train_with_pestzoo(workload: Workload) -> list[float]:
    """Train with `pestzoo.finetune`, without the linear probe."""
    # pestzoo imports these two lazily, which would add their import time to the first epoch.
    import accelerate.tracking  # noqa: F401
    import sklearn.metrics  # noqa: F401

    import pestzoo

    class EpochTimer(pestzoo.Callback):
        def on_save(self, row: dict[str, Any]) -> None:
            timestamps.append(time.perf_counter())

    timestamps = [time.perf_counter()]
    with tempfile.TemporaryDirectory() as run_directory:
        pestzoo.finetune(
            workload.directory,
            workload.model_name,
            out=run_directory,
            recipe=pestzoo.Recipe(probe=False, frozen=0.0),
            img_size=INPUT_SIZE,
            epochs=workload.epochs,
            batch_size=workload.batch_size,
            device=str(workload.device),
            precision="float32" if workload.device.type == "cpu" else None,
            callbacks=[EpochTimer()],
        )
    return [*timestamps[:-1], time.perf_counter()]


def train_with_fastai(workload: Workload) -> list[float]:
    """Train with fastai in its fastest setting: channels-last, with only a random crop."""
    from fastai.callback.channelslast import ChannelsLast
    from fastai.vision.all import Callback, ImageDataLoaders, Resize, accuracy, vision_learner

    timestamps = [time.perf_counter()]
    loaders = ImageDataLoaders.from_folder(
        workload.directory,
        valid="validation",
        item_tfms=Resize(INPUT_SIZE),
        bs=workload.batch_size,
        device=workload.device,
    )
    learner = vision_learner(loaders, workload.model_name, metrics=accuracy, cbs=ChannelsLast())
    if workload.device.type == "cuda":
        learner.to_fp16()
    learner.unfreeze()
    timer = Callback(after_epoch=lambda _: timestamps.append(time.perf_counter()))
    learner.fit_one_cycle(workload.epochs, cbs=timer)
    return timestamps


def train_with_timm(workload: Workload) -> list[float]:
    """Train in a tuned loop over timm's components, because timm's train.py is not on PyPI.

    It has persistent worker processes, timm's prefetcher, channels-last format, plain SGD and no
    color jitter. On a GPU it also has pinned memory and half precision.
    """
    timestamps, device = [time.perf_counter()], workload.device
    is_cuda = device.type == "cuda"
    train_dataset = timm.data.create_dataset("", workload.directory, split="train")
    val_dataset = timm.data.create_dataset("", workload.directory, split="validation")
    class_count = len(train_dataset.reader.class_to_idx)
    model = timm.create_model(workload.model_name, pretrained=True, num_classes=class_count)
    model.to(device).to(memory_format=torch.channels_last)
    options = timm.data.resolve_data_config({"img_size": INPUT_SIZE}, model=model) | {
        "batch_size": workload.batch_size,
        "num_workers": count_loader_workers(),
        "pin_memory": is_cuda,
        "device": device,
    }
    train_loader = timm.data.create_loader(
        train_dataset, is_training=True, color_jitter=None, **options
    )
    val_loader = timm.data.create_loader(val_dataset, **options)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01)
    has_bfloat16 = is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    scaler = torch.GradScaler(device.type, enabled=is_cuda and not has_bfloat16)

    @torch.autocast(device.type, torch.bfloat16 if has_bfloat16 else None, enabled=is_cuda)
    def compute_logits(images: torch.Tensor) -> torch.Tensor:
        return model(images.contiguous(memory_format=torch.channels_last)).float()

    for _ in range(workload.epochs):
        model.train()
        for images, targets in train_loader:
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(compute_logits(images), targets)).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()
        with torch.inference_mode():
            torch.cat([compute_logits(images) for images, _ in val_loader]).cpu()
        timestamps.append(time.perf_counter())
    return timestamps


TRAINERS = {"pestzoo": train_with_pestzoo, "timm": train_with_timm, "fastai": train_with_fastai}


def main(
    library: str, directory: str, model_name: str, batch_size: str, epochs: str, device: str
) -> None:
    """Train with `library`, and print the epochs' durations as the last line of the output."""
    multiprocessing.set_start_method("fork")  # By default each worker would import torch again.
    workload = Workload(directory, model_name, int(batch_size), int(epochs), torch.device(device))
    timestamps = TRAINERS[library](workload)
    # fastai's progress bar may not have ended its line.
    print("\n" + json.dumps([end - start for start, end in pairwise(timestamps)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
