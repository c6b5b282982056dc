"""Write the config of the zoo's "pests", with a calibration fitted on public insect images.

python -m scripts.calibrate_pests    # needs PESTZOO_DATA

Only the datasets' training and validation splits are used.
"""

from itertools import batched

import timm
import torch
from timm.models import split_model_name_tag
from torch import Tensor, nn

from benchmarks.insect_groups import INSECTS, list_insect_images
from pestzoo.checkpoint.format import CONFIG_FILE, create_timm_config, serialize_config
from pestzoo.data.decoding.images import load_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.inference.module import InferenceModule
from pestzoo.models.hub_backbone import REPOSITORY
from pestzoo.models.pest_groups import DIRECTORY, GROUPS, NAME
from pestzoo.uncertainty.calibration import Calibration
from pestzoo.uncertainty.energy import EnergyScore
from pestzoo.uncertainty.ood import LOGITS
from pestzoo.uncertainty.temperature import fit_temperature
from pestzoo.uncertainty.thresholds import TARGET_COVERAGES, AbstentionThresholds
from scripts.zoo_files import overwrite_files

# Lower than a fine-tuned model's, because "pests" was not trained on images like the user's.
DEFAULT_COVERAGE = 0.8
# The fraction of insect images above the OOD threshold. It is the same at every coverage, so that
# images of plain leaves are rejected at any answer_share.
OOD_REJECTION_RATE = 0.05
BATCH_SIZE = 8


def fit_calibration(logits: Tensor, ood_scores: Tensor, is_correct: Tensor) -> Calibration:
    """Fit the temperature and the abstention thresholds on N images and G groups.

    Args:
        logits: The uncalibrated logits (N, G).
        ood_scores: The energy scores (N).
        is_correct: A mask (N, G) of the groups that count as correct for each image.
    """
    targets = logits.masked_fill(~is_correct, -torch.inf).argmax(dim=1)
    temperature = fit_temperature(logits, targets)
    ood_threshold = ood_scores.quantile(1 - OOD_REJECTION_RATE).item()
    confidences = (logits / temperature).softmax(dim=1).amax(dim=1) * (ood_scores <= ood_threshold)
    thresholds = {
        coverage: AbstentionThresholds(confidences.quantile(1 - coverage).item(), ood_threshold)
        for coverage in TARGET_COVERAGES
    }
    return Calibration(
        temperature, len(logits), thresholds, {LOGITS: EnergyScore()}, DEFAULT_COVERAGE
    )


def render_config(model: nn.Module, calibration: Calibration) -> bytes:
    """Return the contents of config.json for `model`, created from `NAME`, and `calibration`."""
    architecture, tag = split_model_name_tag(NAME)
    preprocessing = timm.data.resolve_data_config(model=model)
    section = {
        "pretrained_tag": tag,
        "pretraining_dataset": "ImageNet",
        "base_models": [REPOSITORY],
        "taxa": {group: row["taxon"] for group, row in GROUPS.items()},
    }
    timm_config = create_timm_config(model, architecture, list(GROUPS), preprocessing)
    return serialize_config(timm_config, section, calibration)


@torch.no_grad()
def main() -> None:
    """Run the model on every insect image, and overwrite the config in the package."""
    samples = [sample for name in INSECTS for sample in list_insect_images(name, ("train", "val"))]
    model = timm.create_model(NAME, pretrained=True).eval()
    preprocessing = Preprocessing(**timm.data.resolve_data_config(model=model))
    module = InferenceModule(model, preprocessing, Calibration(ood_scorers={LOGITS: EnergyScore()}))
    images = (preprocessing.resize(load_image(path)) for path, _ in samples)
    outputs = [
        module(torch.stack(batch), torch.channels_last) for batch in batched(images, BATCH_SIZE)
    ]
    logits, ood_scores = map(torch.cat, zip(*outputs, strict=True))
    is_correct = torch.tensor([[group in groups for group in GROUPS] for _, groups in samples])
    calibration = fit_calibration(logits, ood_scores, is_correct)
    overwrite_files({DIRECTORY / CONFIG_FILE: render_config(model, calibration)})


if __name__ == "__main__":
    main()
