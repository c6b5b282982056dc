"""Recognition of dataset formats without one class per image, to name them in error messages."""

import re
from pathlib import Path

from pestzoo.data.files import find_files
from pestzoo.data.readers.columns import has_image_suffix

_DETECTION_DESCRIPTION = (
    "a {} detection export, which annotates objects within images. pestzoo needs one label per "
    "image: export the data for classification, or crop the objects into class directories"
)
_GBIF_DESCRIPTION = (
    "a GBIF download, which identifies its images by gbifID and not by file name. Add a table "
    "with the columns file and label"
)
_YOLO_LINE = re.compile(rb"^\d+([ \t]+[\d.e-]+){4,}\s*$", re.MULTILINE)
_INSPECTED_BYTES = 64 * 1024


def describe_unsupported_format(root: Path) -> str | None:
    """Recognize a YOLO, Pascal VOC or COCO detection export, or a GBIF download, in `root`.

    Returns:
        The format and the fix, worded to follow "looks like", or None if none is recognized.
    """
    files = list(find_files(root))
    image_stems = {path.stem for path in files if has_image_suffix(path.name)}
    for path in files:
        suffix, is_sidecar = path.suffix.lower(), path.stem in image_stems
        if suffix not in (".csv", ".json", ".tsv", ".txt", ".xml") or not path.is_file():
            continue
        with path.open("rb") as file:
            head = file.read(_INSPECTED_BYTES)
        if b"gbifID" in head:
            return _GBIF_DESCRIPTION
        if suffix == ".txt" and is_sidecar and _YOLO_LINE.search(head):
            return _DETECTION_DESCRIPTION.format("YOLO")
        if suffix == ".xml" and is_sidecar and b"<bndbox>" in head:
            return _DETECTION_DESCRIPTION.format("Pascal VOC")
        if suffix == ".json" and b'"images"' in head and b'"file_name"' in head:
            # COCO Camera Traps gives whole images a category, without boxes.
            content = path.read_bytes()
            if b'"bbox"' in content or b'"category_id"' not in content:
                return _DETECTION_DESCRIPTION.format("COCO")
    return None
