"""Downloading a checkpoint from the Hugging Face Hub."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from pestzoo._utils.downloads import WEIGHTS_FILE, DownloadError, download_file, parse_hub_name
from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import log_warning
from pestzoo.checkpoint.format import (
    CARD_FILES,
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    list_required_files,
    parse_config,
    read_config,
)


def download_checkpoint(name: str, *, with_card: bool = False) -> Path:
    """Download a checkpoint's files into the Hub cache.

    If the default branch cannot be downloaded, its last complete snapshot is used, with a warning.
    That fallback is never used for a named revision, or when the card is requested.

    Args:
        name: "hf-hub:org/name[@revision]".
        with_card: Also download the model card, if the repository has one.

    Returns:
        The snapshot's directory.

    Raises:
        PestzooError: The download failed, or the repository is not a timm checkpoint.
    """
    repository, revision = parse_hub_name(name)
    commit = _fetch_commit_hash(repository, revision)
    try:
        snapshot = _download_snapshot(name, commit or revision)
    except DownloadError as error:
        is_invalid_name = isinstance(error.__cause__, errors.HFValidationError)
        if revision or with_card or is_invalid_name:
            raise
        if not (cached_snapshot := _find_complete_snapshot(repository)):
            raise
        log_warning(f"{error} The cached commit {cached_snapshot.name[:7]} is used instead.")
        return cached_snapshot
    if commit:
        # A download by branch name updates the branch's ref in the cache, so it must come last.
        with suppress(Exception):
            hf_hub_download(repository, CONFIG_FILE, revision=revision)
    if with_card:
        download_card(name, snapshot)
    return snapshot


def download_card(name: str, snapshot: Path) -> None:
    """Add the model card of the repository `name`, if it has one, to a cached `snapshot`."""
    _download_if_present(name, CARD_FILES[0], snapshot)


def format_cache_hint(name: str) -> str:
    """Return the sentence that tells how to replace the damaged cached checkpoint `name`."""
    # Deleting the snapshot is not enough, because it contains only links to the cached blobs.
    directory_name = "--".join(["models", *parse_hub_name(name)[0].split("/")])
    directory = Path(constants.HF_HUB_CACHE, directory_name)
    return f"Delete the directory {directory} to download it again."


def _fetch_commit_hash(repository: str, revision: str | None) -> str | None:
    """Return the commit of `revision` on the server, or None if the request fails.

    `huggingface_hub.resolve_revision` updates the cache's ref before any file is downloaded. After
    an interrupted download, timm would then find an incomplete snapshot when it is offline.
    """
    try:
        url = hf_hub_url(repository, CONFIG_FILE, revision=revision)
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    except Exception:  # the download then uses the cache, or reports the cause
        return None


def _download_snapshot(name: str, revision: str | None) -> Path:
    snapshot = download_file(name, CONFIG_FILE, revision=revision).parent
    config = parse_config(snapshot / CONFIG_FILE, name)
    file_names = list_required_files(config)
    if "pestzoo" not in config and (
        (snapshot / PICKLED_WEIGHTS_FILE).is_file()
        or not _download_if_present(name, WEIGHTS_FILE, snapshot)
    ):
        file_names = [PICKLED_WEIGHTS_FILE]
    for file_name in file_names:
        _download_to_snapshot(name, file_name, snapshot)
    return snapshot


def _download_to_snapshot(name: str, file_name: str, snapshot: Path) -> None:
    """Download a file at the snapshot's commit, so that a concurrent update cannot mix versions."""
    path = download_file(name, file_name, revision=snapshot.name, cache_dir=snapshot.parents[2])
    if path.parent != snapshot:
        raise PestzooError(f"{name} changed while it was being downloaded. Try again.")


def _download_if_present(name: str, file_name: str, snapshot: Path) -> bool:
    """Download `file_name` into `snapshot`. Return False on a 404 response, even a cached one."""
    try:
        _download_to_snapshot(name, file_name, snapshot)
    except DownloadError as error:
        # For a cached 404 response, try_to_load_from_cache returns a sentinel instead of None.
        repository, cache_dir = parse_hub_name(name)[0], snapshot.parents[2]
        cache_entry = try_to_load_from_cache(repository, file_name, cache_dir, snapshot.name)
        if cache_entry is None and not isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
            raise
        return False
    return True


def _find_complete_snapshot(repository: str) -> Path | None:
    """Return main's cached snapshot or, if it is incomplete, the newest one without a ref."""
    config_path = try_to_load_from_cache(repository, CONFIG_FILE)
    if not isinstance(config_path, str):
        return None
    main_snapshot = Path(config_path).parent
    refs = (main_snapshot.parents[1] / "refs").rglob("*")
    referenced_commits = {ref.read_text("ascii") for ref in refs if ref.is_file()}
    detached_snapshots = sorted(
        (path for path in main_snapshot.parent.iterdir() if path.name not in referenced_commits),
        key=lambda path: -path.stat().st_mtime,
    )
    for snapshot in [main_snapshot, *detached_snapshots]:
        with suppress(PestzooError):
            read_config(snapshot)
            return snapshot
    return None
