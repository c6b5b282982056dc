"""The architectures, and helpers to add a backbone. Importing this registers them with timm."""

from pestzoo.models.am_msff import AMMSFF
from pestzoo.models.backbone import Backbone
from pestzoo.models.branched import Branched
from pestzoo.models.catalog import ModelInfo, list_models
from pestzoo.models.ensemble import Ensemble
from pestzoo.models.gha_net import GHANet
from pestzoo.models.pretrained import backbone_cfg, build

__all__ = [
    "AMMSFF",
    "Backbone",
    "Branched",
    "Ensemble",
    "GHANet",
    "ModelInfo",
    "backbone_cfg",
    "build",
    "list_models",
]
