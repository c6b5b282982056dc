"""Downloading files from the Hugging Face Hub, with a one-line message for each kind of failure."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import constants, errors, hf_hub_download

from pestzoo._utils.errors import PestzooError, summarize_error

HUB_PREFIX, WEIGHTS_FILE = "hf-hub:", "model.safetensors"
# In seconds. poll() takes 32-bit milliseconds, so a timeout of 25 days raises an OverflowError.
MAX_TIMEOUT = 24 * 24 * 3600
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class DownloadError(PestzooError):
    """A file could not be downloaded. Its `__cause__` is the client's error."""


def limit_client_timeouts() -> None:
    """Cap the Hub client's timeouts at `MAX_TIMEOUT`, above which its transport overflows.

    The client prefers these constants to a `timeout` argument, and timm downloads a model's config
    before any pestzoo code runs, so the cap cannot be applied per call.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT)


def parse_hub_name(name: str) -> tuple[str, str | None]:
    """Split "[hf-hub:]org/name[@revision]" into the repository and the revision, if any."""
    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    return repository, revision or None


def download_file(name: str, file_name: str, **options: Any) -> Path:
    """Call `hf_hub_download`, and convert any failure to a `DownloadError`.

    Args:
        name: "[hf-hub:]org/name[@revision]". Its revision appears only in error messages: pass the
            revision to download in `options`.
        file_name: The file's path in the repository.
        **options: Passed to `hf_hub_download`.

    Returns:
        The file's path in the cache.
    """
    try:
        return Path(hf_hub_download(parse_hub_name(name)[0], file_name, **options))
    except Exception as error:  # from huggingface_hub, its HTTP transport or the file system
        raise DownloadError(format_download_error(name, error, file_name)) from error


def is_hub_client_error(error: BaseException) -> bool:
    """Return whether the traceback of `error` passes through huggingface_hub."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals["__name__"].startswith("huggingface_hub") for frame in frames)


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status that caused `error`, or None if the server did not respond."""
    for cause in _iterate_causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code
    return None


def find_safetensors_error(error: Exception) -> DownloadError | None:
    """Return the safetensors download's error, if `error` is a 404 for timm's fallback file.

    timm tries pytorch_model.bin after any failure of model.safetensors, and discards that error.
    This function repeats the download to recover it.
    """
    url = str(error.response.url) if isinstance(error, errors.RemoteEntryNotFoundError) else ""
    if match := re.search(r"/([^/]+/[^/]+)/resolve/([^/]+)/pytorch_model\.bin$", url):
        try:
            download_file(match[1], WEIGHTS_FILE, revision=unquote(match[2]))
        except DownloadError as cause:
            return cause
    return None


def format_download_error(name: str, error: Exception, file_name: str = "weights") -> str:
    """Return a one-line message with the cause of a failed download and its fix.

    Args:
        name: The repository or model name to show.
        error: The exception that huggingface_hub raised.
        file_name: The file that was requested.
    """
    # The client wraps most causes in a LocalEntryNotFoundError that reports a connection failure.
    causes = list(_iterate_causes(error))
    descriptions = (_describe_cause(cause, file_name) for cause in causes)
    fallback = (
        "the download failed or was interrupted. Check the connection, then try again "
        f"({type(causes[-1]).__name__})."
    )
    description = next(filter(None, descriptions), fallback)
    return f"Cannot download {file_name} of {name} from the Hugging Face Hub: {description}"


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _describe_cause(error: BaseException, file_name: str) -> str | None:
    match error:
        case errors.HFValidationError():
            return f"a repository name must have the form org/name. {summarize_error(error)}"
        case errors.GatedRepoError():
            return "it is gated. Request access on its page, and log in with hf auth login."
        case errors.RepositoryNotFoundError():
            return "there is no such repository, or it is private. Check it, or run hf auth login."
        case errors.RevisionNotFoundError():
            return "it has no such revision."
        case errors.RemoteEntryNotFoundError():
            return f"it has no {file_name}, so it is not a complete timm checkpoint."
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set. Unset it, and run again with a network connection."
        case errors.HfHubHTTPError(response=response) if response.status_code == 429:
            return (
                "the rate limit was reached (HTTP 429). Wait a few minutes, or log in with "
                "hf auth login for a higher limit."
            )
        case errors.HfHubHTTPError(response=response):
            reason = summarize_error(error.server_message or response.reason_phrase).rstrip(".")
            hint = " Try again later." if response.is_server_error else ""
            return f"the server responded with HTTP {response.status_code}: {reason}.{hint}"
        # Xet's errors have no errno, only the operating system's text.
        case _ if any(os.strerror(number) in str(error) for number in _DISK_FULL_ERRNOS):
            return "the cache's disk is full. Free some space, or set HF_HUB_CACHE to another disk."
        case OSError(errno=int(), filename=str()):
            return (
                "the cache is not writable. Set HF_HUB_CACHE to another directory. "
                f"{summarize_error(error)}"
            )
    return None


limit_client_timeouts()
