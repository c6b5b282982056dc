"""What planning needs to know of a run's data, model and hardware."""

from dataclasses import dataclass

# Approximate speeds, as multiples of two CPU cores in float32.
DEVICE_SPEEDS = {"cuda": 50.0, "mps": 8.0}
NATIVE_BFLOAT16_SPEEDUP = 2.0


@dataclass(frozen=True)
class DataSummary:
    """What planning needs to know of the data, after it has been split.

    Attributes:
        train_count: The number of training images.
        val_count: The number of validation images.
        fold_count: The result of `select_fold_count`.
        decode_seconds: The mean time to decode and resize an image on one core.
        cached_image_bytes: The size of a training image in the dataset's cache.
    """

    train_count: int
    val_count: int
    fold_count: int = 0
    decode_seconds: float = 0.0
    cached_image_bytes: int = 1


@dataclass(frozen=True)
class ModelSummary:
    """What planning needs to know of the model.

    Attributes:
        member_flops: The floating-point operations of each member for one image.
        has_branch: Whether the main member has a branch.
        has_pretrained_weights: Whether any parameter was loaded from pretrained weights.
        has_fitted_classifier: Whether it is a checkpoint's, with exactly the data's classes.
        is_adapted: Whether the run only adapts a checkpoint's classifier, in place of a probe.
        probe_skip_reason: Why no probe can be fitted to its features, or "" if one can.
        conv_weight_std: The median standard deviation of the pretrained convolution weights, or 0
            if the backbone has no batch normalization.
        supports_channels_last: Whether it runs in that memory format.
        teacher_flops: The operations of its teacher for one image, or None if it has no teacher.
    """

    member_flops: tuple[float, ...]
    has_branch: bool = False
    has_pretrained_weights: bool = True
    has_fitted_classifier: bool = False
    is_adapted: bool = False
    probe_skip_reason: str = ""
    conv_weight_std: float = 0.0
    supports_channels_last: bool = True
    teacher_flops: float | None = None


@dataclass(frozen=True)
class Hardware:
    """What planning needs to know of the hardware.

    Attributes:
        device_type: "cpu", "cuda" or "mps".
        thread_count: The number of PyTorch threads in each process.
        world_size: The number of processes.
        fastest_precision: The fastest precision that the device supports natively.
        precision: The precision that the run computes in.
        decoder_count: The default number of decoding threads in each process.
        cache_bytes: The expected capacity of each process's cache of resized images.
    """

    device_type: str
    thread_count: int
    world_size: int = 1
    fastest_precision: str = "float32"
    precision: str = "float32"
    decoder_count: int = 2
    cache_bytes: int = 0

    @property
    def relative_speed(self) -> float:
        """The speed as a multiple of two CPU cores in float32. It is sublinear in the threads."""
        if self.device_type in DEVICE_SPEEDS:
            return DEVICE_SPEEDS[self.device_type] * self.world_size
        is_native_bfloat16 = self.precision != "float32" and self.fastest_precision == "bfloat16"
        speedup = NATIVE_BFLOAT16_SPEEDUP if is_native_bfloat16 else 1
        return (self.thread_count * self.world_size / 2) ** 0.75 * speedup
