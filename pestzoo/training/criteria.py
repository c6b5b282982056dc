"""The loss modules that a recipe can name."""

from collections.abc import Callable, Sequence

from torch import nn

from pestzoo._utils.errors import PestzooError
from pestzoo.losses import BalancedFocalLoss, GroupLoss

# Each factory takes the sample count of each class, and the loss's keyword arguments.
LOSSES: dict[str, Callable[..., nn.Module]] = {
    "cross-entropy": lambda _, **kwargs: BalancedFocalLoss(gamma=0.0, balance="none", **kwargs),
    "balanced-focal": lambda _, **kwargs: BalancedFocalLoss(balance="paper", **kwargs),
    "focal": lambda _, **kwargs: BalancedFocalLoss(balance="none", **kwargs),
    "effective": lambda counts, **kwargs: BalancedFocalLoss(
        balance="effective", class_counts=counts, **kwargs
    ),
    "logit": lambda counts, **kwargs: BalancedFocalLoss(
        balance="logit", class_counts=counts, **kwargs
    ),
    "group": lambda _, **kwargs: GroupLoss(**kwargs),
}
# The name that a recipe records for a user's loss module, which a checkpoint cannot store.
CUSTOM_LOSS = "custom"


def create_criterion(name: str, class_counts: Sequence[int], label_smoothing: float) -> nn.Module:
    """Create the loss `name`, for training data with these `class_counts`."""
    return LOSSES[name](class_counts, label_smoothing=label_smoothing)


def validate_custom_criterion(loss: object) -> nn.Module:
    """Return the `loss` argument of a run whose recipe names `CUSTOM_LOSS`, if it is usable."""
    if not isinstance(loss, nn.Module):
        raise PestzooError(
            f"This run uses a custom loss module, but got loss={loss!r}. Pass the module as `loss`."
        )
    if any(parameter.requires_grad for parameter in loss.parameters()):
        raise PestzooError(
            f"loss={type(loss).__name__}(...) has trainable parameters, which finetune would not "
            "optimize."
        )
    return loss
