"""The default backbone: its verified weights, and state dicts that omit it to stay small."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from huggingface_hub import constants, try_to_load_from_cache
from timm.models import resolve_pretrained_cfg, split_model_name_tag
from torch import Tensor

from pestzoo._utils.downloads import WEIGHTS_FILE, DownloadError, download_file, get_http_status
from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import log_info

BACKBONE = "convnext_tiny.fb_in22k"
DOWNLOAD_SIZE_MB = 178
REPOSITORY, REVISION = f"timm/{BACKBONE}", "342f2588bb2ea79d793d0712c9be16ec6ae0149a"
# The key that replaces the backbone's tensors in a state dict. Its value is FEATURES_DIGEST.
DIGEST_KEY = "backbone_sha256"
# SHA-256 digests of the tensors at REVISION, for the feature extractor and for the classifier.
FEATURES_DIGEST = "fd6abfea6c0ff7e99901ce3386c8e3f01eed245ee37ef4f40fb566ca7af4e549"
CLASSIFIER_DIGEST = "482a3794b4ee166f066a9156b760eb5b148b1601357363def2479bbba0f235a5"

type CacheDirectory = str | os.PathLike[str] | None


def fetch_verified_backbone(cache_dir: CacheDirectory = None) -> Path:
    """Return the default backbone's file, after checking every tensor against the known digests.

    An intact cached file is used without any request. A damaged one is downloaded again.

    Args:
        cache_dir: The Hub cache. The default is `HF_HUB_CACHE`.

    Raises:
        PestzooError: There is no intact file, and none can be downloaded.
    """
    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
    cache_entries = dict.fromkeys(
        try_to_load_from_cache(REPOSITORY, WEIGHTS_FILE, cache, revision)
        for revision in (REVISION, "main")
    )
    cached_paths = [Path(entry) for entry in cache_entries if isinstance(entry, str)]
    if intact_path := next(filter(_has_expected_digests, cached_paths), None):
        return intact_path

    cache_notice = ""
    if cached_paths:
        cache_notice = f"The cached {REPOSITORY} is damaged or has other weights. "
    log_info(
        f"{cache_notice}Downloading {REPOSITORY} ({DOWNLOAD_SIZE_MB} MB) from the Hugging Face "
        f"Hub to {cache}. After this download, the model works offline."
    )
    # Without force_download, the client reuses a damaged blob, even if its link was deleted.
    for force_download in (True,) if cached_paths else (False, True):
        try:
            path = _download_backbone(cache_dir=cache, force_download=force_download)
        except DownloadError as error:
            if not cached_paths:
                raise
            raise DownloadError(
                f"{cache_notice}{error} Without a network, replace the directory "
                f"{cached_paths[0].parents[2]} with a copy from a machine where this model works."
            ) from error
        if _has_expected_digests(path):
            return path
    raise PestzooError(
        f"{constants.ENDPOINT} serves other weights for {REPOSITORY} than those of revision "
        f"{REVISION[:7]}, which pestzoo needs. Set HF_ENDPOINT to a server that has that revision, "
        "or upgrade pestzoo."
    )


def _download_backbone(**options: Any) -> Path:
    """Download REVISION, or main from a server that rejects REVISION, as some mirrors do."""
    try:
        return download_file(REPOSITORY, WEIGHTS_FILE, revision=REVISION, **options)
    except DownloadError as error:
        if get_http_status(error) in (None, 429):  # main would fail in the same way
            raise
    return download_file(REPOSITORY, WEIGHTS_FILE, **options)


def _has_expected_digests(path: Path) -> bool:
    try:
        features, classifier = _load_backbone_tensors(path)
    except safetensors.SafetensorError:
        return False
    digests = (_compute_digest(features).hex(), _compute_digest(classifier).hex())
    return digests == (FEATURES_DIGEST, CLASSIFIER_DIGEST)


def _load_backbone_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Load the feature tensors, with a branched model's keys, and the classifier tensors."""
    weights = safetensors.torch.load_file(path)
    classifier = {key: weights.pop(key) for key in list(weights) if key.startswith("head.fc.")}
    return {f"backbone.{key}": tensor for key, tensor in weights.items()}, classifier


