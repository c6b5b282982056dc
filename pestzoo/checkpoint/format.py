"""The checkpoint format: timm's Hub format, with a "pestzoo" section in config.json."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models import get_model_args, resolve_model_input_args
from torch import Tensor, nn

from pestzoo._utils.downloads import WEIGHTS_FILE
from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo.checkpoint.limits import validate_config_values
from pestzoo.models._timm_compat import get_recorded_model_args
from pestzoo.models.hub_backbone import restore_backbone_weights
from pestzoo.uncertainty.calibration import Calibration
from pestzoo.version import __version__

FORMAT_VERSION = 3
CONFIG_FILE = "config.json"
CALIBRATION_FILE = "calibration.safetensors"
CARD_FILES = ("README.md", "MODEL_CARD.md")
# A plain timm checkpoint may have this file instead of WEIGHTS_FILE.
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"


@dataclass(frozen=True)
class Checkpoint:
    """A loaded checkpoint.

    Attributes:
        model: The model, in evaluation mode.
        labels: The class name of each logit.
        preprocessing: timm's data config: the arguments of `timm.data.create_transform`.
        training: The config's "pestzoo" section. It is empty for a plain timm checkpoint.
        calibration: The temperature, the abstention thresholds and the OOD scores.
        taxa: The scientific name of each label, if the config lists them.
        pretraining_dataset: For a model that was never fine-tuned, the name of the public dataset
            that its weights were trained on, such as "ImageNet". Otherwise None.
    """

    model: nn.Module
    labels: list[str]
    preprocessing: dict[str, Any]
    training: dict[str, Any]
    calibration: Calibration
    taxa: dict[str, str] = field(default_factory=dict)
    pretraining_dataset: str | None = None


def create_timm_config(
    model: nn.Module, architecture: str, labels: Sequence[str], preprocessing: Mapping[str, Any]
) -> dict[str, Any]:
    """Create the config entries from which timm rebuilds a model and its preprocessing.

    The starting weights' tag, license, source and test input size are omitted, because they do not
    describe the new weights.

    Args:
        model: A model returned by `timm.create_model`.
        architecture: Its name in timm's registry, without a tag.
        labels: The class name of each logit.
        preprocessing: timm's data config.

    Returns:
        The contents of config.json, without the "pestzoo" section.
    """
    source_cfg = getattr(model, "pretrained_cfg", {})
    layout_keys = ("fixed_input_size", "first_conv", "classifier")
    # timm also infers arguments, which a user's model may not accept, so only explicit ones are
    # saved. transformers passes num_classes itself, and fails if model_args has it too.
    explicit_names = get_recorded_model_args(model).keys() - {"num_classes"}
    model_args = {
        name: value for name, value in get_model_args(model).items() if name in explicit_names
    }
    # These are resolved values: a backbone's directory or repository is now its architecture.
    model_args |= getattr(model, "architecture_args", {})
    return {
        "architecture": architecture,
        "num_classes": len(labels),
        "label_names": list(labels),
        "model_args": model_args,
        "pretrained_cfg": {
            **{key: source_cfg[key] for key in layout_keys if key in source_cfg},
            **preprocessing,
            "num_classes": len(labels),
        },
    }


def serialize_config(
    timm_config: Mapping[str, Any], training: Mapping[str, Any], calibration: Calibration
) -> bytes:
    """Return the contents of config.json.

    Args:
        timm_config: The result of `create_timm_config`.
        training: The entries of the "pestzoo" section, other than the versions and `calibration`.
        calibration: The model's calibration. Its tensors are not included.
    """
    section = {
        **training,
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "calibration": calibration.to_config(),
    }
    return json.dumps({**timm_config, "pestzoo": section}, indent=2).encode()


def serialize_checkpoint(
    model: nn.Module,
    timm_config: Mapping[str, Any],
    training: Mapping[str, Any],
    calibration: Calibration,
) -> dict[str, bytes]:
    """Serialize every file of a checkpoint except the model card.

    Args:
        model: The model whose state dict is saved.
        timm_config: The result of `create_timm_config`.
        training: The entries of the "pestzoo" section, other than the versions and `calibration`.
        calibration: The model's calibration.

    Returns:
        The contents of each file by its name, in the order in which to write them.
    """
    # The tensors are copied because safetensors rejects tensors that share memory.
    tensors = {
        key: value.to("cpu", copy=True).contiguous() for key, value in model.state_dict().items()
    }
    return {
        WEIGHTS_FILE: safetensors.torch.save(tensors, metadata={"format": "pt"}),
        CALIBRATION_FILE: safetensors.torch.save(calibration.to_tensors()),
        CONFIG_FILE: serialize_config(timm_config, training, calibration),
    }


def open_checkpoint(directory: Path) -> Checkpoint:
    """Rebuild the model in a checkpoint directory, and load all of its weights.

    Args:
        directory: A pestzoo checkpoint or a plain timm one.

    Raises:
        PestzooError: A file is missing or damaged, the architecture is not registered with timm,
            or the model has no classifier or does not take RGB images.
    """
    config = read_config(directory)
    if not timm.is_model(config["architecture"]):
        raise PestzooError(
            f"{directory} has architecture={config['architecture']!r}, which is not registered "
            "with timm. Import the module that registers it first, in Python."
        )
    training = config.get("pestzoo", {})
    with translate_read_errors(directory):
        pretrained_cfg = resolve_model_input_args(f"local-dir:{directory}")["pretrained_cfg"]
        labels = _parse_labels(pretrained_cfg, directory, allow_duplicates=not training)
        model = _load_model(directory, config, len(labels))
        validate_finite(model.state_dict())
        preprocessing = timm.data.resolve_data_config(pretrained_cfg=pretrained_cfg)
        if (channel_count := preprocessing["input_size"][0]) != 3:
            raise PestzooError(
                f"{directory} has in_chans={channel_count}, and pestzoo reads only RGB images."
            )
        calibration = read_calibration(directory, config)
        for layer_name in calibration.layer_names:
            model.get_submodule(layer_name)  # raises if the model has no such layer
        return Checkpoint(
            model.eval(),
            labels,
            preprocessing,
            training,
            calibration,
            taxa=dict(training.get("taxa", {})),
            pretraining_dataset=training.get("pretraining_dataset"),
        )


def _load_model(directory: Path, config: Mapping[str, Any], num_classes: int) -> nn.Module:
    if tag := get_pretrained_tag(config):
        name = f"{config['architecture']}.{tag}"
        return timm.create_model(name, pretrained=True, num_classes=num_classes)
    # A plain timm checkpoint may need the key remapping that timm applies with pretrained=True.
    is_plain_timm = not config.get("pestzoo")
    model = timm.create_model(f"local-dir:{directory}", is_plain_timm, num_classes=num_classes)
    # A user's entry point that sets no pretrained_cfg has ignored `pretrained`.
    if not is_plain_timm or not hasattr(model, "pretrained_cfg"):
        model.load_state_dict(restore_backbone_weights(_read_weights(directory)))
    return model


def _read_weights(directory: Path) -> dict[str, Tensor]:
    if (directory / WEIGHTS_FILE).is_file():
        return safetensors.torch.load_file(directory / WEIGHTS_FILE)
    return torch.load(directory / PICKLED_WEIGHTS_FILE, "cpu", weights_only=True)


def _parse_labels(
    pretrained_cfg: Mapping[str, Any], directory: Path, *, allow_duplicates: bool
) -> list[str]:
    """Return unique labels from timm's `label_names`: a list, a mapping by index, or absent."""
    indices = [str(index) for index in range(pretrained_cfg["num_classes"])]
    if not indices:
        raise PestzooError(
            f"{directory} has no classifier (num_classes=0). Fine-tune it first, with "
            "pestzoo train."
        )
    names = pretrained_cfg.get("label_names") or indices
    if isinstance(names, Mapping):
        names = [names.get(index, index) for index in indices]
    labels = [unicodedata.normalize("NFC", str(name)) for name in names]
    if allow_duplicates:  # ImageNet has two classes named "crane"
        counts = Counter(labels)
        labels = [
            f"{label} ({index})" if counts[label] > 1 else label
            for index, label in enumerate(labels)
        ]
    if not len(set(labels)) == len(labels) == len(indices):
        raise PestzooError(
            f"The label_names in {directory} must have one unique name for each of its "
            f"{len(indices)} classes."
        )
    return labels


