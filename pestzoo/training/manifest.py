"""`FileManifest`: replacement of a run's files that is atomic and never touches a user's file."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.files import (
    Content,
    commit_new_files,
    make_temporary_path,
    write_and_sync,
    write_atomically,
)
from pestzoo._utils.logging import format_option
from pestzoo.checkpoint.format import CALIBRATION_FILE, CARD_FILES, CONFIG_FILE, WEIGHTS_FILE
from pestzoo.data.duplicates.fingerprints import FINGERPRINT_FILE
from pestzoo.data.records import compute_file_digest
from pestzoo.data.splits import SPLIT_FILE

MANIFEST_FILE = ".pestzoo-written"
# These describe one model, so a save replaces all of them or none.
MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, CALIBRATION_FILE, SPLIT_FILE, FINGERPRINT_FILE)


class FileManifest:
    """Records the digest of each file that it writes, and replaces only files that match one.

    Its methods take the name of a file in `directory`, or an absolute path. Nothing is created or
    changed before the first `write`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self._path = directory, directory / MANIFEST_FILE
        text = self._path.read_text("ascii", "replace") if self._path.exists() else ""
        self._digests = set(text.split())

    def is_recorded(self, name: str | Path) -> bool:
        """Return whether `name` is a regular file whose content this manifest has recorded."""
        path = self.directory / name
        is_regular = path.is_file() and not path.is_symlink()
        return is_regular and compute_file_digest(path) in self._digests

    def can_write(self, name: str | Path) -> bool:
        """Return whether `name` is recorded or does not exist."""
        return not os.path.lexists(self.directory / name) or self.is_recorded(name)

    def require_writable(self, name: str | Path, option: str = "out") -> None:
        """Raise a `PestzooError` that names `option` unless `can_write(name)`."""
        if not self.can_write(name):
            raise PestzooError(
                f"{self.directory / name} was not written by pestzoo for this run, or has changed "
                f"since, so it will not be replaced. Move it, or choose another "
                f"{format_option(option)}."
            )

    def remove(self, name: str | Path) -> None:
        """Remove the file `name` if it is recorded."""
        if self.is_recorded(name):
            (self.directory / name).unlink()

    def write(self, files: Mapping[str | Path, Content], *, is_new_run: bool = False) -> None:
        """Write all files to disk, and then replace each one atomically, in order.

        If a file cannot be replaced, as when it is open on Windows, the old checkpoint is restored.

        Args:
            files: The content for each name.
            is_new_run: Remove the old config before the weights are replaced, so that no reader
                pairs one run's labels with another run's weights.
        """
        contents = {self.directory / name: content for name, content in files.items()}
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(contents, partial(self._install_files, is_new_run=is_new_run))

    def _install_files(self, staged: Mapping[Path, Path], *, is_new_run: bool) -> None:
        """Record the staged files in the manifest, back up the checkpoint, and replace it."""
        for path in staged:
            self.require_writable(path.absolute())
        digests = [compute_file_digest(temporary_path) for temporary_path in staged.values()]
        # An interrupted append leaves a partial digest, which matches no file.
        write_and_sync(self._path, "".join(f"\n{digest}" for digest in digests).encode(), "ab")
        self._digests.update(digests)
        backups = {
            path: make_temporary_path(path)
            for path in staged
            if path.name in MODEL_FILES + CARD_FILES
        }
        try:
            for path in filter(Path.exists, backups):
                _link_or_copy(path, backups[path])
            self._replace_files(staged, backups, is_new_run)
        finally:
            for backup in backups.values():
                with suppress(OSError):  # The next run removes any that remain.
                    backup.unlink()

    def _replace_files(
        self, staged: Mapping[Path, Path], backups: Mapping[Path, Path], is_new_run: bool
    ) -> None:
        try:
            for path, temporary_path in staged.items():
                if is_new_run and path.name == WEIGHTS_FILE:
                    self.remove(CONFIG_FILE)
                temporary_path.replace(path)
        except BaseException:
            for path, backup in backups.items():
                if not backup.exists():
                    path.unlink(missing_ok=True)
                elif not path.exists():
                    commit_new_files({path: backup})
                elif not staged[path].exists():
                    backup.replace(path)
            raise


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and cloud drives have no hard links.
        shutil.copyfile(source, target)
