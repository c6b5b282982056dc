"""Print the table of docs/reference/zoo.md, which compares each model with its backbone.

python -m benchmarks.zoo_table
"""

from collections.abc import Iterator

import timm

import pestzoo
from benchmarks.cost import count_gmac
from benchmarks.tables import format_table


def generate_rows() -> Iterator[list[str]]:
    """Yield the header, and then one row for each ImageNet-pretrained model of the zoo."""
    cost_titles = ["Parameters (M)", "GMAC", "Backbone's parameters (M)", "Backbone's GMAC"]
    yield ["Model", "Input (px)", *cost_titles, "Weights", "License"]
    for info in pestzoo.list_models():
        if info.short_name:  # Only the ready models have a short name.
            continue
        repository = str(timm.get_pretrained_cfg_value(info.name, "hf_hub_id"))
        costs = []
        for name in (info.name, repository.removeprefix("timm/")):
            model = timm.create_model(name, num_classes=1000, device="meta")
            parameter_count = sum(parameter.numel() for parameter in model.parameters())
            costs += [f"{parameter_count / 1e6:.2f}", f"{count_gmac(model, info.input_size):.2f}"]
        yield [f"`{info.name}`", str(info.input_size), *costs, f"`{repository}`", info.license]


if __name__ == "__main__":
    print(format_table(generate_rows()), end="")