def _compute_digest(weights: Mapping[str, Tensor]) -> bytes:
    """Hash the tensors instead of the file, so that a re-saved file still matches."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(key.encode())
        digest.update(weights[key].float().contiguous().numpy().data)
    return digest.digest()


def build_with_verified_backbone(
    build: Callable[..., Any], name: str, pretrained: bool, **kwargs: Any
) -> Any:
    """Create a model, and use the verified file if timm would download the default backbone.

    Args:
        build: `timm.create_model`, or `build_model_with_cfg` with its class already bound.
        name: A name in timm's registry.
        pretrained: Whether to load pretrained weights.
        **kwargs: Passed to `build`.

    Returns:
        The result of `build`.
    """
    overlay = kwargs.get("pretrained_cfg_overlay") or {}
    cfg = resolve_pretrained_cfg(name, kwargs.get("pretrained_cfg"), overlay)
    has_other_source = any((cfg.source, cfg.file, cfg.state_dict, cfg.hf_hub_filename))
    if not pretrained or cfg.hf_hub_id != REPOSITORY or has_other_source:
        return build(name, pretrained, **kwargs)
    overlay = overlay | {"file": str(fetch_verified_backbone(kwargs.get("cache_dir")))}
    model = build(name, pretrained, **kwargs | {"pretrained_cfg_overlay": overlay})
    del model.pretrained_cfg["file"]  # the weights' source is still the repository
    return model


def create_timm_model(name: str, pretrained: bool, **kwargs: Any) -> Any:
    """Call `timm.create_model`, with verified weights if `name` is the default backbone."""
    if split_model_name_tag(name)[0] != split_model_name_tag(BACKBONE)[0]:
        return timm.create_model(name, pretrained, **kwargs)
    return build_with_verified_backbone(timm.create_model, name, pretrained, **kwargs)


def resolve_backbone_alias(name: str) -> str:
    """Return `BACKBONE` if `name` is the default backbone's Hub name, and otherwise `name`."""
    is_alias = re.fullmatch(rf"hf[-_]hub:{re.escape(REPOSITORY)}(@main|@{REVISION})?", name)
    return BACKBONE if is_alias else name


def strip_backbone_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a branched model's `weights` with the backbone's tensors replaced by their digest."""
    backbone = {key: tensor for key, tensor in weights.items() if key.startswith("backbone.")}
    digest = torch.tensor(list(_compute_digest(backbone)), dtype=torch.uint8)
    return {key: weights[key] for key in weights if key not in backbone} | {DIGEST_KEY: digest}


def restore_backbone_weights(
    weights: dict[str, Tensor], cache_dir: CacheDirectory = None
) -> dict[str, Tensor]:
    """Restore the backbone's tensors if `weights` has only their digest.

    Args:
        weights: A state dict. One without `DIGEST_KEY` is returned unchanged.
        cache_dir: The Hub cache. The default is `HF_HUB_CACHE`.

    Returns:
        The complete state dict.

    Raises:
        PestzooError: The digest is not that of the default backbone, or the download failed.
    """
    if DIGEST_KEY not in weights:
        return weights
    head_weights = dict(weights)
    if head_weights.pop(DIGEST_KEY).tolist() != list(bytes.fromhex(FEATURES_DIGEST)):
        raise PestzooError(
            f"This model's branch was trained on another backbone than {REPOSITORY} at revision "
            f"{REVISION[:7]}, or its {DIGEST_KEY} is damaged. Reinstall or upgrade pestzoo."
        )
    return _load_backbone_tensors(fetch_verified_backbone(cache_dir))[0] | head_weights
