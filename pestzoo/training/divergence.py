"""The error for a loss that is not finite."""

from pestzoo._utils.errors import DivergenceError
from pestzoo._utils.logging import format_option
from pestzoo.training.plan import TrainingPlan


def create_divergence_error(
    plan: TrainingPlan, loss: float, epoch: int, step: int | None = None
) -> DivergenceError:
    """Create an error that says where training diverged, and what to change.

    Args:
        plan: The run's plan.
        loss: The value of the loss.
        epoch: The epoch, which is 0 for the stages on frozen features.
        step: The step within the epoch, counted from 1, or None for its validation.
    """
    hint = f"Try an lr below {plan.lr:g}"
    if (epoch, step) in ((0, None), (1, 1)):
        hint = "No weight had changed yet, so check the model and its initial weights"
    if plan.precision == "float16":
        hint += f", or pass {format_option('precision', 'float32')}, as float16 can overflow"
    location = f"step {step}" if step else "the validation"
    message = f"Training diverged: the loss is {loss} in {location} of epoch {epoch}. {hint}."
    has_checkpoint = epoch > 1 or (epoch == 1 and plan.probe)
    return DivergenceError(message + " The best earlier model stays saved." * has_checkpoint)
