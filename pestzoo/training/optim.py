"""Which parameters are fine-tuned, and the learning rate of each at every step."""

import math
from collections import defaultdict
from typing import Any

import torch
from timm.models import group_parameters
from timm.optim import create_optimizer_v2, param_groups_weight_decay
from timm.scheduler import CosineLRScheduler, StepLRScheduler
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # Custom batch norms have no public base.
from torch.optim import Optimizer

from pestzoo.training.network import Network
from pestzoo.training.plan import TrainingPlan

LR_DECAY_PER_EPOCH = 0.96
LR_DECAY_PER_RESTART = 0.8


def freeze_layers(network: Network, plan: TrainingPlan) -> list[nn.Module]:
    """Freeze the first `plan.frozen` of the pretrained layers of `network`.

    Returns:
        The batch norms whose running statistics must not be updated.
    """
    pretrained = network.get_pretrained_parameters()
    depths = _compute_depths(network.get_tuned_module(plan))
    max_depth = plan.frozen * (max(depths.values()) + 1)
    frozen = {parameter for parameter, depth in depths.items() if depth < max_depth} & pretrained
    for parameter in frozen:
        parameter.requires_grad_(False)
    norms = [module for module in network.model.modules() if isinstance(module, _BatchNorm)]
    if plan.frozen_statistics and plan.continues_branch:
        return list(norms)
    weights = pretrained if plan.frozen_statistics else frozen
    return [norm for norm in norms if norm.weight in weights]


def create_parameter_groups(network: Network, plan: TrainingPlan) -> list[dict[str, Any]]:
    """Group the trainable parameters of `network` by weight decay and by peak learning rate."""
    model: Any = network.get_tuned_module(plan)
    exempt_names = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
    pretrained = network.get_pretrained_parameters()
    if plan.continues_branch:
        pretrained = set(model.parameters())
    depths, backbone_lr = _compute_depths(model), plan.lr * plan.backbone_lr_scale
    max_depth = max(depths.values())

    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for group in param_groups_weight_decay(
        model, plan.weight_decay, no_weight_decay_list=exempt_names
    ):
        for parameter in group["params"]:
            lr = plan.lr
            if parameter in pretrained:
                lr = backbone_lr * plan.layer_decay ** (max_depth - depths[parameter])
            groups[group["weight_decay"], lr].append(parameter)
    return [
        {"params": parameters, "weight_decay": weight_decay, "lr": lr}
        for (weight_decay, lr), parameters in groups.items()
    ]


def create_optimizer(
    groups: list[dict[str, Any]], plan: TrainingPlan, device: torch.device
) -> Optimizer:
    """Create `plan.optimizer` for the parameter `groups`, fused if `device` supports that."""
    is_fused = plan.optimizer in ("adam", "adamw") and device.type in ("cpu", "cuda")
    kwargs: dict[str, Any] = {"fused": True} if is_fused else {}
    return create_optimizer_v2(groups, plan.optimizer, lr=plan.lr, **kwargs)


class LearningRateSchedule:
    """Sets each group's learning rate as a function of the step, so resuming needs no state.

    Args:
        optimizer: Its groups' current learning rates are their peaks.
        plan: Gives the schedule, the warmup, the epochs and the restart interval.
        steps_per_epoch: The number of optimizer steps in an epoch.
    """

    def __init__(self, optimizer: Optimizer, plan: TrainingPlan, steps_per_epoch: int) -> None:
        has_restarts = plan.schedule == "restarts"
        cycle_epochs = min(plan.epochs, plan.patience or 1) if has_restarts else plan.epochs
        self._optimizer, self._cycle_steps = optimizer, cycle_epochs * steps_per_epoch
        self._scheduler: CosineLRScheduler | StepLRScheduler
        if plan.schedule == "exponential":
            self._warmup_steps = 1
            self._scheduler = StepLRScheduler(
                optimizer, steps_per_epoch, LR_DECAY_PER_EPOCH, t_in_epochs=False
            )
        else:
            self._warmup_steps = max(1, math.ceil(plan.warmup * self._cycle_steps))
            self._scheduler = CosineLRScheduler(
                optimizer,
                self._cycle_steps,
                cycle_limit=plan.epochs,
                cycle_decay=LR_DECAY_PER_RESTART,
                t_in_epochs=False,
            )

    def set_learning_rates(self, step: int) -> None:
        """Set the learning rates for `step`, which is counted from 0 over the whole run."""
        self._scheduler.step_update(step)
        # timm's warmup starts all groups at one learning rate, whereas ours differ tenfold.
        for group in self._optimizer.param_groups:
            group["lr"] *= min(1, (step % self._cycle_steps + 1) / self._warmup_steps)


def _compute_depths(model: Any) -> dict[nn.Parameter, int]:
    """Return each parameter's depth from 0: its timm block's index, or else its module's."""
    if hasattr(model, "group_matcher"):
        blocks = group_parameters(model, model.group_matcher(), return_values=True)
        groups = [blocks[index] for index in sorted(blocks)]
    else:
        groups = list(filter(None, (list(m.parameters(recurse=False)) for m in model.modules())))
    return {parameter: depth for depth, group in enumerate(groups) for parameter in group}
