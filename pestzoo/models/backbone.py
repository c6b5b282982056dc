"""Partitions of timm models into stages, so that modules can be inserted between the stages."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Backbone:
    """A partition of a timm model, given as the names of its submodules in execution order.

    Attributes:
        architecture: The model's name in timm.
        stages: The submodules of each stage, with one stage per entry of `feature_info`.
        classifier: The final linear layer.
        neck: The submodules that expand the channels of the last stage's map before pooling. The
            added modules run before them.
        pre_logits: The submodules between pooling and the classifier. Their input is (B, C, 1, 1).
    """

    architecture: str
    stages: tuple[tuple[str, ...], ...]
    classifier: str
    neck: tuple[str, ...] = ()
    pre_logits: tuple[str, ...] = ()

    def prefixes(self) -> dict[str, str]:
        """Map each state-dict key prefix of the timm model to its prefix in a `StagedModel`."""
        names_by_container = {f"stages.{index}": names for index, names in enumerate(self.stages)}
        names_by_container |= {"neck": self.neck, "pre_logits": self.pre_logits}
        prefixes = {
            f"{name}.": f"{container}.{_flatten_module_name(name)}."
            for container, names in names_by_container.items()
            for name in names
        }
        return {**prefixes, f"{self.classifier}.": "classifier."}


def _flatten_module_name(name: str) -> str:
    """Replace the dots in `name`, which torch does not allow in the name of a child module."""
    return name.replace(".", "_")


def extract_submodules(model: nn.Module, names: Sequence[str]) -> nn.Sequential:
    """Return an `nn.Sequential` of the submodules of `model` with the given dotted `names`."""
    return nn.Sequential(
        OrderedDict((_flatten_module_name(name), model.get_submodule(name)) for name in names)
    )


def remap_key(key: str, prefixes: dict[str, str]) -> str:
    """Convert a state-dict key of a timm model to the corresponding key of a `StagedModel`.

    Args:
        key: The key in the timm model.
        prefixes: The result of `Backbone.prefixes`.

    Returns:
        `key` with its prefix replaced, or unchanged if no prefix matches.
    """
    for timm_prefix, staged_prefix in prefixes.items():
        if key.startswith(timm_prefix):
            return staged_prefix + key.removeprefix(timm_prefix)
    return key


def create_resnet_backbone(architecture: str) -> Backbone:
    """Create the partition of the timm ResNet named `architecture`."""
    stem = ("conv1", "bn1", "act1")
    stages = (stem, ("maxpool", "layer1"), ("layer2",), ("layer3",), ("layer4",))
    return Backbone(architecture, stages, classifier="fc")


RESNET18 = create_resnet_backbone("resnet18")
RESNET50 = create_resnet_backbone("resnet50")

CSPRESNET50 = Backbone(
    "cspresnet50",
    (("stem.conv1",), ("stem.pool", "stages.0"), ("stages.1",), ("stages.2",), ("stages.3",)),
    classifier="head.fc",
)

CONVNEXT_TINY = Backbone(
    "convnext_tiny",
    (("stem", "stages.0"), ("stages.1",), ("stages.2",), ("stages.3",)),
    classifier="head.fc",
    pre_logits=("head.norm",),
)

MOBILENETV3_LARGE = Backbone(
    "mobilenetv3_large_100",
    (
        ("conv_stem", "bn1", "blocks.0"),
        ("blocks.1",),
        ("blocks.2",),
        ("blocks.3", "blocks.4"),
        ("blocks.5",),
    ),
    classifier="classifier",
    neck=("blocks.6",),
    pre_logits=("conv_head", "norm_head", "act2"),
)
