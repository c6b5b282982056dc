"""The interface of a stage, and the objects that all stages share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from pestzoo.data.loader import TrainingLoader
from pestzoo.training.calibration import Calibrator
from pestzoo.training.callbacks import Callback
from pestzoo.training.criteria import create_criterion
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.network import Network
from pestzoo.training.plan import TrainingPlan
from pestzoo.training.recorder import RunRecorder
from pestzoo.training.validation import Validator


@dataclass(frozen=True)
class TrainingRun:
    """What a stage works with.

    Attributes:
        plan: The run's decisions.
        network: The model, which the stages change in place.
        loader: The augmented training batches.
        extractor: Extracts features of unaugmented images.
        validator: Scores the model on the validation images.
        calibrator: Calibrates the model.
        recorder: Holds the history, and saves each of its rows.
        callbacks: The user's callbacks.
        custom_criterion: The user's loss module, if any.
        scratch_directory: The directory for large temporary files.
        compile: Whether fine-tuning uses `torch.compile`.
        teacher_precision: The precision of a teacher's pass, which has no gradients to slow it.
    """

    plan: TrainingPlan
    network: Network
    loader: TrainingLoader
    extractor: FeatureExtractor
    validator: Validator
    calibrator: Calibrator
    recorder: RunRecorder
    callbacks: Sequence[Callback]
    custom_criterion: nn.Module | None
    scratch_directory: Path
    compile: bool = False
    teacher_precision: str = "float32"

    @property
    def context(self) -> DistributedContext:
        """The processes of the run."""
        return self.extractor.context

    def create_criterion(self, class_counts: Sequence[int]) -> nn.Module:
        """Return the user's loss module, or create the plan's for these `class_counts`."""
        if self.custom_criterion is not None:
            return self.custom_criterion
        return create_criterion(self.plan.loss, class_counts, self.plan.label_smoothing)


class Stage(ABC):
    """One phase of a run, which adds at least one row to the history. Every process runs it."""

    @abstractmethod
    def describe(self, run: TrainingRun) -> str:
        """Return a phrase that describes this stage in the log, or "" to omit it."""

    @abstractmethod
    def is_complete(self, run: TrainingRun) -> bool:
        """Return whether the history has all rows of this stage, so that a resumed run skips it."""

    @abstractmethod
    def train(self, run: TrainingRun) -> None:
        """Train the model, and save each new row of the history with `run.recorder`."""
