"""Standalone layers that can be used in any network. All of them take NCHW feature maps.

Axes are named in `torch.einsum` patterns, because `torch.fx` cannot trace einops.
"""

from pestzoo.layers.fabm import FABM
from pestzoo.layers.gem import GeM
from pestzoo.layers.msff import MSFF
from pestzoo.layers.rga import RGA, RGAC, RGAS
from pestzoo.layers.srl import SRL

__all__ = ["FABM", "MSFF", "RGA", "RGAC", "RGAS", "SRL", "GeM"]
