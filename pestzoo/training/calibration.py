"""Calibration during a run: which images the OOD scorers and the thresholds are fitted to."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pestzoo.data.records import Record
from pestzoo.data.training_set import sample_balanced
from pestzoo.models.adapters import TimmAdapter
from pestzoo.models.features import Features
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.uncertainty.calibration import Calibration, fit_calibration
from pestzoo.uncertainty.mahalanobis import fit_mahalanobis_distance
from pestzoo.uncertainty.ood import MIN_SAMPLES_PER_CLASS, OodScorer, compute_ood_scores
from pestzoo.uncertainty.relative import fit_relative_distance

# After the weights change, the OOD scorers are fitted to a new pass over a sample of the training
# images. The epoch's own features cannot be used, as they depend on batch statistics. The sample
# has at least this many images in total, per class, and as a fraction of the training set.
MIN_SAMPLE_SIZE = 256
MIN_SAMPLE_SIZE_PER_CLASS = 4
MIN_SAMPLE_FRACTION = 0.1
# The default backbone's relative distance needs more images, as it fits many cluster centers.
MIN_RELATIVE_SAMPLE_SIZE = 768
# The probe extracts features of every training image, so a larger sample costs it no extra pass.
MIN_PROBE_SAMPLE_SIZE = 4096
# The number of images in each split that are also read perturbed, without and with `views`.
PERTURBED_COUNT = 128
PERTURBED_COUNT_WITH_VIEWS = 1024

type ScorerFitter = Callable[[Tensor, Tensor], OodScorer]


class Calibrator:
    """Fits OOD scorers to training images, and the temperature and thresholds to validation images.

    Args:
        extractor: Extracts the features of the run's images.
        calibration: The calibration to continue from. Its scorers are kept until they are updated.

    Attributes:
        probe_sample: The training images whose OOD features the probe's pass should keep.
        perturbed_records: The perturbed training images that the scorers are also fitted to.
    """

    def __init__(self, extractor: FeatureExtractor, calibration: Calibration) -> None:
        self._extractor, self._scorers = extractor, dict(calibration.ood_scorers)
        dataset = extractor.dataset
        records = list({record.identity: record for record in dataset.train_records}.values())
        class_counts = Counter(record.label for record in records)
        size = max(
            MIN_SAMPLE_SIZE_PER_CLASS * len(class_counts), round(MIN_SAMPLE_FRACTION * len(records))
        )
        self._sample = sample_balanced(records, max(size, MIN_SAMPLE_SIZE))
        self._relative_sample = sample_balanced(records, max(size, MIN_RELATIVE_SAMPLE_SIZE))
        self.probe_sample = set(sample_balanced(records, max(size, MIN_PROBE_SAMPLE_SIZE)))

        # In a smaller class, an image and its view would count as two images, and the checkpoint
        # would store a center that reveals that one image's features.
        eligible = [r for r in records if class_counts[r.label] >= MIN_SAMPLES_PER_CLASS]
        count = PERTURBED_COUNT_WITH_VIEWS if dataset.view_records else PERTURBED_COUNT
        self.perturbed_records = _sample_views(eligible, count)
        self._perturbed_val_records = _sample_views(list(dict.fromkeys(dataset.val_records)), count)
        self._perturbed_val_features: dict[str, Tensor] = {}
        for reserved in (self._sample, self.perturbed_records, self._perturbed_val_records):
            dataset.mark_for_caching(extractor.context.shard(reserved))

    def fit_scorers(
        self, member: TimmAdapter, features: Features, fit_scorer: ScorerFitter | None = None
    ) -> None:
        """Fit the OOD scorers of `member` to its `features` of unaugmented training images.

        `fit_scorer` replaces the result of `select_scorer_fitter`.
        """
        fit_scorer = fit_scorer or select_scorer_fitter(member)
        perturbed = self._extractor.extract(member, self.perturbed_records)
        targets = torch.cat([features.targets, perturbed.targets])
        for layer_name in member.ood_layers:
            self._perturbed_val_features.pop(layer_name, None)
            inputs = torch.cat([features.ood[layer_name], perturbed.ood[layer_name]])
            if inputs.isfinite().all():  # Otherwise validation reports the divergence.
                self._scorers[layer_name] = fit_scorer(inputs, targets)

    def update_scorers(
        self, members: Sequence[TimmAdapter], changed: Container[TimmAdapter]
    ) -> None:
        """Extract features and fit scorers for each of `members` that is `changed` or has none."""
        for member in members:
            if member in changed or not self._scorers.keys() >= member.ood_layers.keys():
                sample = self._relative_sample if member.has_default_backbone else self._sample
                self.fit_scorers(member, self._extractor.extract(member, sample))

    def calibrate(self, members: Sequence[TimmAdapter], validation: Features) -> Calibration:
        """Fit the temperature and the thresholds, with the current scorers.

        Args:
            members: The members that the model consists of so far.
            validation: Their summed logits and OOD features on the validation images.
        """
        logits, scorers, cached = validation.logits, self._scorers, self._perturbed_val_features
        scores, perturbed_scores = compute_ood_scores(scorers, validation.ood, logits), None
        if self._perturbed_val_records and scorers:
            for member in members:
                if not cached.keys() >= member.ood_layers.keys():
                    cached.update(self._extractor.extract(member, self._perturbed_val_records).ood)
            perturbed_scores = compute_ood_scores(scorers, cached, logits)
        return fit_calibration(logits, scores, validation.targets, scorers, perturbed_scores)


def select_scorer_fitter(member: TimmAdapter) -> ScorerFitter:
    """Return the function that fits an OOD scorer of `member` to features and class indices."""
    return fit_relative_distance if member.has_default_backbone else fit_mahalanobis_distance


def _sample_views(records: Sequence[Record], max_count: int) -> list[Record]:
    return [replace(record, view=1) for record in sample_balanced(records, max_count)]
