"""Train the two small zoo models that need no download.

    python -m scripts.train_offline [beans] [coffee]

PESTZOO_DATA must name the directory that holds both datasets. Each model is distilled from
`convnext_t_dinov2_s`, and replaces its directory in pestzoo/zoo/. Runs under runs/shipping/ are
resumed or reused, so delete them to train again.
"""

import sys

import torch

import pestzoo
from benchmarks.accuracy.datasets import get_data_directory, load_records
from scripts.crop_zoo.image_collections import COLLECTIONS
from scripts.recalibration import recalibrate_checkpoint
from scripts.zoo_files import RUNS_DIRECTORY, ensure_finetuned, write_zoo_model

ARCHITECTURE, TEACHER = "am_msff_mnv3", "convnext_t_dinov2_s"
RECIPES = {
    "beans": pestzoo.Recipe(epochs=24),
    "coffee": pestzoo.Recipe(img_size=(192, 384), epochs=24, zoom=0.7),
}
# The text for each model's card.
LIMITATIONS = {
    "beans": "The model was trained only on close-ups of bean leaves in the field, from one "
    "dataset, and has not been tested on any other. It predicts one disease per leaf.",
    "coffee": "The model was trained only on single, picked leaves that lie lengthwise in a 2:1 "
    "image on a plain background, from one dataset. Photograph leaves in the same way: it is not "
    "meant for leaves on the tree. It predicts only a leaf's main stress.",
}


def build_model(dataset: str) -> None:
    """Train the model of `dataset`, and replace its directory in the zoo."""
    name, data = f"{ARCHITECTURE}.{dataset}", get_data_directory(dataset)
    teacher = ensure_finetuned(data, RUNS_DIRECTORY / f"{dataset}-teacher", model=TEACHER)
    student = ensure_finetuned(
        data, RUNS_DIRECTORY / dataset, model=ARCHITECTURE, teacher=teacher, recipe=RECIPES[dataset]
    )
    files = recalibrate_checkpoint(student, load_records(dataset), torch.float16)
    write_zoo_model(name, files, data, COLLECTIONS[dataset], LIMITATIONS[dataset])


if __name__ == "__main__":
    for dataset_name in sys.argv[1:] or RECIPES:
        build_model(dataset_name)
