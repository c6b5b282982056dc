"""`Recipe`, the public training hyperparameters, and the named recipes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from timm.optim import list_optimizers

from pestzoo._utils.errors import PestzooError
from pestzoo.checkpoint.limits import MAX_INPUT_SIDE
from pestzoo.data.augmentation import AugmentationPolicy
from pestzoo.data.batch_samplers import BATCH_SAMPLERS, MIN_MICRO_BATCH_SIZE, SAMPLES_PER_CLASS
from pestzoo.training.criteria import CUSTOM_LOSS, LOSSES

CROP_MODES = ("center", "squash", "border")
ScheduleName = Literal["cosine", "restarts", "exponential"]


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters for any model and data. The defaults are the recipe "default".

    A field that is None is resolved from the data, the model and the hardware.

    Attributes:
        epochs: The number of fine-tuning epochs. None selects as many as fit in about 25 minutes.
        batch_size: The number of images in an optimizer step, over all processes.
        img_size: The input's side in pixels, or its height and width. None takes the model's.
        crop_mode: How an image is fitted to the input's shape: "squash", "center" or "border".
        augment: The augmentation policy: "zoom-flip", "zoom-flip-jitter" or "crop".
        loss: "cross-entropy", "balanced-focal", "focal", "effective", "logit" or "group". A
            run that is given a loss module records "custom".
        label_smoothing: The label smoothing of a named loss. None is 0.1 if the run fits a probe
            and the model has a branch, and 0 otherwise.
        optimizer: Any name in `timm.optim.list_optimizers()`.
        lr: The peak learning rate of the classifier and the added modules.
        backbone_lr_scale: The learning rate of the pretrained weights, as a multiple of `lr`. None
            derives it from their standard deviation.
        weight_decay: The weight decay, which does not apply to norms, biases and GeM's exponent.
        schedule: "cosine"; "restarts", which restarts the cosine every `patience` epochs (every
            epoch if that is 0) at 0.8 times the previous peak; or "exponential", which multiplies
            the learning rate by 0.96 after each epoch. None is "restarts" if the run can stop
            early, and "cosine" otherwise.
        val_fraction: The fraction of each class to validate on, if there is no validation split.
        folds: The maximum number of folds in which the probe is cross-validated, or 0 to hold out
            validation images. None is 10 for under 200 images without a validation split, provided
            that `epochs` is 0, or is None and the model has a branch.
        test_fraction: The fraction of each class to hold out for `evaluate`.
        seed: The seed of new weights, batch order and augmentation. The split does not use it.
        sampler: "shuffle", or "class-balanced" for batches with 4 images of each sampled class.
        warmup: The fraction of a cosine cycle's steps over which the learning rate rises.
        probe: Fit the classifier to frozen features before fine-tuning, if the model allows it.
        views: The number of perturbed views of each image (rotated, padded, blurred, re-exposed or
            recompressed) that the probe and the branch also train on. Each costs one forward pass
            over the training images.
        frozen: The fraction of the pretrained layers to freeze, counted from the input. None
            freezes a third if few epochs fit in the time budget, and none otherwise.
        frozen_statistics: Freeze the running statistics of all pretrained batch norms. None does
            so if fine-tuning starts from a fitted classifier.
        layer_decay: The factor on the backbone's learning rate for each block below the head.
        zoom: The minimum fraction of an image's area that a random crop keeps.
        softening: The factor on the probe's weights before the first epoch. None is 0.3, or 1 for
            an ensemble.
        patience: The interval of early stopping, in epochs: the run stops unless the last interval
            raised the validation accuracy by more than its noise. 0 disables early stopping. None
            is 3 to 5 if `epochs` is None and the model has a branch, and 0 otherwise.

    Raises:
        PestzooError: A field is outside its valid range.
    """

    epochs: int | None = None
    batch_size: int = 16
    img_size: int | Sequence[int] | None = None
    crop_mode: str = "squash"
    augment: AugmentationPolicy = "zoom-flip"
    loss: str = "cross-entropy"
    optimizer: str = "adamw"
    lr: float = 1e-3
    backbone_lr_scale: float | None = None
    weight_decay: float = 0.01
    schedule: ScheduleName | None = None
    val_fraction: float = 0.15
    test_fraction: float = 0.0
    seed: int = 0
    sampler: str = "shuffle"
    warmup: float = 0.1
    probe: bool = True
    frozen: float | None = None
    frozen_statistics: bool | None = None
    layer_decay: float = 1.0
    zoom: float = 0.5
    softening: float | None = None
    patience: int | None = None
    folds: int | None = None
    views: int = 0
    label_smoothing: float | None = None

    def __post_init__(self) -> None:
        self._validate_choices()
        self._validate_integers()
        self._validate_fractions()
        self._validate_img_size()

    def _validate_choices(self) -> None:
        choices = {
            "crop_mode": CROP_MODES,
            "augment": get_args(AugmentationPolicy),
            "sampler": tuple(BATCH_SAMPLERS),
            "loss": (*LOSSES, CUSTOM_LOSS),
        }
        if self.schedule is not None:
            choices["schedule"] = get_args(ScheduleName)
        for name, values in choices.items():
            self._require(name, getattr(self, name) in values, f"one of {', '.join(values)}")
        is_optimizer = self.optimizer.lower() in list_optimizers()
        self._require("optimizer", is_optimizer, "one of timm.optim.list_optimizers()")
        self._require("probe", isinstance(self.probe, bool), "True or False")
        is_flag = isinstance(self.frozen_statistics, bool | None)
        self._require("frozen_statistics", is_flag, "True, False or None")

    def _validate_integers(self) -> None:
        minimums = {"batch_size": MIN_MICRO_BATCH_SIZE, "seed": 0, "views": 0}
        if self.epochs is not None:
            minimums["epochs"] = 0 if self.probe else 1
        if self.patience is not None:
            minimums["patience"] = 0
        for name, minimum in minimums.items():
            is_valid = is_integer_in_range(getattr(self, name), minimum)
            self._require(name, is_valid, f"an integer of at least {minimum}")
        is_fold_count = not self.folds or is_integer_in_range(self.folds, 2)
        self._require("folds", is_fold_count, "0, or an integer of at least 2")
        if self.sampler == "class-balanced":
            class_count, remainder = divmod(self.batch_size, SAMPLES_PER_CLASS)
            expected = (
                f"a multiple of {SAMPLES_PER_CLASS} and at least {2 * SAMPLES_PER_CLASS} with the "
                "class-balanced sampler"
            )
            self._require("batch_size", class_count > 1 and not remainder, expected)

    def _validate_fractions(self) -> None:
        for name in ("frozen", "label_smoothing", "warmup"):
            self._require(name, 0 <= (getattr(self, name) or 0) < 1, "in [0, 1)")
        for name in ("backbone_lr_scale", "weight_decay"):
            self._require(name, 0 <= (getattr(self, name) or 0) < math.inf, "finite and at least 0")
        self._require("lr", 0 < self.lr < math.inf, "finite and above 0")
        self._require("softening", self.softening is None or 0 < self.softening <= 1, "in (0, 1]")
        self._require("layer_decay", 0 < self.layer_decay <= 1, "in (0, 1]")
        self._require("zoom", 0.05 <= self.zoom <= 1, "in [0.05, 1]")
        self._require("val_fraction", 0 < self.val_fraction < 1, "in (0, 1)")
        maximum = 1 - self.val_fraction
        self._require("test_fraction", 0 <= self.test_fraction < maximum, f"in [0, {maximum:g})")

    def _validate_img_size(self) -> None:
        if (size := self.img_size) is None:
            return
        sides = size if isinstance(size, tuple | list) else (size, size)
        is_size = len(sides) == 2 and all(is_integer_in_range(x, 8, MAX_INPUT_SIDE) for x in sides)
        expected = f"an integer from 8 to {MAX_INPUT_SIDE}, or a height and a width"
        self._require("img_size", is_size, expected)
        is_supported = sides[0] == sides[1] or self.crop_mode != "center"
        self._require("img_size", is_supported, "square if crop_mode is 'center'")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise PestzooError(f"{name} must be {expected}, got {getattr(self, name)!r}.")


