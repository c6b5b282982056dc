"""`TrainingPlan`, and the pure functions that make a run's decisions."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from timm.layers import to_2tuple

from pestzoo._utils.devices import is_channels_last_faster
from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option
from pestzoo.data.augmentation import AugmentationPolicy
from pestzoo.training.options import RECIPE_FIELDS, TrainingOptions
from pestzoo.training.recipe import Recipe, ScheduleName
from pestzoo.training.summaries import DataSummary, Hardware, ModelSummary
from pestzoo.training.time_budget import TimeBudget

DEFAULT_MODEL = "gha_net"
# Above this many images of 224 px for two CPU cores, the default model gets a faster backbone.
MAX_IMAGES_FOR_DEFAULT_BACKBONE = 20_000
FAST_BACKBONE = "mobilenetv3_large_100.ra_in1k"
# The default for a run with `model_kwargs`, without pretrained weights or without a probe.
SMALL_PAPER_MODEL = "am_msff_r18"
DEFAULT_STUDENT = "efficientnet_lite0.ra_in1k"

# Cross-validate below 200 images: `val_fraction=0.15` would leave fewer than 30 validation images.
MIN_IMAGES_FOR_HOLDOUT = 200
DEFAULT_FOLD_COUNT = 10
MAX_EPOCHS = 20
# If fewer epochs of the whole model fit in the budget, this fraction of its layers is frozen.
MIN_UNFROZEN_EPOCHS = 8
FROZEN_FRACTION = 1 / 3
# The early-stopping interval, as a fraction of the epochs. Under 3 epochs show no measurable gain.
STOPPING_INTERVAL_FRACTION = 0.25
MIN_STOPPING_INTERVAL = 3
# The probe is overconfident on augmented images, so its unscaled loss would disrupt the backbone.
PROBE_LOGIT_SCALE = 0.3
BRANCH_LABEL_SMOOTHING = 0.1
# A backbone learns at 0.1 times `lr` if its weights have the standard deviation of torchvision's
# ResNet-50, 0.02.
BASE_LR_SCALE = 0.1
BASE_WEIGHT_STD = 0.02
# A checkpoint's trained branch depends on the backbone's features, so they must change slowly.
TRAINED_BRANCH_LR_FACTOR = 0.5
# A student has to learn new features, so it needs several epochs and a high learning rate.
MIN_STUDENT_EPOCHS = 5
STUDENT_LR_SCALE = 0.6
# The first half of the default student's layers takes over half of a CPU's training step.
STUDENT_FROZEN_FRACTION = 0.5


@dataclass(frozen=True)
class TrainingPlan:
    """Every decision of a run. A field that `Recipe` also has is that field's resolved value.

    Attributes:
        precision: The precision of the forward passes in training.
        channels_last: Whether fine-tuning uses that memory format.
        tuned_member_count: How many members are fine-tuned. A fitted partner stays frozen.
        separate_heads: Whether fine-tuning gives the probe and the branch a loss each.
        continues_branch: Whether fine-tuning starts from a checkpoint's branch and classifier.
    """

    probe: bool
    views: int
    folds: int
    epochs: int
    patience: int
    batch_size: int
    sampler: str
    augment: AugmentationPolicy
    zoom: float
    seed: int
    loss: str
    label_smoothing: float
    optimizer: str
    lr: float
    backbone_lr_scale: float
    layer_decay: float
    weight_decay: float
    schedule: ScheduleName
    warmup: float
    frozen: float
    frozen_statistics: bool
    softening: float
    precision: str
    channels_last: bool
    tuned_member_count: int
    separate_heads: bool
    continues_branch: bool

    def apply_to(self, options: TrainingOptions) -> TrainingOptions:
        """Return `options` with these decisions, from which a resumed run gets the same plan."""
        resolved = {name: value for name, value in asdict(self).items() if name in RECIPE_FIELDS}
        recipe = replace(options.recipe, **resolved)
        return replace(options, recipe=recipe, precision=self.precision)


def select_model(options: TrainingOptions, image_count: int, hardware: Hardware) -> TrainingOptions:
    """Return `options` with a model: the requested one, or the default for this workload.

    Args:
        options: The requested options.
        image_count: The number of training and validation images.
        hardware: The hardware.
    """
    if options.model is not None:
        return options
    if options.teacher is not None:
        return replace(options, model=DEFAULT_STUDENT)
    if options.model_kwargs or not (options.pretrained and options.recipe.probe):
        return replace(options, model=SMALL_PAPER_MODEL)
    workload = image_count * math.prod(to_2tuple(options.recipe.img_size or 224)) / 224**2
    is_too_slow = workload > MAX_IMAGES_FOR_DEFAULT_BACKBONE * hardware.relative_speed
    model_kwargs = {"backbone": FAST_BACKBONE} if is_too_slow else {}
    return replace(options, model=DEFAULT_MODEL, model_kwargs=model_kwargs)


def select_fold_count(
    recipe: Recipe, model: ModelSummary, distinct_count: int, has_val_split: bool
) -> int:
    """Return the maximum number of cross-validation folds, or 0 to use validation images.

    Args:
        recipe: The requested recipe.
        model: The model.
        distinct_count: The number of images outside the test split, without duplicates.
        has_val_split: Whether the data has its own validation split.

    Raises:
        PestzooError: `recipe.folds` is set, but this run cannot be cross-validated.
    """
    is_possible = recipe.probe and not (
        model.probe_skip_reason or len(model.member_flops) > 1 or has_val_split or recipe.views
    )
    if recipe.folds and (recipe.epochs or not is_possible):
        raise PestzooError(
            f"folds={recipe.folds} requires the probe of a single pretrained model, without epochs "
            "or views, on data that has no validation split."
        )
    if recipe.folds is not None:
        return recipe.folds
    # A checkpoint's trained classifier and branch are replaced only if `epochs=0` requests it.
    has_new_branch = model.has_branch and not model.has_fitted_classifier
    is_probe_only = recipe.epochs == 0 or (
        recipe.epochs is None and has_new_branch and model.teacher_flops is None
    )
    has_default_split = recipe.val_fraction == Recipe.val_fraction
    is_small = distinct_count < MIN_IMAGES_FOR_HOLDOUT
    return DEFAULT_FOLD_COUNT * (is_possible and is_probe_only and has_default_split and is_small)


def validate_probe_options(recipe: Recipe, model: ModelSummary) -> None:
    """Raise a `PestzooError` if `recipe` has options that need a probe, and none is fitted."""
    if recipe.epochs == 0 and model.probe_skip_reason:
        raise PestzooError(
            f"Cannot fit only the classifier ({format_option('epochs', 0)}) of this model: "
            f"{model.probe_skip_reason}. Choose another model, or train for at least one epoch."
        )
    if recipe.views and (reason := _get_probe_skip_reason(recipe, model)):
        hint = f"Omit {format_option('views')}"
        if not model.probe_skip_reason:
            hint += (
                f", or pass {format_option('recipe', 'probe')} without {format_option('epochs')}"
            )
        raise PestzooError(
            f"{format_option('views', recipe.views)} applies to the probe and the branch, and this "
            f"run has no probe: {reason}. {hint}."
        )


def validate_student(recipe: Recipe, model: ModelSummary) -> None:
    """Raise a `PestzooError` if `model` has a teacher, and `recipe` or `model` cannot use one."""
    if model.teacher_flops is None:
        return
    option = format_option("teacher")
    if len(model.member_flops) > 1:
        raise PestzooError(
            f"An ensemble cannot be the student of {option}. Omit {format_option('model')}, or "
            "pass a single model."
        )
    if recipe.epochs == 0 or recipe.folds:
        raise PestzooError(
            f"{option} applies to epochs, and this recipe has none. Omit "
            f"{format_option('recipe')}, or set {format_option('epochs')} above 0."
        )


def _apply_student_defaults(recipe: Recipe, budget: TimeBudget, model: ModelSummary) -> Recipe:
    """Set the fields that `recipe` leaves at None, where a student needs other values."""
    frozen = _get_value_or_default(recipe.frozen, STUDENT_FROZEN_FRACTION)
    epochs = int(budget.count_epochs(frozen * model.has_pretrained_weights))
    defaults = {
        "epochs": min(MAX_EPOCHS, max(MIN_STUDENT_EPOCHS, epochs)),
        "frozen": frozen,
        "frozen_statistics": False,
        "label_smoothing": 0.0,
        "backbone_lr_scale": STUDENT_LR_SCALE,
    }
    unset: dict[str, Any] = {k: x for k, x in defaults.items() if getattr(recipe, k) is None}
    return replace(recipe, **unset)


def resolve_training_plan(
    recipe: Recipe, data: DataSummary, model: ModelSummary, hardware: Hardware
) -> TrainingPlan:
    """Resolve the fields that `recipe` leaves at None, except `img_size`, which the model sets.

    Args:
        recipe: The requested recipe. Fields that are set are kept, unless they cannot apply.
        data: The data, after it has been split.
        model: The model.
        hardware: The hardware.

    Returns:
        The plan. Resolving the recipe of `TrainingPlan.apply_to` gives the same plan again.
    """
    # Without validation images, nothing could select an epoch. Fine-tuning an adapted model would
    # make it forget the classes that have no images.
    if data.fold_count or model.is_adapted:
        recipe = replace(recipe, epochs=0)
    probe = not _get_probe_skip_reason(recipe, model)
    separate_heads = model.has_branch and probe and not model.is_adapted
    continues_branch = model.has_branch and model.has_fitted_classifier and not probe
    starts_fitted = probe or model.has_fitted_classifier
    tuned_member_count = 1 if starts_fitted else len(model.member_flops)

    budget = TimeBudget(data, model, hardware, tuned_member_count, probe, recipe.views)
    if model.teacher_flops is not None:
        recipe = _apply_student_defaults(recipe, budget, model)
    stops_early = (
        (separate_heads or continues_branch) and recipe.epochs is None and recipe.patience is None
    )
    # The first early-stopping interval is often the last, so freezing keeps it short.
    min_epochs = MAX_EPOCHS if stops_early else MIN_UNFROZEN_EPOCHS
    default_frozen = FROZEN_FRACTION if budget.count_epochs(0) < min_epochs else 0.0
    frozen = (
        _get_value_or_default(recipe.frozen, default_frozen)
        if model.has_pretrained_weights
        else 0.0
    )
    epochs = _get_value_or_default(
        recipe.epochs, min(MAX_EPOCHS, max(1, round(budget.count_epochs(frozen))))
    )
    epochs, patience = align_to_intervals(epochs) if stops_early else (epochs, recipe.patience or 0)

    # Softening only the main member of an ensemble would let its partner dominate the logits.
    softens = probe and len(model.member_flops) == 1
    label_smoothing = BRANCH_LABEL_SMOOTHING if separate_heads else 0.0
    backbone_lr_scale = _compute_backbone_lr_scale(model, continues_branch)
    return TrainingPlan(
        probe=probe,
        views=recipe.views,
        folds=data.fold_count,
        epochs=epochs,
        patience=patience,
        batch_size=recipe.batch_size,
        sampler=recipe.sampler,
        augment=recipe.augment,
        zoom=recipe.zoom,
        seed=recipe.seed,
        loss=recipe.loss,
        label_smoothing=_get_value_or_default(recipe.label_smoothing, label_smoothing),
        optimizer=recipe.optimizer,
        lr=recipe.lr,
        backbone_lr_scale=_get_value_or_default(recipe.backbone_lr_scale, backbone_lr_scale),
        layer_decay=recipe.layer_decay,
        weight_decay=recipe.weight_decay,
        # Early stopping compares epochs that end at a low learning rate.
        schedule=recipe.schedule or ("restarts" if patience else "cosine"),
        warmup=recipe.warmup,
        frozen=frozen,
        # Batch statistics would give other features than those that the classifier was fitted to.
        frozen_statistics=_get_value_or_default(recipe.frozen_statistics, starts_fitted),
        softening=_get_value_or_default(recipe.softening, PROBE_LOGIT_SCALE if softens else 1.0),
        precision=hardware.precision,
        channels_last=model.supports_channels_last
        and is_channels_last_faster(hardware.device_type, hardware.precision),
        tuned_member_count=tuned_member_count,
        separate_heads=separate_heads,
        continues_branch=continues_branch,
    )


def align_to_intervals(epochs: int) -> tuple[int, int]:
    """Return `epochs`, rounded down to whole early-stopping intervals, and the interval."""
    min_interval = max(MIN_STOPPING_INTERVAL, round(STOPPING_INTERVAL_FRACTION * epochs))
    interval_count = max(1, epochs // min_interval)
    interval = epochs // interval_count
    return interval * interval_count, interval


def _get_probe_skip_reason(recipe: Recipe, model: ModelSummary) -> str:
    """Return why the run fits no probe, or "" if it fits one."""
    if not recipe.probe:
        return "its recipe has none"
    if model.has_fitted_classifier and recipe.epochs != 0:
        return "it keeps the checkpoint's classifier"
    return model.probe_skip_reason


def _compute_backbone_lr_scale(model: ModelSummary, continues_branch: bool) -> float:
    """Scale the backbone's learning rate with the magnitude of its weights.

    Batch normalization cancels that magnitude, while Adam's step size ignores it. So weights ten
    times as large need ten times the learning rate, and published ResNets differ by more than that.
    """
    scale = BASE_LR_SCALE * (TRAINED_BRANCH_LR_FACTOR if continues_branch else 1)
    return scale * max(1, model.conv_weight_std / BASE_WEIGHT_STD)


def _get_value_or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value
