"""Confidence calibration, out-of-distribution (OOD) detection and abstention.

- `temperature`: temperature scaling of the logits.
- `ood`: the `OodScorer` interface, which `mahalanobis`, `relative` and `energy` implement.
- `thresholds`: the confidence and OOD thresholds that decide when a model abstains.
- `calibration`: all three together, in the form that a checkpoint stores.
"""
