"""A classifier for groups of insects and other invertebrates, derived from an ImageNet-22k model.

docs/reference/pests.md describes the method and its accuracy.
"""

import csv
from functools import partial
from typing import Any

import torch
from timm.data import ImageNetInfo
from timm.models import ConvNeXt, build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo.models.arguments import validate_arguments
from pestzoo.models.hub_backbone import REPOSITORY, build_with_verified_backbone
from pestzoo.models.pretrained import IMAGENET_TERMS, ZOO_DIRECTORY, validate_state_dict_keys
from pestzoo.models.staged import clear_label_names

NAME, SHORT_NAME = "pest_groups.fb_in22k", "pests"
DIRECTORY = ZOO_DIRECTORY / "pest_groups"
# The logit of a masked entry. With -inf, the gradients would be NaN.
_MASKED_LOGIT = -1e4


def _read_table(file_name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((DIRECTORY / file_name).read_text("utf-8").splitlines()))


# The taxon and examples of each group, in the order of the logits.
GROUPS = {row["group"]: row for row in _read_table("groups.csv")}
# The groups of each ImageNet-22k class. A general class, such as "beetle", has several.
SYNSETS = {row["synset"]: row["groups"].split(";") for row in _read_table("synsets.csv")}


def _create_membership_mask(device: Any = None) -> Tensor:
    """Return a boolean mask (synsets, groups) that is true where a synset belongs to a group."""
    rows = [[group in groups for group in GROUPS] for groups in SYNSETS.values()]
    return torch.tensor(rows, device=device)


class GroupClassifier(nn.Linear):
    """A linear layer with one output per synset, whose logits are merged into one per group.

    A group's probability is the sum of its synsets' probabilities. A synset that belongs to several
    groups is divided among them, in proportion to the probability of their exclusive synsets.

    Args:
        in_features: The feature dimension D.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    membership: Tensor

    def __init__(self, in_features: int, device: Any = None, dtype: Any = None) -> None:
        super().__init__(in_features, len(SYNSETS), device=device, dtype=dtype)
        self.register_buffer("membership", _create_membership_mask(device))

    def forward(self, x: Tensor) -> Tensor:
        """Map features `x` (B, D) or (B, D, H, W) to group logits (B, G) or (B, G, H, W)."""
        synset_logits = F.linear(x.movedim(1, -1), self.weight, self.bias).unsqueeze(-1)
        is_exclusive = self.membership & (self.membership.sum(dim=1, keepdim=True) == 1)
        exclusive_logits = torch.where(is_exclusive, synset_logits, _MASKED_LOGIT)
        group_logits = exclusive_logits.logsumexp(dim=-2, keepdim=True)
        log_fractions = torch.where(self.membership, group_logits, _MASKED_LOGIT).log_softmax(-1)
        return (synset_logits + log_fractions).logsumexp(dim=-2).movedim(-1, 1)


class PestGroups(ConvNeXt):
    """ConvNeXt-T with a `GroupClassifier` if `num_classes` is the group count, else a linear one.

    Args:
        **timm_args: Passed to timm's `ConvNeXt`.
    """

    def __init__(self, **timm_args: Any) -> None:
        super().__init__(**timm_args)
        self._install_group_classifier()

    def reset_classifier(self, *args: Any, **kwargs: Any) -> None:
        """Replace the classifier as `ConvNeXt.reset_classifier` does, and clear the label names."""
        super().reset_classifier(*args, **kwargs)
        self._install_group_classifier()
        clear_label_names(self)

    def _install_group_classifier(self) -> None:
        if self.num_classes == len(GROUPS):
            head: Any = self.head
            weight = head.fc.weight
            classifier = GroupClassifier(weight.shape[1], weight.device, weight.dtype)
            head.fc = classifier.train(self.training)


def checkpoint_filter_fn(state_dict: dict[str, Tensor], model: PestGroups) -> dict[str, Tensor]:
    """Adapt `state_dict` to `model`: of an ImageNet-22k classifier, keep the rows in `SYNSETS`."""
    validate_state_dict_keys(state_dict, model, classifier_prefixes=("head.fc.",))
    state_dict, imagenet_synsets = dict(state_dict), ImageNetInfo("imagenet-22k").label_names()
    if model.num_classes != len(GROUPS):
        state_dict.pop("head.fc.membership", None)
    elif len(state_dict.get("head.fc.bias", ())) == len(imagenet_synsets):
        index_by_synset = {synset: index for index, synset in enumerate(imagenet_synsets)}
        indices = [index_by_synset[synset] for synset in SYNSETS]
        for key in ("head.fc.weight", "head.fc.bias"):
            state_dict[key] = state_dict[key][indices]
        state_dict["head.fc.membership"] = _create_membership_mask()
    return state_dict


default_cfgs = generate_default_cfgs(
    {
        NAME: {
            "hf_hub_id": REPOSITORY,
            "description": f"ImageNet-22k's {REPOSITORY}, summed into groups; not fine-tuned",
            "license": "apache-2.0",
            "notes": (IMAGENET_TERMS,),
            "num_classes": len(GROUPS),
            "label_names": tuple(GROUPS),
            "label_descriptions": {
                name: f"{row['taxon']}: {row['examples']}" for name, row in GROUPS.items()
            },
            "input_size": (3, 224, 224),
            "pool_size": (7, 7),
            "crop_pct": 1.0,
            "interpolation": "bicubic",
            "first_conv": "stem.0",
            "classifier": "head.fc",
        }
    }
)


@register_model
@validate_arguments()
def pest_groups(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create a model that predicts an invertebrate's group, such as "aphid", but not its species.

    The groups cover insects, mites, spiders, snails and earthworms.

    Args:
        pretrained: Whether to load the default backbone's ImageNet-22k weights.
        **kwargs: Passed to timm's `ConvNeXt`.
    """
    model = build_with_verified_backbone(
        partial(build_model_with_cfg, PestGroups),
        "pest_groups",
        pretrained,
        pretrained_filter_fn=checkpoint_filter_fn,
        feature_cfg={"out_indices": (0, 1, 2, 3), "flatten_sequential": True},
        **kwargs,
    )
    if getattr(model, "num_classes", 0) != model.pretrained_cfg.get("num_classes"):
        clear_label_names(model)
    return model
