"""The licenses of the weights that a run starts from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from timm.models import get_pretrained_cfg

from pestzoo._utils.downloads import HUB_PREFIX, download_file, parse_hub_name
from pestzoo.checkpoint.format import CONFIG_FILE
from pestzoo.checkpoint.licenses import (
    TIMM_DEFAULT_LICENSE,
    UNKNOWN,
    get_registry_license,
    is_permissive,
    normalize_licenses,
)
from pestzoo.checkpoint.sources import ModelSource, read_licenses
from pestzoo.models.adapters import TimmAdapter


def find_base_licenses(
    source: ModelSource, members: Sequence[TimmAdapter], model_kwargs: Mapping[str, Any]
) -> list[str]:
    """Return the licenses of a new model's pretrained weights.

    Args:
        source: The checkpoint or the timm registry name of the weights.
        members: The adapter of the model, or of each member of an ensemble.
        model_kwargs: The arguments that were passed to `timm.create_model`.
    """
    if source.directory:
        return _read_checkpoint_licenses(source.directory, source.hub_name)
    overlay = model_kwargs.get("pretrained_cfg_overlay") or {}
    if overlay.keys() & {"file", "url", "hf_hub_id", "license"}:
        # The config still has the license of the weights that the overlay replaces. The new ones
        # may be a copy of those, so a restrictive license is kept.
        tag_config = get_pretrained_cfg(model_kwargs.get("backbone", source.registry_name))
        tag_license = getattr(tag_config, "license", None)
        if overlay.get("license") or is_permissive(tag_license or TIMM_DEFAULT_LICENSE):
            return normalize_licenses([overlay.get("license")])
        return normalize_licenses([tag_license])
    licenses = []
    for config in (getattr(member.backbone, "pretrained_cfg", {}) for member in members):
        if config.get("source") == "local-dir":
            licenses += _read_checkpoint_licenses(Path(config["file"]), None)
        elif config.get("source") == "hf-hub":
            name, cache_dir = HUB_PREFIX + config["hf_hub_id"], model_kwargs.get("cache_dir")
            revision = parse_hub_name(name)[1]
            path = download_file(name, CONFIG_FILE, revision=revision, cache_dir=cache_dir)
            licenses += _read_checkpoint_licenses(path.parent, name)
        else:
            licenses.append(config.get("license") or UNKNOWN)
    return normalize_licenses(licenses)


def _read_checkpoint_licenses(directory: Path, hub_name: str | None) -> list[str]:
    if hub_name and (license := get_registry_license(parse_hub_name(hub_name)[0])):
        return normalize_licenses([license])
    return read_licenses(directory, hub_name)
