"""The checkpoint files of a ready crop model, without its backbone's weights."""

from dataclasses import asdict, replace

import safetensors.torch
from torch.nn import functional as F

from pestzoo import Recipe
from pestzoo.checkpoint.format import CALIBRATION_FILE, CONFIG_FILE, WEIGHTS_FILE, serialize_config
from pestzoo.metrics import compute_metrics
from pestzoo.models.hub_backbone import strip_backbone_weights
from pestzoo.uncertainty.thresholds import AbstentionThresholds
from scripts.crop_zoo.feature_cache import create_crop_network
from scripts.crop_zoo.image_collections import COLLECTIONS, list_training_collections
from scripts.crop_zoo.scoring import TrainedModel

# If its collections have several licenses, a model takes the one that requires attribution.
ATTRIBUTION_LICENSE = "cc-by-4.0"


def serialize_crop_model(model: TrainedModel, thresholds: AbstentionThresholds) -> dict[str, bytes]:
    """Return each file of the checkpoint of `model` by its name, with these default thresholds."""
    experiment, labels = model.experiment, model.experiment.labels
    network = create_crop_network(labels)
    collections = [COLLECTIONS[name] for name in list_training_collections(experiment.model)]
    licenses = {collection.weights_license for collection in collections}
    network.timm_config["pretrained_cfg"] |= {
        "description": f"Trained on {', '.join(c.title for c in collections)}",
        "license": ATTRIBUTION_LICENSE if len(licenses) > 1 else licenses.pop(),
    }

    probabilities, _, targets = model.predict(experiment.val)
    predictions = probabilities.argmax(dim=1)
    metrics = compute_metrics(*([labels[i] for i in x.tolist()] for x in (targets, predictions)))
    has_branch = bool(model.head.classifier.weight[:, -model.head.branch.num_features :].any())
    training = {
        "base_models": network.base_models,
        "base_licenses": network.base_licenses,
        "from_checkpoint": False,
        "recipe": asdict(Recipe(epochs=0)),
        "precision": "float32",
        "photos": {"train": len(experiment.train), "val": len(experiment.val)},
        "epoch": 0,
        "untrained_modules": not has_branch,
        "trained_branch": has_branch,
        "validation": {"loss": F.nll_loss(probabilities.log(), targets).item(), **metrics},
    }
    calibration = replace(model.calibration, default_thresholds=thresholds)
    head_weights = {k: x for k, x in model.head.to_tensors().items() if not k.startswith("scorer.")}
    weights = strip_backbone_weights(network.model.cpu().state_dict() | head_weights)
    return {
        WEIGHTS_FILE: safetensors.torch.save(weights, {"format": "pt"}),
        CALIBRATION_FILE: safetensors.torch.save(calibration.to_tensors()),
        CONFIG_FILE: serialize_config(network.timm_config, training, calibration),
    }
