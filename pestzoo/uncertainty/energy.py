"""The energy OOD score (Liu et al., 2020), which needs no training features."""

from torch import Tensor

from pestzoo.uncertainty.ood import OodScorer


class EnergyScore(OodScorer):
    """The score 1 / Σ exp(logit), from logits (B, C) to (B,).

    It suits a classifier such as "pests", whose classes were trained beside thousands of others, so
    that any other subject gets low logits. Store it under the key `LOGITS`.
    """

    def forward(self, logits: Tensor) -> Tensor:
        """Return the scores (B,) of `logits` (B, C)."""
        return self.compute_log_scores(logits).exp()

    def compute_log_scores(self, features: Tensor) -> Tensor:
        """Return the energy (B,) of the logits `features` (B, C)."""
        return -features.logsumexp(dim=1)
