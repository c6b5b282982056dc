"""The fine-tuning stage: epochs of gradient descent on augmented images."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pestzoo._utils.allocator import enable_memory_reuse
from pestzoo._utils.errors import DivergenceError
from pestzoo._utils.logging import create_progress_bar, log_info
from pestzoo.checkpoint.history import has_training_ended, select_best_row
from pestzoo.models.features import Features
from pestzoo.training.optim import create_parameter_groups, freeze_layers
from pestzoo.training.provisional_calibration import fit_provisional_calibration
from pestzoo.training.stages.base import Stage, TrainingRun
from pestzoo.training.tasks import ClassificationTask, SeparateHeadsTask
from pestzoo.training.trainer import Trainer
from pestzoo.uncertainty.calibration import Calibration


class FineTuneStage(Stage):
    """Trains for `plan.epochs` epochs or until it stops early, with one history row per epoch.

    A best epoch is saved at once with a provisional calibration. The final one costs a pass over
    several hundred images, and so is fitted only when the stage ends, also by Ctrl-C or divergence.

    Attributes:
        step_name: The "step" of its history rows.
    """

    step_name = "fine-tune"

    def describe(self, run: TrainingRun) -> str:
        plan, sampler = run.plan, run.loader.sampler
        epochs = f"{plan.epochs} epoch{'s' * (plan.epochs > 1)}"
        if 0 < plan.patience < plan.epochs:
            epochs = f"up to {epochs}"
        if plan.frozen:
            epochs += f" with the first {plan.frozen:.0%} of the layers frozen"
        batch = f"batch {sampler.batch_size}"
        if sampler.micro_batch_size < sampler.batch_size:
            batch += f" in micro-batches of {sampler.micro_batch_size}"
        backbone_lr = plan.lr * plan.backbone_lr_scale
        rate = f"learning rate {backbone_lr if plan.continues_branch else plan.lr:.2g}"
        if run.network.pretrained_names and not plan.continues_branch:
            rate += f" ({backbone_lr:.2g} for the backbone)"
        return f"{epochs}, {batch}, {plan.loss}, {rate}"

    def is_complete(self, run: TrainingRun) -> bool:
        history = run.recorder.history
        return _has_ended(run, history) and not run.recorder.is_provisional(history)

    def train(self, run: TrainingRun) -> None:
        if _has_ended(run, run.recorder.history):  # It was interrupted while it calibrated.
            _replace_provisional_calibration(run, {})
        else:
            self.train_epochs(run)
        if run.recorder.history[-1]["epoch"] < run.plan.epochs:
            log_info("Fine-tuning stops early, as the validation accuracy no longer improves.")

    def train_epochs(self, run: TrainingRun) -> None:
        """Train the remaining epochs, and calibrate the best one."""
        history = run.recorder.history
        epoch = history[-1]["epoch"] if history else 0
        if run.plan.probe and not epoch:
            with torch.no_grad():
                for parameter in run.network.members[0].classifier.parameters():
                    parameter.mul_(run.plan.softening)
        trainer, best_features = self._create_trainer(run), dict[int, Features]()
        try:
            while not _has_ended(run, history):
                epoch += 1
                row, features = _run_epoch(run, trainer, epoch, self.step_name)
                if select_best_row([*history, row]) is row:
                    best_features = {epoch: features}
                _save_epoch(run, trainer, row, features)
        except (KeyboardInterrupt, DivergenceError) as error:
            # An interrupt may reach only some processes, which would wait for the others.
            is_everywhere = isinstance(error, DivergenceError) or run.context.world_size == 1
            if is_everywhere and not run.recorder.is_saving:
                _replace_provisional_calibration(run, best_features)
            raise
        _replace_provisional_calibration(run, best_features)

    def create_task(self, run: TrainingRun, criterion: nn.Module) -> ClassificationTask:
        """Create the forward pass and the loss, with `criterion` as the loss of the labels."""
        task_class = SeparateHeadsTask if run.plan.separate_heads else ClassificationTask
        model = run.network.get_tuned_module(run.plan)
        return task_class(model, criterion, run.plan.precision, compile=run.compile)

    def _create_trainer(self, run: TrainingRun) -> Trainer:
        plan, network = run.plan, run.network
        class_counts = [run.loader.sampler.class_counts[label] for label in network.labels]
        task = self.create_task(run, run.create_criterion(class_counts).to(run.context.device))
        frozen_norms = freeze_layers(network, plan)
        groups = create_parameter_groups(network, plan)
        if parameters := list(task.auxiliary.parameters()):
            groups.append({"params": parameters, "weight_decay": 0.0, "lr": plan.lr})
        for callback in run.callbacks:
            callback.on_setup(task.model, groups)
        trainer = Trainer(
            task,
            groups,
            run.loader,
            plan,
            run.context,
            frozen_norms=frozen_norms,
            has_unused_parameters=any(x.trace.has_unused_parameters for x in network.members),
        )
        trainer.load_state_dict(run.recorder.pop_trainer_state())
        return trainer


def _run_epoch(
    run: TrainingRun, trainer: Trainer, epoch: int, step_name: str
) -> tuple[dict[str, Any], Features]:
    """Train and validate one epoch, and return its history row and its validation features."""
    members, epochs = run.network.members, run.plan.epochs
    sample_count = run.loader.sampler.samples_per_epoch
    with create_progress_bar(
        f"Epoch {epoch}/{epochs}", epochs * sample_count, initial=(epoch - 1) * sample_count
    ) as progress_bar:
        with enable_memory_reuse():
            loss = trainer.train_epoch(epoch, progress_bar)
        validation = run.validator.validate(members, members[: run.plan.tuned_member_count], epoch)
    row = {"epoch": epoch, "step": step_name, "train_loss": loss} | validation.columns
    for callback in run.callbacks:
        callback.on_epoch_end(trainer, row)
    return row, validation.features


def _save_epoch(
    run: TrainingRun, trainer: Trainer, row: dict[str, Any], features: Features
) -> None:
    history, calibration = [*run.recorder.history, row], run.recorder.calibration
    is_best = select_best_row(history) is row  # Only its weights become the checkpoint.
    if is_best and run.recorder.is_provisional(history):
        member, dataset = run.network.members[0], run.extractor.dataset
        calibration = fit_provisional_calibration(member, features, dataset)
    elif is_best:
        calibration = _fit_final_calibration(run, features)
    run.recorder.save(row, calibration, {} if _has_ended(run, history) else trainer.state_dict())


def _replace_provisional_calibration(run: TrainingRun, cached: Mapping[int, Features]) -> None:
    """Give the saved checkpoint its final calibration, unless it has that.

    Args:
        run: The run, whose model gets the checkpoint's weights.
        cached: Validation features by epoch. A resumed run may lack those of the checkpoint.
    """
    history, members = run.recorder.history, run.network.members
    if not run.recorder.is_provisional(history):
        return
    epoch = select_best_row(history)["epoch"]
    log_info(f"Calibrating the saved epoch {epoch}. Ctrl-C would keep its provisional calibration.")
    run.recorder.load_best_weights()
    features = cached.get(epoch) or run.validator.validate(members, members, epoch).features
    run.recorder.save_final_calibration(_fit_final_calibration(run, features))


def _fit_final_calibration(run: TrainingRun, features: Features) -> Calibration:
    members = run.network.members
    run.calibrator.update_scorers(members, members[: run.plan.tuned_member_count])
    return run.calibrator.calibrate(members, features)


def _has_ended(run: TrainingRun, history: list[dict[str, Any]]) -> bool:
    return has_training_ended(history, run.plan.epochs, run.plan.patience)
