"""The optimization loop of one epoch, for any task."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from pestzoo._utils.devices import seed_generators
from pestzoo.data.loader import TrainingLoader
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.divergence import create_divergence_error
from pestzoo.training.optim import LearningRateSchedule, create_optimizer
from pestzoo.training.plan import TrainingPlan
from pestzoo.training.tasks import ClassificationTask

# Reading a loss synchronizes with the GPU, so the losses of this many steps are read together.
LOSS_READ_INTERVAL = 10


class Trainer:
    """Optimizes a task's model, with gradient accumulation, mixed precision and DDP.

    Args:
        task: The model and its loss, on the device of `context`.
        parameter_groups: The optimizer's groups, each with its peak "lr".
        loader: The training batches.
        plan: The run's plan.
        context: The processes that train together.
        frozen_norms: Batch norms that stay in evaluation mode.
        has_unused_parameters: Whether any parameter gets no gradient. DDP must then search for
            them in each step, or it would wait for their gradients forever.

    Attributes:
        model: The module that is trained.
        optimizer: Its optimizer.
    """

    def __init__(
        self,
        task: ClassificationTask,
        parameter_groups: list[dict[str, Any]],
        loader: TrainingLoader,
        plan: TrainingPlan,
        context: DistributedContext,
        *,
        frozen_norms: Sequence[nn.Module] = (),
        has_unused_parameters: bool = False,
    ) -> None:
        self.task, self.model, self.loader = task, task.model, loader
        self._plan, self._context, self._frozen_norms = plan, context, frozen_norms
        self.optimizer = create_optimizer(parameter_groups, plan, context.device)
        self._schedule = LearningRateSchedule(self.optimizer, plan, loader.sampler.steps_per_epoch)
        self._scaler = torch.GradScaler(context.device.type, enabled=plan.precision == "float16")
        self._module: nn.Module = task
        if context.world_size > 1:
            self._module = DistributedDataParallel(
                task, find_unused_parameters=has_unused_parameters
            )

    def train_epoch(self, epoch: int, progress_bar: tqdm[Any]) -> float:
        """Train for one epoch.

        Args:
            epoch: The epoch, counted from 1.
            progress_bar: Is advanced by the number of samples in each step.

        Returns:
            The mean loss over all processes.

        Raises:
            DivergenceError: A step's loss is not finite.
        """
        # Each epoch has its own seed, so that a resumed run equals an uninterrupted one.
        seeds = np.random.SeedSequence([self._plan.seed, epoch, self._context.rank])
        seed_generators(int(seeds.generate_state(1)[0]), self._context.device)
        self.model.train()
        for norm in self._frozen_norms:
            norm.eval()
        loss_sum, sample_count, step = 0.0, 0, 0
        for results in batched(self._run_steps(epoch, progress_bar), LOSS_READ_INTERVAL):
            losses, step_sample_counts = zip(*results, strict=True)
            values = self._context.sum_tensor(torch.stack(losses)).tolist()
            for loss, count in zip(values, step_sample_counts, strict=True):
                step += 1
                if not math.isfinite(loss):
                    raise create_divergence_error(self._plan, loss, epoch, step)
                loss_sum, sample_count = loss_sum + loss * count, sample_count + count
            progress_bar.set_postfix_str(f"loss {loss_sum / sample_count:.3f}", refresh=False)
        return loss_sum / sample_count

    def _run_steps(self, epoch: int, progress_bar: tqdm[Any]) -> Iterator[tuple[Tensor, int]]:
        """Run each step, and yield this process's term of its loss and the step's sample count."""
        step, losses = (epoch - 1) * self.loader.sampler.steps_per_epoch, []
        memory_format = torch.channels_last if self._plan.channels_last else torch.contiguous_format
        for batch in self.loader.iter_micro_batches(epoch):
            images = self.loader.dataset.preprocessing.normalize(batch.pixels)
            targets = self.task.load_targets(batch)
            with self._sync_gradients(batch.is_last_in_step):
                loss = self._module(images.contiguous(memory_format=memory_format), *targets)
                loss = loss * (len(batch.targets) / batch.step_sample_count)
                # DDP averages the gradients, whereas the terms of the loss must be summed.
                self._scaler.scale(loss * self._context.world_size).backward()
            losses.append(loss.detach())
            if batch.is_last_in_step:
                self._schedule.set_learning_rates(step)
                self._scaler.step(self.optimizer)
                self._scaler.update()
                self.optimizer.zero_grad()
                progress_bar.update(batch.step_sample_count)
                yield torch.stack(losses).sum(), batch.step_sample_count
                step, losses = step + 1, []

    def _sync_gradients(self, enabled: bool) -> AbstractContextManager[None]:
        if not enabled and isinstance(self._module, DistributedDataParallel):
            return self._module.no_sync()
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizer, the gradient scaler and the auxiliary module."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "auxiliary": self.task.auxiliary.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load whichever parts of a `state_dict` the dict `state` has."""
        if "optimizer" in state:
            if "fused" in self.optimizer.defaults:  # It depends on the device, which may differ.
                for group in state["optimizer"]["param_groups"]:
                    group["fused"] = self.optimizer.defaults["fused"]
            self.optimizer.load_state_dict(state["optimizer"])
        if "auxiliary" in state:
            self.task.auxiliary.load_state_dict(state["auxiliary"])
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])
