"""Compute the crop centers with which a user's run on the default backbone detects other crops.

    python -m scripts.crop_centers

PESTZOO_DATA must name the directory that holds `tom2024`, `beans` and `coffee`.
"""

import safetensors.torch
import torch
from torch.nn import functional as F

from benchmarks.accuracy.datasets import CROP_DATASETS, load_split
from pestzoo.uncertainty.relative import CROP_CENTERS_FILE, compute_cluster_centers
from scripts.crop_zoo.feature_cache import read_pooled_features
from scripts.crop_zoo.heads import POOLED_WIDTH
from scripts.zoo_files import overwrite_files

CENTERS_PER_CROP = 64


def compute_crop_centers(crop: str) -> torch.Tensor:
    """Cluster the backbone's features of the training images of `crop`.

    Returns:
        About `CENTERS_PER_CROP` L2-normalized centers (K, D), in float16.
    """
    records = load_split(crop, "train")
    labels = sorted({record.label for record in records})
    features = F.normalize(read_pooled_features(records)[:, :POOLED_WIDTH])
    targets = torch.tensor([labels.index(record.label) for record in records])
    return compute_cluster_centers(features, targets, CENTERS_PER_CROP).half()


if __name__ == "__main__":
    centers = {crop: compute_crop_centers(crop) for crop in CROP_DATASETS}
    overwrite_files({CROP_CENTERS_FILE: safetensors.torch.save(centers)})
