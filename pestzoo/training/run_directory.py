"""`RunDirectory`: the one interface to the files of a training run."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pestzoo._utils.errors import DivergenceError, PestzooError
from pestzoo._utils.files import Content, remove_temporary_files, write_new_files
from pestzoo._utils.logging import format_option, log_warning
from pestzoo._utils.text import serialize_csv
from pestzoo.checkpoint.format import CARD_FILES, CONFIG_FILE, WEIGHTS_FILE
from pestzoo.checkpoint.history import HISTORY_FILE, format_epoch_name
from pestzoo.checkpoint.model_card import render_model_card
from pestzoo.data.readers import Layout
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.locking import lock_directory, require_writable_directory
from pestzoo.training.manifest import MODEL_FILES, FileManifest
from pestzoo.training.resume import ResumeState

# The resume state or, if the run has a `state_dir`, a pointer to it.
RESUME_FILE = "resume.pt"
# The state before the first save. It is a separate file, so that a run that is overwritten can
# still be resumed until the new one saves.
START_FILE = ".pestzoo-started"
RUN_FILES = (*MODEL_FILES, HISTORY_FILE, RESUME_FILE)

type FileSerializer = Callable[[], Mapping[str, bytes]]


class RunDirectory:
    """The output directory of a run. Every process calls its methods, and rank 0 does the work.

    A save writes the resume state first. If the process exits before it writes the checkpoint,
    `start` writes the checkpoint from that state when the run is resumed.

    Attributes:
        path: The directory.
    """

    def __init__(self, path: Path, context: DistributedContext) -> None:
        self.path, self._context = path, context
        self._resume_path, self._start_path = path / RESUME_FILE, path / START_FILE
        self._manifest: FileManifest
        # This run's state file in `state_dir`, and the one that RESUME_FILE pointed to at first.
        self._external_path: Path | None = None
        self._previous_path: Path | None = None
        self._owns_previous_path = True
        self._is_unsaved = False

    @contextmanager
    def open(
        self, layout: Layout, *, resume: bool, overwrite: bool, state_dir: str | None
    ) -> Iterator[ResumeState | None]:
        """Lock and validate the directory. If the block completes, remove the resume state.

        Args:
            layout: The dataset's layout. `path` must not be inside the dataset.
            resume: Load the state of the interrupted run.
            overwrite: Allow the files of an earlier run to be replaced.
            state_dir: The directory for the resume state, if it is not this one.

        Yields:
            The state to resume from, or None for a new run.
        """
        with ExitStack() as stack:
            yield self._context.run_on_main(self._open, stack, layout, resume, overwrite, state_dir)
            self._context.run_on_main(self._remove_state)

    def start(self, state: ResumeState, serialize_files: FileSerializer) -> None:
        """Record that a new run has started, or complete the last save of a resumed one.

        Args:
            state: The run's state.
            serialize_files: Returns the files of the last history row. Only rank 0 calls it.
        """
        self._context.run_on_main(self._start, state, serialize_files)

    def save(self, state: ResumeState, serialize_files: FileSerializer) -> None:
        """Write `state`, the files that `serialize_files` returns, and then the history."""
        self._context.run_on_main(self._save, state, serialize_files)

    def read_weights(self) -> dict[str, torch.Tensor]:
        """Return the state dict of the checkpoint that this run has saved."""
        return self._context.run_on_main(self._read_weights)

    def rewrite_calibration(
        self, history: list[dict[str, Any]], serialize_files: FileSerializer
    ) -> None:
        """Write the files of `serialize_files`, except the weights, which must be unchanged."""

        def write_files() -> None:
            files = {name: x for name, x in serialize_files().items() if name != WEIGHTS_FILE}
            self._write_files({}, files, history)

        self._context.run_on_main(write_files)

    def _read_weights(self) -> dict[str, torch.Tensor]:
        path = self.path / WEIGHTS_FILE
        if not self._manifest.is_recorded(WEIGHTS_FILE):
            raise PestzooError(
                f"Cannot calibrate the best epoch: {path} is missing or has changed. Restore it, "
                f"and continue with {format_option('resume', True)}."
            )
        return safetensors.torch.load(path.read_bytes())

    def _open(
        self, stack: ExitStack, layout: Layout, resume: bool, overwrite: bool, state_dir: str | None
    ) -> ResumeState | None:
        layout.require_outside(self.path, "out")
        stack.enter_context(lock_directory(self.path))
        stack.push(self._discard_diverged_start)
        self._manifest = FileManifest(self.path)
        for name in (*RUN_FILES, self._select_card_name()):
            self._manifest.require_writable(name)
        if not (resume or overwrite) and any((self.path / name).exists() for name in RUN_FILES):
            choices = f"{format_option('resume', True)}, " * self._resume_path.exists()
            raise PestzooError(
                f"{self.path} holds an earlier run. Pass {choices}"
                f"{format_option('overwrite', True)} or another {format_option('out')}."
            )
        self._read_pointer()
        state = self._load_state(state_dir) if resume else None
        if state_dir := state_dir or (state.resolved_options["state_dir"] if state else None):
            layout.require_outside(Path(state_dir), "state_dir")
            require_writable_directory(Path(state_dir), "state_dir")
            # The name depends on this directory, so that several runs can share one `state_dir`.
            suffix = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:12]
            self._external_path = Path(state_dir, f"resume-{suffix}.pt")
            self._manifest.require_writable(self._external_path, "state_dir")
        return state

    def _read_pointer(self) -> None:
        if self._resume_path.exists():
            # With `mmap`, only the file's index is read.
            content = torch.load(self._resume_path, "meta", weights_only=True, mmap=True)
            if "location" in content:
                self._previous_path, owner = Path(content["location"]), Path(content["run"])
                # This directory may be a copy of a run that still needs that state.
                self._owns_previous_path = not owner.exists() or owner.samefile(self.path)

    def _load_state(self, state_dir: str | None) -> ResumeState:
        try:
            if self._resume_path.exists():
                path = self._find_state_file(state_dir)
                return ResumeState.from_dict(torch.load(path, "cpu", weights_only=True))
            if self._start_path.exists():
                return ResumeState.from_dict(json.loads(self._start_path.read_bytes()))
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise PestzooError(
                f"The resume state of {self.path} is damaged, or from another version of pestzoo. "
                "Resume with that version, or start a new run."
            ) from error
        raise PestzooError(
            f"There is nothing to resume in {self.path}: its run has ended, or had not begun to "
            f"train. Omit {format_option('resume')}."
        )

    def _find_state_file(self, state_dir: str | None) -> Path:
        """Return the file with the state. An external one may have been moved to `state_dir`."""
        if self._previous_path is None:
            return self._resume_path
        moved_paths = [Path(state_dir, self._previous_path.name)] if state_dir else []
        for path in [*moved_paths, self._previous_path]:
            if self._manifest.is_recorded(path.absolute()):
                self._previous_path = path.resolve()
                return path
        raise PestzooError(
            f"Cannot resume: the state {self._previous_path} is missing or has changed. If it was "
            f"moved, pass its directory as {format_option('state_dir')}. Otherwise start a new run."
        )

    def _start(self, state: ResumeState, serialize_files: FileSerializer) -> None:
        paths = [self.path / name for name in (*RUN_FILES, *CARD_FILES, START_FILE)]
        for path in filter(None, [*paths, self._previous_path, self._external_path]):
            remove_temporary_files(path)
        if state.history:
            self._write_files({}, serialize_files(), state.history)
        else:
            self._start_path.unlink(missing_ok=True)
            write_new_files({self._start_path: json.dumps(state.to_dict()).encode()})
            self._is_unsaved = True

    def _discard_diverged_start(self, _: object, error: BaseException | None, __: object) -> None:
        """Remove the start file of a run that diverged before any save, as it would do so again."""
        if isinstance(error, DivergenceError) and self._is_unsaved:
            self._start_path.unlink(missing_ok=True)

    def _save(self, state: ResumeState, serialize_files: FileSerializer) -> None:
        write_state = partial(torch.save, state.to_dict())
        files: dict[str | Path, Content] = {RESUME_FILE: write_state}
        if self._external_path:
            pointer = {"location": str(self._external_path), "run": str(self.path.resolve())}
            files = {self._external_path: write_state, RESUME_FILE: partial(torch.save, pointer)}
        self._write_files(files, serialize_files(), state.history)
        self._remove_superseded_state()

    def _write_files(
        self,
        state_files: dict[str | Path, Content],
        model_files: Mapping[str, bytes],
        history: list[dict[str, Any]],
    ) -> None:
        files, is_new_run = dict(state_files), len(history) == 1
        if CONFIG_FILE in model_files:
            files[self._select_card_name()] = render_model_card(model_files[CONFIG_FILE]).encode()
        files.update(model_files.items())
        try:
            self._manifest.write(files, is_new_run=is_new_run)
        except OSError as error:
            hint = f"continue with {format_option('resume', True)}"
            if is_new_run and self._resume_path.exists() and self._start_path.exists():
                # Resuming would continue the run that this one was to overwrite.
                hint = f"start again with {format_option('overwrite', True)}"
            raise PestzooError(
                f"Cannot save {format_epoch_name(history[-1]['epoch'])} in "
                f"{error.filename or self.path}: {error.strerror}. Fix that, then {hint}. "
                f"{format_option('state_dir')} keeps the large resume state on another disk."
            ) from error
        self._write_history(history)

    def _write_history(self, history: list[dict[str, Any]]) -> None:
        columns = list(dict.fromkeys(name for row in history for name in row))
        rows = ([row.get(name, "") for name in columns] for row in history)
        try:
            self._manifest.write({HISTORY_FILE: serialize_csv(columns, rows)})
        except PestzooError, OSError:
            # Users open this file in a spreadsheet, which must not end the run.
            log_warning(
                f"{HISTORY_FILE} was not updated: it is open or changed, or the disk is full."
            )

    def _select_card_name(self) -> str:
        """Return README.md, which the Hub displays, unless the user has a file of that name."""
        return next(filter(self._manifest.can_write, CARD_FILES), CARD_FILES[-1])

    def _remove_superseded_state(self) -> None:
        self._start_path.unlink(missing_ok=True)
        self._is_unsaved = False
        previous_path, self._previous_path = self._previous_path, None
        if previous_path and previous_path != self._external_path and self._owns_previous_path:
            self._manifest.remove(previous_path)

    def _remove_state(self) -> None:
        self._start_path.unlink(missing_ok=True)
        self._manifest.remove(RESUME_FILE)
        self._remove_superseded_state()
        if self._external_path:
            self._manifest.remove(self._external_path)
