"""How many epochs fit in a run's time budget.

Times are estimated from operation counts and file headers, and never measured with a clock, so that
the same inputs always give the same plan.
"""

from dataclasses import dataclass

from pestzoo.training.summaries import DataSummary, Hardware, ModelSummary

BUDGET_SECONDS = 25 * 60
STUDENT_BUDGET_SECONDS = 18 * 60
# The floating-point operations that two CPU cores perform in a second.
REFERENCE_FLOP_RATE = 120e9
# The cost of a forward pass besides its matrix products, as an equivalent number of operations.
OVERHEAD_FLOPS = 1.5e9


@dataclass(frozen=True)
class TimeBudget:
    """Estimates the time of a run's stages, from their computation and their image decoding.

    Attributes:
        data: The data, after it has been split.
        model: The model.
        hardware: The hardware.
        tuned_member_count: How many of the model's members are fine-tuned.
        has_probe: Whether each member first makes a pass over all images.
        view_count: The number of perturbed views of each training image in that pass.
    """

    data: DataSummary
    model: ModelSummary
    hardware: Hardware
    tuned_member_count: int
    has_probe: bool
    view_count: int

    def count_epochs(self, frozen_fraction: float) -> float:
        """Return how many epochs fit in the budget, after the passes that precede them."""
        data, costs = self.data, [flops + OVERHEAD_FLOPS for flops in self.model.member_flops]
        image_count = data.train_count + data.val_count
        seconds = self._estimate_seconds(0, image_count)
        if self.has_probe:
            pass_count = image_count + data.train_count * self.view_count
            seconds += sum(self._estimate_seconds(cost * pass_count, pass_count) for cost in costs)

        if self.model.teacher_flops is not None:
            teacher_cost = self.model.teacher_flops + OVERHEAD_FLOPS
            seconds += self._estimate_seconds(teacher_cost * data.train_count, data.train_count)

        # A backward pass costs two forward passes through the layers that are not frozen.
        forward_count = data.train_count * (3 - 2 * frozen_fraction) + data.val_count
        epoch_flops = sum(costs[: self.tuned_member_count]) * forward_count
        seconds += self._estimate_seconds(epoch_flops, image_count)
        # The first epoch fills the cache. A process gets other images in each epoch, so more
        # processes do not raise the fraction of its images that it finds there.
        cached_count = min(image_count, self.hardware.cache_bytes // data.cached_image_bytes)
        later_epoch_seconds = self._estimate_seconds(epoch_flops, image_count - cached_count)
        budget = BUDGET_SECONDS if self.model.teacher_flops is None else STUDENT_BUDGET_SECONDS
        return 1 + (budget - seconds) / later_epoch_seconds

    def _estimate_seconds(self, flops: float, decoded_count: int) -> float:
        hardware = self.hardware
        compute_seconds = flops / (REFERENCE_FLOP_RATE * hardware.relative_speed)
        decoder_count = hardware.decoder_count * hardware.world_size
        decode_seconds = decoded_count * self.data.decode_seconds / decoder_count
        # A GPU computes while the cores decode.
        if hardware.device_type == "cpu":
            return compute_seconds + decode_seconds
        return max(compute_seconds, decode_seconds)
