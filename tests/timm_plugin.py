"""A pytest plugin that runs timm's tests/test_models.py on pestzoo's models (`make test-timm`)."""

import pytest
import timm
from huggingface_hub import hf_hub_download

import pestzoo

ARCHITECTURES = {info.name.partition(".")[0] for info in pestzoo.list_models()}
list_all_models = timm.list_models


def is_pestzoo_model(name):
    return name.partition(".")[0] in ARCHITECTURES


def list_pestzoo_models(*arguments, module=None, **options):
    """List only pestzoo's models, as a replacement for `timm.list_models`.

    `module` is ignored, because it would exclude them from timm's tests of intermediates and
    pruning.
    """
    return list(filter(is_pestzoo_model, list_all_models(*arguments, **options)))


timm.list_models = list_pestzoo_models


def get_model_name(item):
    return str(item.callspec.params.get("model_name")) if hasattr(item, "callspec") else ""


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(
        items=[item for item in items if not is_pestzoo_model(get_model_name(item))]
    )
    items[:] = [item for item in items if is_pestzoo_model(get_model_name(item))]


def pytest_runtest_setup(item):
    if item.originalname.endswith("_pretrained"):
        repository = timm.get_pretrained_cfg(get_model_name(item)).hf_hub_id
        try:
            if repository:  # The crop-trained tags are bundled, and have no repository.
                hf_hub_download(repository, "model.safetensors")
        except OSError:
            pytest.skip(f"{repository} cannot be downloaded")
