"""Training of a crop model's head from cached features: its probe, branch and OOD scorer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.result_files import ROOT
from pestzoo._utils.devices import resolve_device
from pestzoo._utils.files import write_new_files
from pestzoo.data.records import Record
from pestzoo.models.branches import GHABranch
from pestzoo.training.branch_training import BATCH_SIZE, select_logit_weights, train_branch
from pestzoo.training.logistic_regression import compute_sample_weights, fit_probe_weights
from pestzoo.training.plan import BRANCH_LABEL_SMOOTHING
from pestzoo.uncertainty.relative import (
    CENTER_COUNT,
    RelativeDistance,
    compute_cluster_centers,
    fit_relative_distance,
)
from scripts.crop_zoo import feature_cache
from scripts.crop_zoo.experiments import Experiment
from scripts.crop_zoo.image_collections import (
    TRAINING_COLLECTIONS,
    create_views,
    get_source_class,
    hash_text,
    select_records,
)
from scripts.crop_zoo.taxonomy import ALL_CROPS

HEAD_DIRECTORY = ROOT / "runs/shipping/heads"
# The channel counts of the default backbone's last three maps.
MAP_CHANNELS = (192, 384, 768)
POOLED_WIDTH = MAP_CHANNELS[-1]
EPOCHS = 8
# In the branch's loss, the n images of one class in one collection each weigh n^-BRANCH_BALANCE.
BRANCH_BALANCE = 0.5
SEED = 0
BACKGROUND_CENTER_COUNT = 320


@dataclass(frozen=True)
class Head:
    """What a crop model adds to the backbone.

    Attributes:
        branch: The branch, in evaluation mode.
        classifier: The classifier of the probe's input and the branch's embedding.
        scorer: The OOD scorer of the backbone's pooled features.
    """

    branch: GHABranch
    classifier: nn.Linear
    scorer: RelativeDistance

    def compute_features(self, records: Sequence[Record]) -> Tensor:
        """Return the classifier's input (N, D) for `records`, on the CPU."""
        pooled = feature_cache.read_pooled_features(records)
        return torch.cat([pooled, embed_records(self.branch, records)], dim=1)

    @torch.no_grad()
    def compute_outputs(self, records: Sequence[Record]) -> tuple[Tensor, Tensor]:
        """Return the logits (N, num_classes) and the OOD scores (N,) of `records`."""
        features = self.compute_features(records)
        return self.classifier(features), self.scorer(features[:, :POOLED_WIDTH])

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the weights as they ship, under the model's keys, and the scorer's buffers."""
        modules = nn.ModuleDict({"branch": self.branch, "classifier": self.classifier})
        # Vectors stay in float32: they are small, and a variance may overflow in float16.
        weights = {k: x.half() if x.ndim > 1 else x for k, x in modules.state_dict().items()}
        buffers = {f"scorer.{key}": x for key, x in self.scorer.to_tensors().items()}
        return {key: x.cpu().contiguous() for key, x in (weights | buffers).items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Head:
        """Restore a head from the result of `to_tensors`."""
        class_count, feature_count = tensors["classifier.weight"].shape
        branch, classifier = GHABranch(MAP_CHANNELS), nn.Linear(feature_count, class_count)
        weights = {key: x for key, x in tensors.items() if not key.startswith("scorer.")}
        nn.ModuleDict({"branch": branch, "classifier": classifier}).load_state_dict(weights)
        scorer = RelativeDistance.from_tensors(tensors, prefix="scorer.")
        return cls(branch.to(resolve_device(None)).eval(), classifier, scorer)


class WeightedCrossEntropy(nn.Module):
    """A loss whose targets are image indices, so that each image has a class and a weight.

    Args:
        class_indices: The class (N,) of each image.
        weights: The weight (N,) of each image.
    """

    def __init__(self, class_indices: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.class_indices = nn.Buffer(class_indices)
        self.weights = nn.Buffer(weights / weights.mean())

    def forward(self, logits: Tensor, image_indices: Tensor) -> Tensor:
        """Return the weighted mean loss of `logits` (B, num_classes) for `image_indices` (B,)."""
        targets = self.class_indices[image_indices]
        losses = F.cross_entropy(
            logits, targets, reduction="none", label_smoothing=BRANCH_LABEL_SMOOTHING
        )
        return (losses * self.weights[image_indices]).mean()


def get_head_path(experiment: Experiment) -> Path:
    """Return the head's file, whose name changes with the training images and their classes."""
    digests = [record.digest for record in experiment.train]
    key = hash_text(str([digests, experiment.get_targets(experiment.train)])) % 10**8
    return HEAD_DIRECTORY / f"{experiment.name}-{key}.safetensors"


