"""Run code outside pestzoo in the precision that pestzoo would choose, for a fair comparison."""

import torch

from pestzoo._utils.devices import get_fastest_precision

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU


def uses_bfloat16(device: torch.device = DEVICE) -> bool:
    """Return whether pestzoo trains in bfloat16 on `device` by default."""
    return get_fastest_precision(device) == "bfloat16"


def create_autocast(device: torch.device = DEVICE) -> torch.autocast:
    """Create a bfloat16 autocast context or decorator, enabled if `uses_bfloat16(device)`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device))
