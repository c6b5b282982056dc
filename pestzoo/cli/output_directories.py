"""The directories where `predict` writes heatmaps and sorted copies, without replacing a file."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.files import NumberedFileWriter
from pestzoo.data.files import find_files, is_image_file
from pestzoo.data.readers.path_names import to_directory_name
from pestzoo.data.records import compute_file_digest
from pestzoo.inference.classifier import Classifier, Prediction

HEATMAP_SUFFIX = ".heatmap.jpg"
UNSURE_DIRECTORY = "unsure"


def _validate_directory(path: Path, purpose: str) -> Path:
    """Return `path` expanded, if it is a writable directory or can be created as one."""
    path = path.expanduser()
    existing_path = next(filter(Path.exists, (path, *path.absolute().parents)))
    if not existing_path.is_dir():
        raise PestzooError(f"{existing_path} is a file. Choose a directory for {purpose}.")
    if not os.access(existing_path, os.W_OK):
        raise PestzooError(f"Cannot write in {existing_path}. Choose a directory for {purpose}.")
    return path


def _require_regular_file(path: Path) -> None:
    if not path.is_file():
        raise PestzooError(
            "it no longer exists, or is a pipe or a device, which cannot be read twice."
        )


def _is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is in `directory`. A symlink to a file is located where the link is."""
    location = path if path.is_dir() else path.parent
    return Path(os.path.realpath(location)).is_relative_to(os.path.realpath(directory))


class HeatmapDirectory:
    """The output directory of `--heatmaps`.

    Args:
        path: The directory. It is created with the first heatmap.
        classifier: The classifier that computes the heatmaps.

    Raises:
        PestzooError: The model has no feature maps, or `path` cannot be a writable directory.
    """

    def __init__(self, path: Path, classifier: Classifier) -> None:
        classifier._backend.require_attribution()
        self.path = _validate_directory(path, "the heatmaps")
        self._classifier = classifier
        self._writer = NumberedFileWriter()

    def should_skip(self, image_path: Path) -> bool:
        """Return whether `image_path` is a heatmap in this directory rather than an input."""
        return (
            image_path.name.endswith(HEATMAP_SUFFIX)
            and image_path.parent.resolve() == self.path.resolve()
        )

    def save_heatmap(self, image_path: Path, label: str) -> Path:
        """Write the heatmap of `image_path` for the class `label`, and return the new path."""
        _require_regular_file(image_path)
        content = self._classifier.heatmap(image_path, label)._repr_jpeg_()
        return self._writer.write(self.path, image_path.stem, HEATMAP_SUFFIX, content)


class SortDirectory:
    """The output directory of `--sort`, with one subdirectory for each predicted class.

    An image is not copied if a file with the same bytes exists anywhere in the directory, so a
    repeated run preserves the corrections that the user made by moving files.

    Args:
        path: The directory. It is created with the first copy.
        input_paths: The images and directories that `predict` reads.
        heatmap_directory: The directory of `--heatmaps`, if any.
        labels: The model's class names.

    Raises:
        PestzooError: `path` cannot be a writable directory, or it contains one of `input_paths`,
            `heatmap_directory` or unsorted input images.
    """

    def __init__(
        self,
        path: Path,
        input_paths: Sequence[Path],
        heatmap_directory: Path | None,
        labels: Sequence[str],
    ) -> None:
        self.path = _validate_directory(path, "the sorted images")
        nested_paths = [source for source in input_paths if _is_inside(source, self.path)]
        # The heatmap directory may not exist yet, so test the path of a file in it.
        if heatmap_directory and _is_inside(
            heatmap_directory.expanduser() / HEATMAP_SUFFIX, self.path
        ):
            nested_paths.append(heatmap_directory)
        if nested_paths:
            raise PestzooError(
                f"{nested_paths[0]} is inside {self.path}. Point --sort at another directory."
            )
        if any(
            source.is_dir() and self.path.resolve().is_relative_to(source.resolve())
            for source in input_paths
        ):
            self._reject_unsorted_images(labels)
        # An existing file is hashed only when an input image of the same size arrives.
        self._unhashed_paths_by_size: dict[int, list[Path]] = defaultdict(list)
        for file in filter(Path.is_file, find_files(self.path)):
            self._unhashed_paths_by_size[file.stat().st_size].append(file)
        self._writer = NumberedFileWriter()
        self._digests: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._new_copies: set[Path] = set()

    def _reject_unsorted_images(self, labels: Sequence[str]) -> None:
        """Refuse a destination with images that no earlier sort can have put there.

        Sorting writes into subdirectories only. Users may then add subdirectories for new classes.
        """
        class_directories = [UNSURE_DIRECTORY, *map(to_directory_name, labels)]
        was_sorted = any((self.path / name).is_dir() for name in class_directories)
        for path in find_files(self.path):
            if (path.parent == self.path or not was_sorted) and is_image_file(path):
                raise PestzooError(
                    f"{self.path} holds input images that are not sorted, such as {path}. "
                    "Point --sort at a new directory, or move those images out of this one."
                )

    def should_skip(self, image_path: Path) -> bool:
        """Return whether `image_path` is in this directory. Count it if it predates this run."""
        if is_inside := _is_inside(image_path, self.path):
            self._counts["skipped"] += image_path.resolve() not in self._new_copies
        return is_inside

    def copy_image(self, image_path: Path, prediction: Prediction) -> None:
        """Copy `image_path`, if new, to the subdirectory for `prediction`. Keep its timestamps."""
        _require_regular_file(image_path)
        content, file_status = image_path.read_bytes(), image_path.stat()
        same_size_paths = self._unhashed_paths_by_size.pop(len(content), ())
        self._digests.update(map(compute_file_digest, same_size_paths))
        if (digest := hashlib.sha256(content).hexdigest()) in self._digests:
            self._counts["duplicate"] += 1
            return
        name = UNSURE_DIRECTORY if prediction.unsure else to_directory_name(prediction.label)
        stem = image_path.stem.lstrip(".~") or "photo"  # Image searches ignore hidden files.
        copy_path = self._writer.write(self.path / name, stem, image_path.suffix, content)
        self._digests.add(digest)
        self._new_copies.add(copy_path.resolve())
        self._counts["copied"] += 1
        self._counts["unsure"] += prediction.unsure
        os.utime(copy_path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))

    def format_summary(self) -> str:
        """Return a message with the numbers of copied, duplicate and skipped images."""
        summary = (
            f"Copied {self._counts['copied']} images into {self.path}, "
            f"{self._counts['unsure']} of them into {UNSURE_DIRECTORY}."
        )
        if duplicate_count := self._counts["duplicate"]:
            summary += f" {duplicate_count} more were there already."
        if skipped_count := self._counts["skipped"]:
            summary += f" Skipped {skipped_count} images in its subdirectories as already sorted."
        return summary