def is_integer_in_range(value: object, minimum: int, maximum: float = math.inf) -> bool:
    """Return whether `value` is an `int` from `minimum` to `maximum`, inclusive."""
    return isinstance(value, int) and minimum <= value <= maximum


RECIPES = {
    "default": Recipe(),
    "probe": Recipe(epochs=0),
    "am-msff": Recipe(
        epochs=100,
        batch_size=64,
        img_size=256,
        crop_mode="center",
        augment="crop",
        loss="balanced-focal",
        optimizer="adam",
        lr=1e-4,
        backbone_lr_scale=1.0,
        weight_decay=0.0,
        schedule="exponential",
        probe=False,
        frozen=0.0,
        frozen_statistics=False,
    ),
    "gha-net": Recipe(
        epochs=150,
        batch_size=16,
        img_size=448,
        crop_mode="center",
        augment="zoom-flip-jitter",
        sampler="class-balanced",
        loss="group",
        optimizer="momentum",  # SGD with a momentum of 0.9; timm's "sgd" is Nesterov's
        lr=1e-3,
        backbone_lr_scale=1.0,
        weight_decay=1e-3,
        schedule="cosine",
        warmup=0.0,
        zoom=0.5,
        probe=False,
        frozen=0.0,
        frozen_statistics=False,
    ),
}
