"""The distillation stage: fine-tuning on the labels and on a teacher's cached outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo.data.loader import MicroBatch
from pestzoo.models.adapters import TimmAdapter
from pestzoo.training.stages.base import TrainingRun
from pestzoo.training.stages.fine_tune import FineTuneStage
from pestzoo.training.tasks import ClassificationTask
from pestzoo.training.teacher import Teacher
from pestzoo.training.teacher_cache import TeacherCache, create_teacher_cache

# The weight of the teacher's probabilities. The labels have the remainder.
TEACHER_WEIGHT = 0.7
TEMPERATURE = 4.0
# The weight of each of the two cosine distances between the maps: by position, and pooled.
FEATURE_WEIGHT = 15.0
# The projection starts from a ridge regression on about this many images.
PROJECTION_SAMPLE_SIZE = 256
# The ridge penalty, as a multiple of the mean variance of the student's channels.
PROJECTION_RIDGE = 0.1


class DistillationTask(ClassificationTask):
    """Adds the distances from a teacher's probabilities and last feature map to the loss.

    Args:
        student: The adapter of the model that is trained.
        criterion: The loss of the labels.
        precision: The name of the dtype for the student's forward pass.
        cache: The teacher's outputs.
        projection: Maps the student's last feature map to the teacher's channels. It is trained
            with the student, and is no part of the checkpoint.
        compile: Compile the forward pass and its backward pass with `torch.compile`.
    """

    def __init__(
        self,
        student: TimmAdapter,
        criterion: nn.Module,
        precision: str,
        cache: TeacherCache,
        projection: nn.Conv2d,
        *,
        compile: bool = False,
    ) -> None:
        super().__init__(student.model, criterion, precision, compile=compile)
        self._student, self._cache, self.auxiliary = student, cache, projection

    def load_targets(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return the class indices of `batch`, and the teacher's logits and maps for it."""
        return batch.targets, *self._cache.load_targets(batch)

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the logits (B, num_classes), and the projected map (B, C, h, w)."""
        maps, logits = self._student.forward_with_last_map(images)
        return logits, self.auxiliary(maps)

    def compute_loss(self, outputs: list[Tensor], targets: tuple[Tensor, ...]) -> Tensor:
        """Return the weighted sum of the label loss, the KL divergence and the cosine distances."""
        (logits, maps), (class_indices, teacher_logits, teacher_maps) = outputs, targets
        student, teacher = ((x / TEMPERATURE).log_softmax(dim=1) for x in (logits, teacher_logits))
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        maps, teacher_maps = _pool_to_common_size(maps, teacher_maps)
        similarity = F.cosine_similarity(maps, teacher_maps).mean()
        pooled_similarity = F.cosine_similarity(maps.mean((2, 3)), teacher_maps.mean((2, 3))).mean()
        return (
            (1 - TEACHER_WEIGHT) * self.criterion(logits, class_indices)
            + TEACHER_WEIGHT * TEMPERATURE**2 * divergence
            + FEATURE_WEIGHT * (2 - similarity - pooled_similarity)
        )


class DistillationStage(FineTuneStage):
    """Fine-tunes with a `DistillationTask`, after one pass of the `teacher` over the images."""

    step_name = "distillation"

    def __init__(self, teacher: Teacher) -> None:
        self._teacher = teacher
        self._cache: TeacherCache

    def describe(self, run: TrainingRun) -> str:
        return f"distillation from {self._teacher.source.name} for {super().describe(run)}"

    def train_epochs(self, run: TrainingRun) -> None:
        with create_teacher_cache(
            self._teacher, run.extractor, run.scratch_directory, run.teacher_precision
        ) as self._cache:
            super().train_epochs(run)

    def create_task(self, run: TrainingRun, criterion: nn.Module) -> ClassificationTask:
        (student,), plan = run.network.members, run.plan
        projection = _fit_projection(run, self._cache)
        return DistillationTask(
            student, criterion, plan.precision, self._cache, projection, compile=run.compile
        )


@torch.no_grad()
def _fit_projection(run: TrainingRun, cache: TeacherCache) -> nn.Conv2d:
    """Regress the teacher's maps on the student's, so that training starts from a small loss."""
    (student,), rows, sample_count = run.network.members, [], 0
    student.model.eval()
    for batch in run.loader.iter_micro_batches(epoch=0):
        maps = student.forward_with_last_map(run.network.preprocessing.normalize(batch.pixels))[0]
        pair = _pool_to_common_size(maps, cache.load_targets(batch)[1])
        rows.append([x.movedim(1, -1).flatten(0, 2).cpu() for x in pair])
        sample_count += batch.step_sample_count * batch.is_last_in_step
        if sample_count >= PROJECTION_SAMPLE_SIZE:
            break
    rows = [pair for shard in run.context.gather(rows) for pair in shard]
    inputs, targets = (torch.cat(parts).double() for parts in zip(*rows, strict=True))
    centered = inputs - inputs.mean(dim=0)
    gram = centered.T @ centered
    gram.diagonal().add_(PROJECTION_RIDGE * gram.diagonal().mean().clamp(min=1e-6))
    weight = torch.linalg.solve(gram, centered.T @ targets).T
    projection = nn.Conv2d(inputs.shape[1], targets.shape[1], kernel_size=1)
    bias = targets.mean(dim=0) - weight @ inputs.mean(dim=0)
    projection.load_state_dict({"weight": weight[:, :, None, None], "bias": bias})
    return projection.to(run.context.device)


def _pool_to_common_size(*maps: Tensor) -> list[Tensor]:
    """Average each of `maps` (B, C, h, w) down to the smallest height and width among them."""
    size = min(x.shape[2] for x in maps), min(x.shape[3] for x in maps)
    return [x if x.shape[2:] == size else F.adaptive_avg_pool2d(x, size) for x in maps]
