"""Models, layers and losses for recognizing crop pests and diseases.

Importing this package registers its models with timm.
"""

from pestzoo import layers
from pestzoo._utils.errors import PestzooError, PhotoError
from pestzoo.auditing import Audit, audit
from pestzoo.checkpoint.publish import publish
from pestzoo.evaluation.evaluate import Evaluation, evaluate
from pestzoo.exporting.export import Export, export
from pestzoo.inference.classifier import Classifier, Prediction, load
from pestzoo.inference.heatmap import Heatmap
from pestzoo.losses import BalancedFocalLoss, GroupLoss
from pestzoo.models import ModelInfo, list_models
from pestzoo.sampler import ClassBalancedSampler
from pestzoo.training.callbacks import Callback
from pestzoo.training.finetune import TrainingResult, finetune
from pestzoo.training.recipe import Recipe
from pestzoo.version import __version__

__all__ = [
    "Audit",
    "BalancedFocalLoss",
    "Callback",
    "ClassBalancedSampler",
    "Classifier",
    "Evaluation",
    "Export",
    "GroupLoss",
    "Heatmap",
    "ModelInfo",
    "PestzooError",
    "PhotoError",
    "Prediction",
    "Recipe",
    "TrainingResult",
    "__version__",
    "audit",
    "evaluate",
    "export",
    "finetune",
    "layers",
    "list_models",
    "load",
    "publish",
]
