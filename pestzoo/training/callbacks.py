"""`Callback`, the public way to observe or adjust a training run."""

from typing import Any

from torch import nn

from pestzoo.training.trainer import Trainer


class Callback:
    """Observes or adjusts a run of `finetune`. Override any method. Every process calls them."""

    def on_setup(self, model: nn.Module, groups: list[dict[str, Any]]) -> None:
        """Run before the first fine-tuning epoch, and again when a run is resumed.

        Args:
            model: The module that is fine-tuned.
            groups: The optimizer's parameter groups, each with its peak "lr". Changes to them in
                place take effect.
        """

    def on_epoch_end(self, trainer: Trainer, row: dict[str, Any]) -> None:
        """Run after a fine-tuning epoch has been validated, and before it is saved.

        Args:
            trainer: Has the `model` that is fine-tuned, and its `optimizer`.
            row: The epoch's row of the history. A number that is added to it becomes a column.
        """

    def on_save(self, row: dict[str, Any]) -> None:
        """Run after a probe or an epoch has been saved, as the checkpoint or as resume state.

        Args:
            row: Its row of the history.
        """
