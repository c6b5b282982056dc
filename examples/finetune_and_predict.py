"""Fine-tune a model, evaluate it on held-out images, and classify an in-memory image.

python examples/finetune_and_predict.py
"""

import random
from pathlib import Path

from drawn_leaves import draw_leaf, draw_leaves

import pestzoo

# Replace this with your own directory, which needs one subdirectory of images per class.
data_directory = draw_leaves(Path("runs/example-leaves"), per_class=32)

run = pestzoo.finetune(
    data_directory,
    "am_msff_r18",
    out="runs/example",
    epochs=6,
    img_size=96,
    test_fraction=0.15,
    overwrite=True,
)

# `evaluate` scores only the test images that `finetune` held out.
evaluation = pestzoo.evaluate(run, data_directory)
print(evaluation["summary"])
print(f"Accuracy on drawn leaves: {evaluation['accuracy']:.1%}")

# Every image gets a label. `unsure` is True if the model abstains, so always check it.
classifier = pestzoo.load(run)
(prediction,) = classifier.predict([draw_leaf("rust", random.Random(1))])
suffix = ", but unsure" if prediction.unsure else ""
print(f"A new leaf with rust: {prediction.label}, {prediction.confidence:.1%}{suffix}")
