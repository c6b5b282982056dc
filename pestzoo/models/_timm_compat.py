"""The private parts of timm that pestzoo needs and that have no public equivalent.

No other module uses timm's private names, so a timm release that moves one breaks only this file.
"""

from typing import Any

from timm.models._features import feature_take_indices
from timm.models._input import update_model_args
from torch import nn

__all__ = ["feature_take_indices", "get_recorded_model_args", "update_model_args"]


def get_recorded_model_args(model: nn.Module) -> dict[str, Any]:
    """Return a copy of the arguments that `timm.create_model` recorded on `model`.

    timm's public `get_model_args` is no substitute: it omits drop rates, and it adds inferred
    arguments such as `global_pool`, which the model's entry point may not accept.
    """
    return dict(vars(model)["_model_args"])
