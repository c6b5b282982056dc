"""Recalibrate a checkpoint in float32 after its weights have changed."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pestzoo import Recipe
from pestzoo.checkpoint.format import CONFIG_FILE, open_checkpoint, serialize_checkpoint
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.models.adapters import create_adapter
from pestzoo.training.calibration import Calibrator
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.uncertainty.calibration import Calibration


def recalibrate_checkpoint(
    directory: Path, records: Sequence[Record], dtype: torch.dtype = torch.float32
) -> dict[str, bytes]:
    """Round a checkpoint's weights, and fit a new calibration to the rounded model.

    Args:
        directory: The checkpoint, which is not modified.
        records: Its dataset, with a training and a validation split.
        dtype: The type in which the weights are stored.

    Returns:
        The content of each file of the new checkpoint, by file name.
    """
    checkpoint = open_checkpoint(directory)
    model = checkpoint.model.to(dtype).float()
    preprocessing = Preprocessing(**checkpoint.preprocessing)
    members = create_adapter(model, preprocessing.input_size).members
    dataset = ImageDataset(records, checkpoint.labels, preprocessing)
    context = DistributedContext(torch.device("cpu"))
    extractor = FeatureExtractor(dataset, context, Recipe().batch_size)
    calibrator = Calibrator(extractor, Calibration())
    calibrator.update_scorers(members, changed=members)

    outputs = [extractor.extract(member, dataset.val_records) for member in members]
    val_features = replace(
        outputs[0],
        logits=torch.stack([output.logits for output in outputs]).sum(dim=0),
        ood={name: features for output in outputs for name, features in output.ood.items()},
    )
    calibration = calibrator.calibrate(members, val_features)
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    return serialize_checkpoint(model.to(dtype), config, checkpoint.training, calibration)
