"""`RunRecorder`: the history of a run, and what is saved and logged after each of its rows."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from pestzoo.checkpoint.format import serialize_checkpoint
from pestzoo.checkpoint.history import get_validation_scores, has_training_ended, select_best_row
from pestzoo.data.duplicates.fingerprints import FINGERPRINT_FILE, serialize_fingerprints
from pestzoo.data.readers import Layout
from pestzoo.data.records import Record, collect_fingerprints
from pestzoo.data.splits import SPLIT_FILE, SPLITS, serialize_splits
from pestzoo.training.callbacks import Callback
from pestzoo.training.messages import log_history_row
from pestzoo.training.network import Network
from pestzoo.training.options import TrainingOptions
from pestzoo.training.provisional_calibration import select_provisional_rows
from pestzoo.training.resume import ResumeState
from pestzoo.training.run_directory import RunDirectory
from pestzoo.uncertainty.calibration import Calibration


class RunRecorder:
    """Saves a run's progress, and reports it to the log, the trackers and the callbacks.

    If `state` has a history, its weights are loaded into `network`, and any files that the
    interrupted run did not finish are written.

    Args:
        directory: The run's open directory.
        state: The state of a new run, or of the run that is resumed.
        network: The model.
        layout: The data, as it was read.
        records: The readable images, each with its split.
        micro_batch_size: The maximum number of images in a training forward pass.
        trackers: The experiment trackers of this process.
        callbacks: The user's callbacks.

    Attributes:
        history: One row for each probe and each epoch so far.
        calibration: The calibration that was saved last.
        is_saving: Whether a save is incomplete, so that the files may not match `history`.
    """

    def __init__(
        self,
        directory: RunDirectory,
        state: ResumeState,
        network: Network,
        layout: Layout,
        records: Sequence[Record],
        *,
        micro_batch_size: int,
        trackers: Sequence[Any],
        callbacks: Sequence[Callback],
    ) -> None:
        self._directory, self._state, self._network = directory, state, network
        self._layout, self._records, self._micro_batch_size = layout, records, micro_batch_size
        self._trackers, self._callbacks = trackers, callbacks
        self.history, self.calibration = state.history, Calibration()
        val_records = [record for record in records if record.split == "val"]
        rows = select_provisional_rows(val_records, network.labels)
        self._allows_provisional = len(network.members) == 1 and bool(rows)
        self.is_saving = False
        if state.history:
            network.model.load_state_dict(state.snapshot.pop("model"))
            saved = state.snapshot.pop("calibration")
            self.calibration = Calibration.from_config(saved["facts"], saved["tensors"])
        directory.start(state, self._serialize_files)
        self._row_start_time = time.monotonic()

    def pop_trainer_state(self) -> dict[str, Any]:
        """Return the trainer's state from before the interruption, if any, and release it here."""
        trainer_state = dict(self._state.snapshot)
        self._state.snapshot.clear()
        return trainer_state

    def save(
        self,
        row: dict[str, Any],
        calibration: Calibration,
        trainer_state: Mapping[str, Any] | None = None,
    ) -> None:
        """Append a row to the history and save the resume state, and the model if it is the best.

        Args:
            row: The new row, which gets the column "seconds".
            calibration: The calibration of the best model so far.
            trainer_state: The trainer's state, if more epochs follow.
        """
        row["seconds"] = round(time.monotonic() - self._row_start_time, 1)
        self.is_saving = True
        self.history.append(row)
        self.calibration = calibration
        snapshot = {
            "model": self._network.model.state_dict(),
            **(trainer_state or {}),
            "calibration": {"facts": calibration.to_config(), "tensors": calibration.to_tensors()},
        }
        self._directory.save(replace(self._state, snapshot=snapshot), self._serialize_files)
        self.is_saving = False
        log_history_row(self.history, self._state.resolved_options["epochs"])
        values = {name: value for name, value in row.items() if name not in ("epoch", "step")}
        for tracker in self._trackers:
            tracker.log(values, step=row["epoch"])
        for callback in self._callbacks:
            callback.on_save(row)
        self._row_start_time = time.monotonic()

    def is_provisional(self, history: list[dict[str, Any]]) -> bool:
        """Return whether the best row of `history` is first saved with a provisional calibration.

        That holds for a fine-tuning epoch other than the run's last, if the data allows it.
        """
        if not (history and self._allows_provisional):
            return False
        row, options = select_best_row(history), self._state.resolved_options
        has_ended = has_training_ended(history, options["epochs"], options["patience"])
        return row["epoch"] > 0 and not (has_ended and row is history[-1])

    def load_best_weights(self) -> None:
        """Load the weights of the saved checkpoint into the model, in every process."""
        self._network.model.load_state_dict(self._directory.read_weights())

    def save_final_calibration(self, calibration: Calibration) -> None:
        """Rewrite the checkpoint with `calibration`, after `load_best_weights`."""
        self.calibration = calibration
        serialize_files = partial(self._serialize_checkpoint, is_provisional=False)
        self._directory.rewrite_calibration(self.history, serialize_files)

    def _serialize_files(self) -> dict[str, bytes]:
        """Return the files that the last row of the history changes, in the order to write them."""
        files, row = {}, self.history[-1]
        if len(self.history) == 1:
            files[SPLIT_FILE] = serialize_splits(self._records, self._layout)
            files[FINGERPRINT_FILE] = serialize_fingerprints(collect_fingerprints(self._records))
        if select_best_row(self.history) is row:
            files |= self._serialize_checkpoint(is_provisional=self.is_provisional(self.history))
        return files

    def _serialize_checkpoint(self, *, is_provisional: bool) -> dict[str, bytes]:
        network, metadata = self._network, self._create_metadata(select_best_row(self.history))
        if is_provisional:
            metadata["provisional_calibration"] = True
        return serialize_checkpoint(network.model, network.timm_config, metadata, self.calibration)

    def _create_metadata(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the training section of `config.json`, whose keys are part of the file format."""
        counts = Counter(record.split for record in self._records)
        network, options = self._network, TrainingOptions.from_dict(self._state.resolved_options)
        teacher = self._state.teacher if row["step"] == "distillation" else None
        licenses = [*network.base_licenses, *(teacher["licenses"] if teacher else ())]
        return {
            "base_models": network.base_models,
            "base_licenses": list(dict.fromkeys(licenses)),
            "from_checkpoint": network.from_checkpoint,
            "recipe": asdict(options.recipe),
            "precision": options.precision,
            "photos_per_pass": self._micro_batch_size,
            "photos": {split: counts[split] for split in SPLITS},
            **({"leaked_photos": counts["leaked"]} if counts["leaked"] else {}),
            "epoch": row["epoch"],
            "untrained_modules": network.are_modules_untrained(row),
            **({"trained_branch": True} if row["step"] == "branch" else {}),
            **({"kept_classes": row["kept_classes"]} if row["step"] == "adaptation" else {}),
            **({"cross_validated": row["val_photos"]} if "folds" in row else {}),
            **({"teacher": teacher} if teacher else {}),
            "validation": get_validation_scores(row),
        }
