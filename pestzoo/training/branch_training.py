"""Training of a branch on cached feature maps, and its weight against the probe."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo._utils.devices import copy_to_device, create_autocast, seed_generators
from pestzoo._utils.logging import create_progress_bar
from pestzoo.training.logistic_regression import LinearWeights
from pestzoo.uncertainty.temperature import fit_temperature

EPOCHS = 10
# A larger dataset gets fewer epochs, down to `MIN_EPOCHS`, so that they have this many samples.
MAX_TOTAL_SAMPLES = 200_000
MIN_EPOCHS = 2
BATCH_SIZE = 32
PEAK_LR = 3e-3
WARMUP_FRACTION = 0.15
WEIGHT_DECAY = 0.05
DROPOUT = 0.2
# The probability that a batch's maps are cropped, and the crop's minimum side as a fraction.
CROP_PROBABILITY = 0.8
MIN_CROP_FRACTION = 0.55
# The candidate weights of the branch's logits. The probe's weight is 1 minus that.
BRANCH_WEIGHTS = (0.0, 1 / 3, 1 / 2, 2 / 3)


def train_branch(
    branch: Any,
    read_maps: Callable[[Tensor], Sequence[Tensor]],
    targets: Tensor,
    criterion: nn.Module,
    *,
    class_count: int,
    seed: int,
    bfloat16: bool = False,
    epochs: int | None = None,
) -> tuple[dict[str, Tensor], LinearWeights]:
    """Train a branch in place, with a linear classifier and a loss of its own.

    If its logits were added to those of a probe that already fits the images, it would get almost
    no gradient.

    Args:
        branch: A module from a list of maps to embeddings (B, `branch.num_features`).
        read_maps: Returns the cached maps, each (B, C, H, W), of the images at some indices (B,).
        targets: The class indices (N,).
        criterion: The loss.
        class_count: The number of classes.
        seed: The seed of the classifier's weights, the batch order and the crops.
        bfloat16: Compute in bfloat16 instead of float32.
        epochs: The number of epochs. The default is `EPOCHS`, or fewer for a large dataset.

    Returns:
        The branch's state dict and its classifier, on the CPU.
    """
    device, steps_per_epoch = next(branch.parameters()).device, len(targets) // BATCH_SIZE
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    seed_generators(seed, device)
    classifier = nn.Linear(branch.num_features, class_count)
    model = nn.Sequential(branch, nn.Dropout(DROPOUT), classifier).to(device).train()
    criterion = criterion.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
    epochs = epochs or min(EPOCHS, max(MIN_EPOCHS, MAX_TOTAL_SAMPLES // len(targets)))
    step_count = epochs * steps_per_epoch
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LR, step_count, pct_start=WARMUP_FRACTION
    )
    with torch.enable_grad(), create_progress_bar("Branch", step_count, delay=2) as progress_bar:
        for _ in range(epochs):
            order = torch.randperm(len(targets))[: steps_per_epoch * BATCH_SIZE]
            for rows in order.split(BATCH_SIZE):
                maps = [copy_to_device(x, device) for x in read_maps(rows)]
                maps = [x.to(dtype) for x in crop_maps_randomly(maps)]
                with create_autocast(device, "bfloat16" if bfloat16 else "float32"):
                    logits = model(maps)
                criterion(logits.float(), copy_to_device(targets[rows], device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                progress_bar.update()
    model.eval()
    state = {name: tensor.cpu() for name, tensor in branch.state_dict().items()}
    return state, LinearWeights(classifier.weight.detach().cpu(), classifier.bias.detach().cpu())


def crop_maps_randomly(maps: Sequence[Tensor]) -> list[Tensor]:
    """Crop the same random region of all `maps` (N, C, H, W), with `CROP_PROBABILITY`.

    This imitates a random crop of the image without another pass through the backbone.
    """
    if torch.rand(()) >= CROP_PROBABILITY:
        return list(maps)
    for dim in (2, 3):
        size = maps[-1].shape[dim]
        length = int(torch.randint(math.ceil(MIN_CROP_FRACTION * size), size + 1, ()))
        start = int(torch.randint(size - length + 1, ()))
        maps = [
            x.narrow(dim, start * x.shape[dim] // size, length * x.shape[dim] // size) for x in maps
        ]
    return list(maps)


def select_logit_weights(
    probe_logits: Tensor, branch_logits: Tensor, targets: Tensor
) -> tuple[float, float]:
    """Select the weights of the probe and the branch that minimize the validation loss.

    The loss decides, since the accuracy on a few hundred images is too noisy.

    Args:
        probe_logits: The probe's validation logits (N, num_classes).
        branch_logits: The branch's validation logits (N, num_classes).
        targets: The class indices (N,).

    Returns:
        The two weights, divided by the temperature that calibrates the weighted sum.
    """

    def calibrate_weights(branch_weight: float) -> tuple[float, float]:
        temperature = fit_temperature(probe_logits.lerp(branch_logits, branch_weight), targets)
        return (1 - branch_weight) / temperature, branch_weight / temperature

    def compute_loss(weights: tuple[float, float]) -> float:
        logits = weights[0] * probe_logits + weights[1] * branch_logits
        return F.cross_entropy(logits, targets).item()

    return min(map(calibrate_weights, BRANCH_WEIGHTS), key=compute_loss)
