"""The steps before training: options, model, split and plan."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pestzoo.data.augmentation import BatchAugmentation, compute_window_size
from pestzoo.data.batch_samplers import BATCH_SAMPLERS, BatchPartition
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.decoding.cost import estimate_decode_seconds
from pestzoo.data.holdout import assign_splits, make_folds
from pestzoo.data.loader import TrainingLoader
from pestzoo.data.records import Record
from pestzoo.models.adapters import ModelAdapter
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.hardware import inspect_hardware, select_precision, validate_precision
from pestzoo.training.options import TrainingOptions
from pestzoo.training.plan import (
    TrainingPlan,
    resolve_training_plan,
    select_fold_count,
)
from pestzoo.training.resume import ResumeState
from pestzoo.training.summaries import DataSummary, ModelSummary
from pestzoo.training.trackers import validate_trackers

# The number of training images from whose headers the decoding time is estimated.
DECODE_SAMPLE_SIZE = 128


def resolve_options(
    explicit: Mapping[str, Any], previous: ResumeState | None, context: DistributedContext
) -> TrainingOptions:
    """Return the requested options, after checking that this machine supports them.

    Args:
        explicit: The options that the caller has set.
        previous: The state of the run that is resumed, which supplies the others.
        context: The run's processes.
    """
    if previous:
        explicit = previous.merge_options(explicit, inspect_hardware(context).fastest_precision)
    options = TrainingOptions.from_dict(explicit)
    validate_precision(options.precision, context.device)
    validate_trackers(options.log_with)
    partition = BatchPartition(world_size=context.world_size, accumulate=options.accumulate)
    is_class_balanced = options.recipe.sampler == "class-balanced"
    partition.validate_batch_size(options.recipe.batch_size, is_class_balanced=is_class_balanced)
    return options


def split_and_plan(
    records: Sequence[Record],
    options: TrainingOptions,
    adapter: ModelAdapter,
    model: ModelSummary,
    context: DistributedContext,
) -> tuple[list[Record], list[list[int]], TrainingPlan]:
    """Split the data, and resolve the plan, which depends on the size of each split.

    Args:
        records: The readable images.
        options: The requested options.
        adapter: The model, which is run once to check its precision.
        model: Its summary.
        context: The run's processes.

    Returns:
        The records with their splits, the indices of each cross-validation fold's training images
        (no folds if there is a validation split), and the plan.
    """
    recipe = options.recipe
    distinct_count = len({record.identity for record in records if record.split != "test"})
    has_val_split = any(record.split == "val" for record in records)
    fold_count = select_fold_count(recipe, model, distinct_count, has_val_split)
    records = assign_splits(records, 0 if fold_count else recipe.val_fraction, recipe.test_fraction)
    train_records = [record for record in records if record.split == "train"]
    folds = make_folds(train_records, fold_count) if fold_count else []
    val_count = sum(record.split == "val" for record in records)
    sample = sorted(train_records, key=lambda record: record.digest)[:DECODE_SAMPLE_SIZE]
    window_size = compute_window_size(adapter.input_size[1:], recipe.augment, recipe.zoom)
    data = DataSummary(
        len(train_records),
        val_count,
        fold_count,
        decode_seconds=fmean(estimate_decode_seconds(record.path) for record in sample),
        cached_image_bytes=3 * math.prod(window_size),
    )
    precision = select_precision(options.precision, adapter, context.device)
    hardware = inspect_hardware(context, precision)
    return records, folds, resolve_training_plan(recipe, data, model, hardware)


def create_loader(
    dataset: ImageDataset, plan: TrainingPlan, context: DistributedContext, accumulate: int
) -> TrainingLoader:
    """Create this process's loader of `dataset`, with `accumulate` micro-batches in each step."""
    labels = [record.label for record in dataset.train_records]
    partition = BatchPartition(context.rank, context.world_size, accumulate)
    sampler = BATCH_SAMPLERS[plan.sampler](labels, plan.batch_size, plan.seed, partition)
    augmentation = BatchAugmentation(dataset.preprocessing, plan.augment, plan.zoom)
    return TrainingLoader(
        dataset, sampler, augmentation, plan.seed, context.device, cache=plan.epochs > 1
    )
