"""The options that every speed suite receives."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class SuiteOptions:
    """The resolved command-line options of `python -m benchmarks.speed`.

    Attributes:
        device: The device that the models run on.
        beans_directory: The directory of the dataset "beans".
        work_directory: A directory for generated images and checkpoints.
        step_rounds: The number of timing rounds for an in-process operation.
        command_rounds: The number of timing rounds for a whole command.
        model_names: The models of the suite "models", or None for all.
        heic_path: A 12-megapixel HEIC image, or None to skip the HEIC cases.
    """

    device: torch.device
    beans_directory: Path
    work_directory: Path
    step_rounds: int
    command_rounds: int
    model_names: list[str] | None = None
    heic_path: Path | None = None
