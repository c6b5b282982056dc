"""The stages of a training run, and their order.

To add a stage, subclass `Stage` in a new module of this package, and add it in `create_stages`. Its
options pass from `finetune` through `Recipe` or `TrainingOptions` to `TrainingPlan`. It saves each
result as a row of the history, whose keys `pestzoo.checkpoint.history` describes.
"""

from collections.abc import Sequence

from pestzoo.training.network import Network
from pestzoo.training.plan import TrainingPlan
from pestzoo.training.stages.adaptation import AdaptationStage
from pestzoo.training.stages.base import Stage
from pestzoo.training.stages.branch import BranchStage
from pestzoo.training.stages.cross_validation import CrossValidationStage
from pestzoo.training.stages.distillation import DistillationStage
from pestzoo.training.stages.fine_tune import FineTuneStage
from pestzoo.training.stages.linear_probe import LinearProbeStage
from pestzoo.training.teacher import Teacher


def create_stages(
    plan: TrainingPlan, network: Network, folds: Sequence[Sequence[int]], teacher: Teacher | None
) -> list[Stage]:
    """Create the stages of a run, in order.

    Args:
        plan: The run's plan.
        network: The model.
        folds: The indices of each fold's training images, if the run is cross-validated.
        teacher: The model to distill, if any.
    """
    if network.adapted_scorer is not None:
        return [AdaptationStage(network.adapted_scorer, folds)]
    if folds:
        return [CrossValidationStage(folds)]
    stages: list[Stage] = []
    if plan.probe:
        for index, member in enumerate(network.members):
            stages.append(LinearProbeStage(index) if member.branch is None else BranchStage(index))
    if plan.epochs:
        stages.append(DistillationStage(teacher) if teacher else FineTuneStage())
    return stages
