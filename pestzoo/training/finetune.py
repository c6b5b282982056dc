"""`finetune`, the entry point of training."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pestzoo._utils import devices
from pestzoo._utils.errors import PestzooError, require_extra
from pestzoo._utils.logging import format_option, log_warning
from pestzoo._utils.resources import limit_threads_to_quota
from pestzoo.checkpoint.history import format_epoch_name, get_validation_scores, select_best_row
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.readers import Data, Layout, read_layout
from pestzoo.data.splits import format_leaked_count
from pestzoo.data.threads import resolve_worker_count
from pestzoo.data.training_set import resolve_class_names, validate_records
from pestzoo.metrics import format_accuracy
from pestzoo.training import messages
from pestzoo.training.calibration import Calibrator
from pestzoo.training.callbacks import Callback
from pestzoo.training.checkpoint_classes import require_new_images
from pestzoo.training.criteria import CUSTOM_LOSS, validate_custom_criterion
from pestzoo.training.distributed import DistributedContext, join_processes
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.hardware import inspect_hardware
from pestzoo.training.model_factory import create_network
from pestzoo.training.options import TrainingOptions, collect_explicit_options
from pestzoo.training.plan import select_model, validate_probe_options, validate_student
from pestzoo.training.preparation import create_loader, resolve_options, split_and_plan
from pestzoo.training.recipe import Recipe
from pestzoo.training.recorder import RunRecorder
from pestzoo.training.resume import ResumeState, compute_data_digest
from pestzoo.training.run_directory import RunDirectory
from pestzoo.training.stages import create_stages
from pestzoo.training.stages.base import TrainingRun
from pestzoo.training.teacher import load_teacher
from pestzoo.training.trackers import open_trackers
from pestzoo.training.validation import Validator


@dataclass(frozen=True)
class TrainingResult:
    """The result of `finetune`. It is path-like, so `pestzoo.load(result)` opens its checkpoint.

    Attributes:
        folder: The checkpoint directory.
        best_epoch: The epoch that was saved, counted from 1. The classifier on frozen features is
            epoch 0.
        validation: The validation metrics of that epoch.
        history: One row for each probe and each epoch, with its losses, metrics and seconds.
        leaked_count: The number of images in the data's validation split that were excluded from
            every score, as duplicates of training images.
    """

    folder: Path
    best_epoch: int
    validation: dict[str, float]
    history: list[dict[str, Any]]
    leaked_count: int = 0

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def summary(self) -> str:
        """A sentence with the saved epoch and its validation accuracy, count and 95% interval."""
        row = select_best_row(self.history)
        accuracy = format_accuracy(row["val_accuracy"], row["val_photos"])
        method = "cross-validated" if "folds" in row else "validation"
        return (
            f"Saved {format_epoch_name(self.best_epoch)} in {self.folder}: {method} accuracy "
            f"{accuracy}.{format_leaked_count(self.leaked_count)}"
        )


def finetune(
    data: Data,
    model: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    teacher: str | os.PathLike[str] | None = None,
    recipe: str | Recipe | None = None,
    epochs: int | None = None,
    img_size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    backbone_lr_scale: float | None = None,
    frozen: float | None = None,
    views: int | None = None,
    loss: str | nn.Module | None = None,
    sampler: str | None = None,
    crop_mode: str | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    seed: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    pretrained: bool | None = None,
    drop_classes: bool = False,
    columns: Mapping[str, str] | None = None,
    class_depth: int | None = None,
    encoding: str | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    accumulate: int | None = None,
    compile: bool = False,
    log_with: str | Sequence[str] | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
) -> TrainingResult:
    """Train a timm model on labeled images, and save the epoch that validates best.

    By default, a linear classifier and a branch are first trained on frozen features, as epoch 0.
    An option that is None takes the recipe's value or, with `resume`, the interrupted run's.
    Under torchrun or `accelerate launch`, call this in every process.

    Args:
        data: A directory with one subdirectory per class, or a table of files and labels. If there
            are several, a later one corrects the labels of earlier ones. In Python, also
            (path, label) pairs.
        model: Any timm model, a ready model or a checkpoint directory. The default is `gha_net`,
            with a backbone that suits the image count and the hardware. A crop model such as
            "tomato" is adapted to a few images, and keeps the classes that they lack.
        out: The directory for the checkpoint.
        teacher: A run or a ready model with the data's classes, to distill into `model`. The
            defaults are then EfficientNet-Lite0, which is small enough for a phone, 5 to 20
            epochs, half of the layers frozen, and a higher learning rate for the rest.
        recipe: "default"; "probe", which leaves the backbone frozen; a paper's recipe ("am-msff"
            or "gha-net"); or in Python a `Recipe`.
        epochs: The number of fine-tuning epochs. The default is as many as fit in about 25
            minutes, at least one, with early stopping for the default model.
        img_size: The input's side in pixels, or in Python its height and width. The default is
            the model's.
        batch_size: The number of images in an optimizer step, over all processes.
        lr: The peak learning rate of the classifier and the added modules. A checkpoint's branch
            and classifier count as pretrained.
        backbone_lr_scale: The learning rate of the pretrained weights, as a multiple of `lr`. By
            default it is derived from their standard deviation.
        frozen: The fraction of the pretrained layers to freeze, counted from the input. The
            default is a third if few epochs fit in the time budget, and none otherwise.
        views: The number of perturbed views of each image that the probe and the branch also train
            on, for robustness to other cameras. Each costs one forward pass over the training
            images. The default is none. A run without a probe refuses it.
        loss: "cross-entropy", "balanced-focal", "focal", "effective", "logit" or "group". In
            Python, also any module without parameters that takes logits and class indices.
        sampler: "shuffle", or "class-balanced" for batches with 4 images of each sampled class.
        crop_mode: How an image is fitted to the input's shape: "squash", "center" or "border".
        val_fraction: The fraction of each class to validate on, if there is no validation split.
            The default is 0.15, or cross-validation for under 200 images.
        test_fraction: The fraction of each class to hold out for `evaluate`.
        seed: The seed of new weights, batch order and augmentation. The split does not use it.
        model_kwargs: Arguments for `timm.create_model`.
        pretrained: Start from the model's pretrained weights, which is the default.
        drop_classes: Train a model of only the data's classes, instead of keeping those of the
            checkpoint `model` that the data lacks.
        columns: The columns of a table where they are ambiguous, such as `{"label": "Species"}`.
        class_depth: The number of directory levels that name a class: 2 for `crop/disease/`, and
            1 for `disease/date/`.
        encoding: The encoding of a label file that is not UTF-8, such as cp1252 or gbk.
        workers: The number of threads that decode images.
        device: A device such as "cpu" or "cuda:1". The default is a GPU if there is one.
        precision: "float32", "bfloat16" or "float16". The default is the fastest for the device
            and the model.
        accumulate: The number of micro-batches to divide each batch into, to save memory.
        compile: Compile the fine-tuning step with `torch.compile`. That takes a minute or more,
            and needs a C++ compiler, so use it for a long run.
        log_with: The names of Accelerate trackers, such as "tensorboard".
        state_dir: A directory for the large resume state and the cached feature maps, instead of
            `out`.
        resume: Continue the interrupted run in `out`.
        overwrite: Replace an earlier run in `out`.
        callbacks: `Callback` objects that observe or adjust the run.

    Returns:
        The checkpoint directory, with the history and the validation metrics.

    Raises:
        PestzooError: The data, an option or `out` is invalid, or the weights cannot be loaded.
    """
    explicit_options = collect_explicit_options(
        recipe,
        model=model,
        teacher=teacher,
        epochs=epochs,
        img_size=img_size,
        batch_size=batch_size,
        lr=lr,
        backbone_lr_scale=backbone_lr_scale,
        frozen=frozen,
        views=views,
        loss=loss,
        sampler=sampler,
        crop_mode=crop_mode,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
        model_kwargs=model_kwargs,
        pretrained=pretrained,
        drop_classes=drop_classes or None,  # False must not override a resumed run's value.
        precision=precision,
        accumulate=accumulate,
        log_with=log_with,
        state_dir=state_dir,
    )
    require_extra("train", "Training")
    if resume and overwrite:
        raise PestzooError(
            f"Pass {format_option('resume', True)} or {format_option('overwrite', True)}, not both."
        )
    workers = resolve_worker_count(workers)
    with _isolate_training(device) as context:
        layout = context.run_on_main(read_layout, data, columns, class_depth, encoding)
        directory = RunDirectory(Path(out).expanduser(), context)
        with directory.open(
            layout, resume=resume, overwrite=overwrite, state_dir=explicit_options.get("state_dir")
        ) as previous:
            options = context.run_on_main(resolve_options, explicit_options, previous, context)
            is_custom = options.recipe.loss == CUSTOM_LOSS
            criterion = validate_custom_criterion(loss) if is_custom else None
            return _train(
                layout,
                options,
                directory,
                previous,
                context,
                workers,
                compile,
                criterion,
                callbacks,
            )


@contextmanager
def _isolate_training(device_name: str | None) -> Iterator[DistributedContext]:
    """Join the other processes, and isolate the caller's random state, autocast and grad mode."""
    memory_hint = (
        f"A larger {format_option('accumulate')} divides each batch into more micro-batches. A "
        f"smaller {format_option('batch_size')} or {format_option('img_size')} helps too."
    )
    with (
        devices.preserve_random_state(),  # Importing Accelerate draws random numbers.
        join_processes(device_name) as context,
        devices.preserve_random_state(context.device),
        devices.disable_autocast(context.device),
        devices.translate_out_of_memory(memory_hint),
        limit_threads_to_quota(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield context


def _train(
    layout: Layout,
    requested: TrainingOptions,
    directory: RunDirectory,
    previous: ResumeState | None,
    context: DistributedContext,
    workers: int,
    compile: bool,
    criterion: nn.Module | None,
    callbacks: Sequence[Callback],
) -> TrainingResult:
    # The model is created before any image is decoded, so that a wrong name is reported at once.
    labels = resolve_class_names(layout, requested.recipe.test_fraction)
    hardware = context.run_on_main(inspect_hardware, context, requested.precision)
    image_count = sum(record.split != "test" for record in layout.records)
    options = select_model(requested, image_count, hardware)
    teacher = None
    if options.teacher is not None:
        teacher = load_teacher(options.teacher, labels, directory.path)
    devices.seed_generators(options.recipe.seed, context.device)
    network = create_network(labels, options, context.device, image_count)
    model_summary = network.summarize()
    if teacher:
        model_summary = replace(model_summary, teacher_flops=teacher.flops)
    validate_probe_options(options.recipe, model_summary)
    validate_student(options.recipe, model_summary)

    # The other processes wait meanwhile, so rank 0 uses their threads too.
    records = context.run_on_main(validate_records, layout.records, workers * context.world_size)
    if model_summary.is_adapted:
        context.run_on_main(require_new_images, records, str(options.model))
    records, folds, plan = context.run_on_main(
        split_and_plan, records, options, network.adapter, model_summary, context
    )
    options = plan.apply_to(options)
    if teacher:
        context.run_on_main(teacher.warn_of_overlap, records)
    dataset = ImageDataset(
        records, network.labels, network.preprocessing, view_count=plan.views, workers=workers
    )
    loader = create_loader(dataset, plan, context, options.accumulate)
    extractor = FeatureExtractor(dataset, context, loader.sampler.micro_batch_size)

    resolved, fastest = options.to_dict(), hardware.fastest_precision
    state = ResumeState(
        requested.to_dict(),
        resolved,
        fastest,
        compute_data_digest(records),
        teacher=teacher.to_config() if teacher else None,
    )
    if previous:
        previous.validate_inputs(state)
        state = replace(previous, resolved_options=resolved, fastest_precision=fastest)

    with ExitStack() as stack:
        log_directory = directory.path / "logs" / state.start_time
        trackers = open_trackers(options, log_directory)
        recorder = RunRecorder(
            directory,
            state,
            network,
            layout,
            records,
            micro_batch_size=loader.sampler.micro_batch_size,
            trackers=stack.enter_context(trackers) if context.is_main else [],
            callbacks=callbacks,
        )
        validator = Validator(extractor, plan)
        calibrator = Calibrator(extractor, recorder.calibration)
        run = TrainingRun(
            plan,
            network,
            loader,
            extractor,
            validator,
            calibrator,
            recorder,
            callbacks,
            criterion,
            scratch_directory=Path(options.state_dir or directory.path),
            compile=compile,
            teacher_precision=state.requested_options["precision"] or fastest,
        )
        stages = create_stages(plan, network, folds, teacher)
        messages.log_data_summary(network.labels, records, plan)
        descriptions = [stage.describe(run) for stage in stages]
        messages.log_training_plan(plan, network, context, descriptions, state.history)
        messages.warn_of_unused_options(requested.recipe, plan, network, compile=compile)
        for stage in stages:
            if not stage.is_complete(run):
                stage.train(run)

    row = select_best_row(state.history)
    messages.warn_of_weak_model(network, dataset, row)
    if teacher and not row["epoch"]:
        log_warning(
            "Warning: the saved model is not distilled, as no epoch validated better than its "
            "frozen features."
        )
    leaked_count = sum(record.split == "leaked" for record in records)
    scores = get_validation_scores(row)
    return TrainingResult(directory.path, row["epoch"], scores, state.history, leaked_count)