def read_calibration(directory: Path, config: Mapping[str, Any]) -> Calibration:
    """Load the calibration in `directory`, or return the default one if `config` has none."""
    if "calibration" not in config.get("pestzoo", {}):
        return Calibration()
    with translate_read_errors(directory):
        tensors = {}
        if CALIBRATION_FILE in list_required_files(config):
            # Windows cannot replace a memory-mapped file, which a later run may need to do.
            tensors = safetensors.torch.load((directory / CALIBRATION_FILE).read_bytes())
        validate_finite(tensors)
        return Calibration.from_config(config["pestzoo"]["calibration"], tensors)


def validate_finite(tensors: Mapping[str, Tensor]) -> None:
    """Raise a `ValueError` if one of `tensors` has a NaN, or an infinity and is not a mask."""
    for name, tensor in tensors.items():
        # A sum is faster than an elementwise test, but it can overflow on finite values.
        if not isinstance(tensor, Tensor) or tensor.sum().isfinite():
            continue
        if tensor.isnan().any() or (tensor.isinf().any() and "mask" not in name):
            raise ValueError(f"{name} has NaN or infinite values")


def get_pretrained_tag(config: Mapping[str, Any]) -> str | None:
    """Return the tag in timm's registry that supplies the weights, if `config` names one.

    Such a checkpoint, like the zoo's "pests", consists of its config alone.
    """
    return config.get("pestzoo", {}).get("pretrained_tag")


