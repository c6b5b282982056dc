"""The label table, which maps each collection's classes to one taxonomy of crop and condition.

The mapping in `labels.csv` is model-labeled, from the class names and, for the training classes of
maize, tomato, rice, cassava and cashew, from about a dozen images each. Each image's own label is
its collection's.
"""

import csv
from pathlib import Path
from typing import NamedTuple

# The model of all crops. Every other model has one crop.
ALL_CROPS = "crops"
# The crop of each single-crop model.
MODEL_CROPS = {
    "beans": "bean",
    **{crop: crop for crop in ("cashew", "cassava", "coffee", "maize", "onion", "rice", "tomato")},
}
MODELS = (ALL_CROPS, *MODEL_CROPS)


class SourceClass(NamedTuple):
    """One class of one collection, as a row of the label table.

    Attributes:
        collection: The collection's directory name.
        source_label: The class name in that collection.
        crop: The crop in the taxonomy.
        condition: The disease, pest or disorder in the taxonomy, or "healthy".
        agent: The pathogen or pest, if `source_label` names it.
        note: What the images show, where the name does not say so.
    """

    collection: str
    source_label: str
    crop: str
    condition: str
    agent: str
    note: str

    def is_in_scope(self, model: str) -> bool:
        """Return whether `model` is meant for this class's crop."""
        return model == ALL_CROPS or MODEL_CROPS[model] == self.crop

    def get_label(self, model: str) -> str:
        """Return the label that `model` should predict. Two models keep their released spelling."""
        labels = {"beans": self.source_label, "coffee": self.condition}
        return labels.get(model, f"{self.crop} {self.condition}")


def _read_label_table() -> dict[str, SourceClass]:
    lines = Path(__file__).with_name("labels.csv").read_text("utf-8").splitlines()
    rows = (SourceClass(**row) for row in csv.DictReader(lines))
    return {f"{row.collection}/{row.source_label}": row for row in rows}


# The rows by "collection/source_label", which is the `label` of every record in this package.
SOURCE_CLASSES = _read_label_table()
