"""The branch stage: a linear probe, and then the branch on the maps that its pass has cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo._utils.logging import format_option, log_info, log_warning
from pestzoo.data.records import Record
from pestzoo.data.training_set import sample_balanced
from pestzoo.models.adapters import BranchedAdapter
from pestzoo.training.branch_training import BATCH_SIZE, select_logit_weights, train_branch
from pestzoo.training.logistic_regression import LinearWeights
from pestzoo.training.map_cache import MapCache, compute_cache_capacity
from pestzoo.training.stages.base import TrainingRun
from pestzoo.training.stages.linear_probe import PROBE_DESCRIPTION, LinearProbeStage

# With fewer training images, the branch would get too few steps.
MIN_BRANCH_IMAGES = 4 * BATCH_SIZE
TOO_FEW_IMAGES_MESSAGE = "The branch is not trained, as there are too few images."


@dataclass(frozen=True)
class BranchStage(LinearProbeStage):
    """Fits the probe and trains the branch of a `Branched` member, as one history row."""

    def describe(self, run: TrainingRun) -> str:
        return f"{PROBE_DESCRIPTION}, then the branch"

    def train(self, run: TrainingRun) -> None:
        member = cast(BranchedAdapter, run.network.members[self.member_index])
        dataset = run.extractor.dataset
        records = [*dataset.train_records, *dataset.view_records]
        directory = run.scratch_directory
        map_records = set(run.context.run_on_main(select_map_records, member, records, directory))
        with MapCache(directory) as cache:
            row = self._fit(run, map_records, cache.append)
            targets = dataset.get_targets(record for record in records if record in map_records)
            branch = _train_on_main(run, member, cache, torch.tensor(targets)) if targets else None
        if branch:
            if _add_to_classifier(run, member, branch):
                row["step"] = "branch"
            else:
                log_info("The branch gets the weight 0, as it did not lower the validation loss.")
        else:
            log_info(TOO_FEW_IMAGES_MESSAGE)
        self._save(run, row, is_validated=bool(map_records))


def select_map_records(
    member: BranchedAdapter, records: Sequence[Record], directory: Path
) -> Sequence[Record]:
    """Return the `records` whose maps to cache for the branch of `member`.

    They are none if they are too few to train on, and a class-balanced sample if the disk of
    `directory` is too full for all.
    """
    if sum(not record.view for record in records) < MIN_BRANCH_IMAGES:
        return []
    capacity = compute_cache_capacity(directory, member.branch_input_numel)
    if capacity >= len(records):
        return records
    log_warning(
        f"The feature maps of only {capacity} of the {len(records)} images fit in {directory}, so "
        f"the branch trains on a sample. {format_option('state_dir')} can select a larger disk."
    )
    return sample_balanced(records, capacity) if capacity >= BATCH_SIZE else []


def _train_on_main(
    run: TrainingRun, member: BranchedAdapter, cache: MapCache, targets: Tensor
) -> LinearWeights:
    """Train the branch on rank 0, load it in every process, and return its classifier."""
    class_count = len(run.network.labels)
    state, classifier = run.context.run_on_main(
        train_branch,
        member.branch,
        cache.read,
        targets,
        run.create_criterion(targets.bincount(minlength=class_count).tolist()),
        class_count=class_count,
        seed=run.plan.seed,
        bfloat16=run.plan.precision == "bfloat16",
    )
    member.branch.load_state_dict(state)
    return classifier


def _add_to_classifier(run: TrainingRun, member: BranchedAdapter, branch: LinearWeights) -> bool:
    """Select the weight of the `branch` classifier by validation. Return whether it is not 0."""
    classifier = member.classifier
    parameters = (classifier.weight[:, : member.probe_width], classifier.bias)
    probe = LinearWeights(*(x.detach().to("cpu", copy=True) for x in parameters))
    _write_classifier(classifier, probe, branch, (0, 1))
    features = run.validator.validate([member], changed=[member], epoch=0).features
    probe_logits, branch_logits = F.linear(features.pooled, *probe), features.logits
    weights = run.context.run_on_main(
        select_logit_weights, probe_logits, branch_logits, features.targets
    )
    _write_classifier(classifier, probe, branch, weights)
    run.validator.replace_logits(member, weights[0] * probe_logits + weights[1] * branch_logits)
    return weights[1] > 0


@torch.no_grad()
def _write_classifier(
    classifier: nn.Linear, probe: LinearWeights, branch: LinearWeights, weights: tuple[float, float]
) -> None:
    probe_weight, branch_weight = weights
    columns = [probe_weight * probe.weight, branch_weight * branch.weight]
    classifier.weight.copy_(torch.cat(columns, dim=1))
    classifier.bias.copy_(probe_weight * probe.bias + branch_weight * branch.bias)
