"""A training step never makes the host wait for the device."""

from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pestzoo import Recipe
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.records import Record
from pestzoo.training.criteria import LOSSES, create_criterion
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.preparation import create_loader
from pestzoo.training.tasks import ClassificationTask
from pestzoo.training.trainer import Trainer
from tests.training.support import create_plan, create_small_network

LABELS = ["blue", "green", "red"]
# The meta device has no data, so reading a value or a data-dependent shape from it raises an error.
META = torch.device("meta")
STEP_COUNT = 3


class TransferCounter(TorchDispatchMode):
    """Counts the copies between the CPU and another device, by whether they block."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves([args, result]) if isinstance(x, torch.Tensor) and x.ndim]
        if len({tensor.device for tensor in tensors}) > 1:
            self.counts["async" if (kwargs or {}).get("non_blocking") else "blocking"] += 1
        return result


def create_steps(images, device, model="gha_net_r18", precision="float32", **options):
    """Return a function that runs the steps of an epoch, without reading their losses."""
    plan = replace(create_plan(Recipe(epochs=1, **options)), precision=precision)
    network, context = create_small_network(model, LABELS, False), DistributedContext(device)
    records = [Record(images / f"{x}/{i}.png", x, "train") for x in LABELS for i in range(16)]
    loader = create_loader(ImageDataset(records, LABELS, network.preprocessing), plan, context, 2)
    criterion = create_criterion(plan.loss, [16] * 3, label_smoothing=0.1)
    task = ClassificationTask(network.model.to(device).train(), criterion, precision)
    trainer = Trainer(task, [{"params": list(task.parameters())}], loader, plan, context)
    return partial(list, trainer._run_steps(1, mock.Mock()))


@pytest.mark.parametrize(
    "options",
    [{"model": "tiny_net", "loss": loss} for loss in LOSSES]
    + [{"model": "am_msff_r18", "augment": "crop"}, {"augment": "zoom-flip-jitter"}],
    ids=lambda options: "-".join(options.values()),
)
def test_step_has_no_blocking_transfer(options, shared_images, monkeypatch):
    # The meta device has neither an autocast nor a generator of its own.
    monkeypatch.setattr("pestzoo.training.tasks.create_autocast", mock.MagicMock())
    monkeypatch.setattr(torch, "Generator", lambda _: torch._C.Generator())
    run_steps, create_tensor = create_steps(shared_images, META, **options), torch.tensor

    def count_tensor(*args, **kwargs):
        """`torch.tensor` copies to its device before any dispatch mode sees it."""
        tensor = create_tensor(*args, **kwargs)
        counter.counts["blocking"] += not tensor.is_cpu
        return tensor

    monkeypatch.setattr(torch, "tensor", count_tensor)
    with TransferCounter() as counter:
        assert len(run_steps()) == STEP_COUNT
        assert counter.counts["blocking"] == 0
        assert counter.counts["async"] >= 2 * STEP_COUNT
        torch.ones(2).to(META), torch.tensor([1, 2], device=META)
        assert counter.counts["blocking"] == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", ["am_msff_r18", "gha_net_r18"])
def test_gpu_step_does_not_synchronize(model, precision, shared_images):
    options = {"augment": "zoom-flip-jitter", "loss": "effective"}
    run_steps = create_steps(shared_images, torch.device("cuda"), model, precision, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(run_steps()) == STEP_COUNT
    finally:
        torch.cuda.set_sync_debug_mode("default")
