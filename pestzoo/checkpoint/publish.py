"""Uploading a checkpoint to the Hugging Face Hub."""

import os
import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import CommitOperationAdd, HfApi, ModelCard, errors, get_token
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from pestzoo._utils.downloads import HUB_PREFIX, WEIGHTS_FILE, get_http_status
from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option, log_warning
from pestzoo.checkpoint.format import (
    CARD_FILES,
    CONFIG_FILE,
    get_pretrained_tag,
    list_required_files,
    read_calibration,
    read_config,
    translate_read_errors,
    validate_finite,
)
from pestzoo.checkpoint.licenses import (
    OTHER,
    format_license_metadata,
    get_base_models,
    get_card_licenses,
    get_inherited_license,
    list_restrictive_licenses,
)
from pestzoo.checkpoint.model_card import (
    BASE_MODEL_RELATION,
    DIRECTORY_COMMENT,
    INSTALLATION_NOTICE,
    NO_LICENSE_NOTICE,
    find_card,
    format_base_licenses,
    format_license_sentence,
    format_requirements,
    get_library_name,
    parse_card,
    render_model_card,
    update_legacy_wording,
)
from pestzoo.checkpoint.sources import resolve_model_source, warn_if_provisional
from pestzoo.models.hub_backbone import DIGEST_KEY, restore_backbone_weights

_PERMISSION_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN)


def publish(
    model: str | os.PathLike[str],
    repository: str,
    *,
    public: bool = False,
    license: str | None = None,
    relicense: bool = False,
    overwrite: bool = False,
) -> str:
    """Upload a checkpoint to the Hugging Face Hub in one commit.

    Only the config, the weights, the calibration and the model card are uploaded. The access token
    comes from `hf auth login` or `HF_TOKEN`.

    Args:
        model: A run's directory, the name of a crop model in the zoo, or "hf-hub:org/name".
        repository: The target repository, as "org/name".
        public: Make the repository public. By default only you and your organization can see it.
        license: The weights' license as a Hub identifier, such as "cc-by-4.0". The default is the
            starting weights' license if that is restrictive. Otherwise none is claimed, because
            the training images' terms may apply to the weights.
        relicense: Allow a `license` that differs from the starting weights' restrictive one.
        overwrite: Replace the model in an existing repository. Its visibility is never changed,
            and must match `public`.

    Returns:
        The URL of the repository.

    Raises:
        PestzooError: The checkpoint is damaged, the licenses conflict, there is no token, or the
            Hub rejects the upload.
    """
    repository = repository.removeprefix(HUB_PREFIX)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII):
        raise PestzooError(f"repository must have the form org/name, got {repository!r}.")
    if license is not None and not re.fullmatch(r"[\w.+-]+", license, re.ASCII):
        raise PestzooError(
            f"{format_option('license')} must be a Hub identifier, such as mit, got {license!r}."
        )
    source = resolve_model_source(model, with_card=True)
    directory = source.get_directory()
    config = read_config(directory)
    if "pestzoo" not in config:
        raise PestzooError(f"pestzoo did not write {directory}. Use timm's push_to_hf_hub for it.")
    if get_pretrained_tag(config):
        raise PestzooError(
            f"{source.name} has no checkpoint of its own: its weights are "
            f"{', '.join(get_base_models(config))}, which is already on the Hub."
        )
    warn_if_provisional(source.name, config["pestzoo"])
    files = _collect_validated_files(directory, config)
    card = _prepare_card(directory, config, repository)
    _apply_license(card, config, license and license.lower(), relicense)
    files[CARD_FILES[0]] = str(card).encode()
    if get_token() is None:
        raise PestzooError("Publishing needs a write token: run hf auth login, or set HF_TOKEN.")

    api, retry_hint = HfApi(), ""
    try:
        # create_commit also validates the card, but a failure there leaves an empty repository.
        _validate_card(api, str(card))
        _prepare_repository(api, repository, public, overwrite)
        retry_hint = (
            f" The repository exists now, so add {format_option('overwrite', True)} next time."
        )
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repository, operations, commit_message="Upload a pestzoo checkpoint")
    except PestzooError:
        raise
    except Exception as error:  # from huggingface_hub or its HTTP transport
        cause = summarize_error(getattr(error, "server_message", None) or error).rstrip(".") + "."
        if get_http_status(error) == HTTPStatus.UNAUTHORIZED:
            cause = f"the Hub rejected the token: {cause} See hf auth login."
        raise PestzooError(f"Cannot publish to {repository}: {cause}{retry_hint}") from error
    return f"{api.endpoint}/{repository}"


def _validate_card(api: HfApi, content: str) -> None:
    """Have the Hub validate a card. `ModelCard.validate` sends no token, which a proxy may need."""
    response = get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"content": content, "repoType": "model"},
        headers=build_hf_headers(),
    )
    if response.status_code == HTTPStatus.BAD_REQUEST:
        messages = " ".join(error["message"] for error in response.json()["errors"])
        raise ValueError(f"Invalid metadata in the model card: {messages}")
    hf_raise_for_status(response)