def list_required_files(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the files that a checkpoint with `config` needs in order to load."""
    if get_pretrained_tag(config):
        return [CONFIG_FILE]
    if "calibration" in config.get("pestzoo", {}):
        return [CONFIG_FILE, WEIGHTS_FILE, CALIBRATION_FILE]
    return [CONFIG_FILE, WEIGHTS_FILE]


def read_config(directory: Path) -> dict[str, Any]:
    """Return the validated config in `directory`, or raise if a required file is missing."""
    _require_file(directory, CONFIG_FILE)
    config = parse_config(directory / CONFIG_FILE, directory)
    if "pestzoo" in config or not (directory / PICKLED_WEIGHTS_FILE).is_file():
        for file_name in list_required_files(config):
            _require_file(directory, file_name)
    return config


def _require_file(directory: Path, file_name: str) -> None:
    if not (directory / file_name).is_file():
        raise PestzooError(
            f"{directory} is not a checkpoint: it has no {file_name}. "
            "Pass the directory that pestzoo train wrote, with all its files."
        )


def parse_config(path: Path, checkpoint_name: object) -> dict[str, Any]:
    """Parse and validate a config.json, without looking for the checkpoint's other files.

    Args:
        path: The config file.
        checkpoint_name: The directory or Hub name to show in error messages.

    Raises:
        PestzooError: The config is damaged or has a format newer than `FORMAT_VERSION`.
    """
    with translate_read_errors(checkpoint_name):
        config = json.loads(path.read_bytes())
        version = int(config.get("pestzoo", {}).get("format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise PestzooError(
            f"{checkpoint_name} has format_version={version}, and this pestzoo reads up to "
            f"{FORMAT_VERSION}. Upgrade pestzoo."
        )
    required_types: dict[str, type] = {"architecture": str}
    if "pestzoo" in config:
        required_types |= {"pretrained_cfg": dict, "label_names": list}
    for key, expected_type in required_types.items():
        if not isinstance(config.get(key), expected_type):
            raise PestzooError(
                f"{checkpoint_name} is not a timm checkpoint: its config has no {key}."
            )
    with translate_read_errors(checkpoint_name):
        validate_config_values(config)
    return config


@contextmanager
def translate_read_errors(checkpoint_name: object) -> Iterator[None]:
    """Convert any exception to a `PestzooError` that reports `checkpoint_name` as damaged."""
    try:
        yield
    except PestzooError:
        raise
    except Exception as error:  # from json, safetensors, torch, timm or a user's entry point
        raise PestzooError(
            f"The checkpoint in {checkpoint_name} is damaged: {summarize_error(error)}"
        ) from error