def ensure_head(experiment: Experiment) -> Head:
    """Load the head of `experiment`, after training and saving it if it is missing."""
    path = get_head_path(experiment)
    if not path.exists():
        HEAD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        write_new_files({path: safetensors.torch.save(train_head(experiment).to_tensors())})
    return Head.from_tensors(safetensors.torch.load_file(path))


def train_head(experiment: Experiment) -> Head:
    """Train a head as `pestzoo train --recipe probe` does, but with weights by collection.

    A record's label names its collection too. So the probe gives a class the same total weight in
    each collection that has it, and an image's source does not favor one shared class over another.
    """
    records = [*experiment.train, *create_views(experiment.train)]
    pooled = feature_cache.read_pooled_features(records)
    targets, class_count = torch.tensor(experiment.get_targets(records)), len(experiment.labels)
    probe = fit_probe_weights(pooled, targets, records, POOLED_WIDTH)

    torch.manual_seed(SEED)
    branch = GHABranch(MAP_CHANNELS).to(resolve_device(None))
    _, branch_classifier = train_branch(
        branch,
        lambda indices: feature_cache.read_maps([records[index] for index in indices.tolist()]),
        torch.arange(len(records)),
        WeightedCrossEntropy(targets, compute_sample_weights(records, BRANCH_BALANCE)),
        class_count=class_count,
        seed=SEED,
        epochs=EPOCHS,
    )

    val = select_known_records(experiment, experiment.val)
    probe_weight, branch_weight = select_logit_weights(
        F.linear(feature_cache.read_pooled_features(val), *probe),
        F.linear(embed_records(branch, val), *branch_classifier),
        torch.tensor(experiment.get_targets(val)),
    )
    columns = [probe_weight * probe.weight, branch_weight * branch_classifier.weight]
    classifier = nn.Linear(pooled.shape[1] + branch.num_features, class_count)
    bias = probe_weight * probe.bias + branch_weight * branch_classifier.bias
    classifier.load_state_dict({"weight": torch.cat(columns, dim=1), "bias": bias})
    return Head(branch, classifier, _fit_scorer(experiment, pooled, targets))


def select_known_records(experiment: Experiment, records: list[Record]) -> list[Record]:
    """Return those `records` whose class the model of `experiment` has."""
    targets = experiment.get_targets(records)
    return [record for record, target in zip(records, targets, strict=True) if target >= 0]


@torch.no_grad()
def embed_records(branch: Any, records: Sequence[Record]) -> Tensor:
    """Return the embeddings (N, D) that `branch` gives the cached maps of `records`, on the CPU."""
    device = next(branch.parameters()).device
    batches = map(feature_cache.read_maps, batched(records, BATCH_SIZE))
    return torch.cat([branch([x.to(device).float() for x in maps]).cpu() for maps in batches])


def _fit_scorer(experiment: Experiment, pooled: Tensor, targets: Tensor) -> RelativeDistance:
    """Fit the OOD scorer against the other crops of every collection that is not left out."""
    features = pooled[:, :POOLED_WIDTH]
    if experiment.model == ALL_CROPS:  # It has no other crops, and uses their space for its own.
        center_count = CENTER_COUNT + BACKGROUND_CENTER_COUNT
        return fit_relative_distance(features, targets, features[:0], center_count)
    collections = [name for name in TRAINING_COLLECTIONS if name != experiment.held_out]
    records = [
        record
        for record in select_records(ALL_CROPS, collections, "train")
        if not get_source_class(record).is_in_scope(experiment.model)
    ]
    labels = sorted({record.label for record in records})
    background = compute_cluster_centers(
        F.normalize(feature_cache.read_pooled_features(records)[:, :POOLED_WIDTH]),
        torch.tensor([labels.index(record.label) for record in records]),
        BACKGROUND_CENTER_COUNT,
    )
    return fit_relative_distance(features, targets, background)