def _collect_validated_files(directory: Path, config: Mapping[str, Any]) -> dict[str, Path | bytes]:
    """Return the path or contents of each file to upload, other than the card, by its name."""
    read_calibration(directory, config)  # raises if it is damaged
    files: dict[str, Path | bytes] = {
        name: directory / name for name in list_required_files(config)
    }
    # The model is not built, because a user's architecture may not be registered in this process.
    with translate_read_errors(directory):
        weights = safetensors.torch.load_file(directory / WEIGHTS_FILE)
        validate_finite(weights)
    if DIGEST_KEY in weights:  # other libraries would leave the omitted backbone at random weights
        files[WEIGHTS_FILE] = safetensors.torch.save(
            restore_backbone_weights(weights), {"format": "pt"}
        )
    return files


def _prepare_card(directory: Path, config: Mapping[str, Any], repository: str) -> ModelCard:
    """Return the checkpoint's card, with the user's edits, adapted to `repository`."""
    text = find_card(directory)
    if text is None:
        log_warning(f"{directory} has no card for this checkpoint, so a new one is published.")
        text = render_model_card((directory / CONFIG_FILE).read_bytes())
    text = update_legacy_wording(text).replace(DIRECTORY_COMMENT, "")
    text = re.sub(r'(pestzoo\.load\(")[^"\n]*', rf"\g<1>{HUB_PREFIX}{repository}", text, count=1)
    # An edited or older card may lack these paragraphs.
    if INSTALLATION_NOTICE not in text:
        text = text.replace("## Use\n", f"## Use\n\n{format_requirements(config)}\n", 1)
    if (base_licenses := format_base_licenses(config)) not in text:
        text = f"{text.rstrip()}\n\n## Starting weights\n\n{base_licenses}\n"

    card = parse_card(text, directory)
    # An older card may name timm for any architecture, and have revisions in its base models.
    if card.data.get("library_name") == "timm":
        card.data["library_name"] = get_library_name(config)
    if card.data.get("base_model") == config["pestzoo"]["base_models"]:
        card.data["base_model"] = get_base_models(config)
    if card.data.get("base_model") and not card.data.get("base_model_relation"):
        card.data["base_model_relation"] = BASE_MODEL_RELATION
    return card


def _apply_license(
    card: ModelCard, config: Mapping[str, Any], requested: str | None, relicense: bool
) -> None:
    """Set the card's license to the declared one, else the requested one, else the inherited one.

    A license is declared if the card's metadata has it and it is not the inherited one.
    """
    inherited = get_inherited_license(config)
    declared = [name for name in get_card_licenses(card.data) if name != inherited]
    if requested and declared and requested not in (*declared, card.data.get("license")):
        raise PestzooError(
            f"{format_option('license', requested)} conflicts with the model card's license, "
            f"{declared[0]}. Change it in the card."
        )
    if inherited and requested == OTHER and not declared:
        requested = inherited
    selected = declared or ([requested] if requested else [])
    conflicts = [name for name in selected if name != inherited]
    if inherited and conflicts and not relicense:
        raise PestzooError(
            f"The starting weights are under {' and '.join(list_restrictive_licenses(config))}, "
            f"so this model is not published under {conflicts[0]}. Omit "
            f"{format_option('license')} and keep the card's license as {inherited}, or pass "
            f"{format_option('relicense', True)} if those terms allow it."
        )
    if not (license := next(iter(selected), inherited)):
        return
    card.text = card.text.replace(NO_LICENSE_NOTICE, format_license_sentence(license))
    if inherited:
        card.text = card.text.replace(
            format_license_sentence(inherited), format_license_sentence(license)
        )
    if not declared:
        metadata = format_license_metadata(license) if license == inherited else {}
        card.data["license"] = metadata.get("license", license)
        card.data["license_name"] = metadata.get("license_name")


def _prepare_repository(api: HfApi, repository: str, public: bool, overwrite: bool) -> None:
    """Create `repository`, or check that `overwrite` and `public` allow using the existing one."""
    try:
        api.create_repo(repository, private=not public)
        return
    except errors.HfHubHTTPError as error:
        status = get_http_status(error)
        # A token scoped to one repository can write to it, but cannot create any.
        exists = status == HTTPStatus.CONFLICT or (
            status in _PERMISSION_STATUSES and _is_existing_repository(api, repository)
        )
        if not exists:
            raise
    if not overwrite:
        raise PestzooError(
            f"{repository} already exists. Pass {format_option('overwrite', True)} to replace its "
            "model, or use another name."
        )
    is_private = api.model_info(repository).private
    if not is_private and not public:
        raise PestzooError(
            f"{repository} is public. Pass {format_option('public', True)} if anyone may download "
            "this model."
        )
    if is_private and public:
        raise PestzooError(
            f"{repository} is private, and making it public would also expose its earlier models. "
            f"Omit {format_option('public')}, or change the visibility in its settings on the Hub."
        )


def _is_existing_repository(api: HfApi, repository: str) -> bool:
    try:
        return api.repo_exists(repository)
    except errors.HfHubHTTPError:  # the caller raises create_repo's error, which is more specific
        return False
