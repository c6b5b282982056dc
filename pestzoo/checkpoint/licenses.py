"""The licenses of a model's starting weights, and the license that it inherits from them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import timm

from pestzoo._utils.downloads import parse_hub_name

UNKNOWN, OTHER = "unknown", "other"
# The default license in timm's pretrained configs. timm saves it with any weights of those
# architectures, so it does not show that the author chose it.
TIMM_DEFAULT_LICENSE = "apache-2.0"
# These licenses allow a derived model under another license, given attribution.
_PERMISSIVE = re.compile(r"apache-2\.0|mit|isc|unlicense|bsd(-.*)?|cc0-1\.0|cc-by-\d\.\d")
# The Hub has identifiers for these license families. Any other is "other" with a license_name.
_HUB_IDENTIFIER = re.compile(r"other|cc-by(-[a-z]{2})*-\d\.\d|[al]?gpl-\d\.\d")


def normalize_licenses(values: Iterable[object]) -> list[str]:
    """Convert license names to unique, lower-case identifiers that contain no markup.

    Args:
        values: The names. An empty one or None becomes `UNKNOWN`.
    """
    names = (re.sub(r"[^a-z0-9.+]+", "-", str(value or "").lower()).strip("-") for value in values)
    return list(dict.fromkeys(name or UNKNOWN for name in names))


def get_registry_license(repository: str) -> str | None:
    """Return the license of `repository` in timm's registry, or None if it is not listed there."""
    name = repository.removeprefix("timm/")
    is_registered = name != repository and name in timm.list_pretrained()
    return timm.get_pretrained_cfg_value(name, "license") if is_registered else None


def get_base_models(config: Mapping[str, Any]) -> list[str]:
    """Return the Hub repositories of the starting weights in `config`, without revisions."""
    return [parse_hub_name(name)[0] for name in config.get("pestzoo", {}).get("base_models", [])]


def get_base_licenses(config: Mapping[str, Any]) -> list[str]:
    """Return the starting weights' licenses from `config`, or else from timm's registry."""
    recorded = config["pestzoo"].get("base_licenses")
    return normalize_licenses(recorded or map(get_registry_license, get_base_models(config)))


def get_card_licenses(metadata: Any) -> list[str]:
    """Return the licenses in a model card's `metadata`, with `license_name` for "other"."""
    declared = metadata.get("license") or []
    licenses = declared if isinstance(declared, list) else [declared]
    custom_name = metadata.get("license_name") or OTHER
    return normalize_licenses(custom_name if name == OTHER else name for name in licenses)


def list_checkpoint_licenses(config: Mapping[str, Any], card_licenses: list[str]) -> list[str]:
    """Return the licenses that apply to a checkpoint's weights.

    Args:
        config: The checkpoint's config, which may be a plain timm one.
        card_licenses: The licenses on the checkpoint's model card.
    """
    declared = (config.get("pretrained_cfg") or config).get("license")
    if "pestzoo" in config:
        return normalize_licenses(
            filter(None, [*get_base_licenses(config), declared, *card_licenses])
        )
    if declared in (None, TIMM_DEFAULT_LICENSE):
        return card_licenses or [UNKNOWN]
    # timm also writes its default to the card of every model that it uploads.
    explicit_licenses = [name for name in card_licenses if name != TIMM_DEFAULT_LICENSE]
    return normalize_licenses([declared, *explicit_licenses])


def is_permissive(license: str) -> bool:
    """Return whether `license` allows a derived model under another license."""
    return bool(_PERMISSIVE.fullmatch(license.lower()))


def list_restrictive_licenses(config: Mapping[str, Any]) -> list[str]:
    """Return the starting weights' licenses in `config`, except permissive and unknown ones."""
    known_licenses = (name for name in get_base_licenses(config) if name != UNKNOWN)
    return [name for name in known_licenses if not is_permissive(name)]


def get_inherited_license(config: Mapping[str, Any]) -> str | None:
    """Return the restrictive base license in `config`: "other" for several, and None for none."""
    restrictive = list_restrictive_licenses(config)
    return OTHER if len(restrictive) > 1 else next(iter(restrictive), None)


def format_license_metadata(inherited_license: str) -> dict[str, str]:
    """Return the card metadata for `inherited_license`, as "other" if the Hub lacks its name."""
    if _HUB_IDENTIFIER.fullmatch(inherited_license):
        return {"license": inherited_license}
    return {"license": OTHER, "license_name": inherited_license}
