import pytest
import torch

from pestzoo import Recipe
from pestzoo.training.optim import LearningRateSchedule, create_parameter_groups, freeze_layers
from pestzoo.training.recipe import RECIPES
from tests.training.support import create_plan, create_small_network


def compute_lr_factor(recipe, step, steps_per_epoch):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = LearningRateSchedule(optimizer, create_plan(recipe), steps_per_epoch)
    schedule.set_learning_rates(0)
    schedule.set_learning_rates(step)
    return optimizer.param_groups[0]["lr"] / 0.5


def get_hyperparameters(network, recipe):
    """Return the (learning rate, weight decay) of each parameter, by name."""
    groups = create_parameter_groups(network, create_plan(recipe, network.summarize()))
    values = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    return {name: values[parameter] for name, parameter in network.model.named_parameters()}


def resolve_backbone_lr_scale(network):
    return create_plan(Recipe(), network.summarize()).backbone_lr_scale


def test_parameter_groups_separate_the_backbone_from_added_modules():
    recipe = Recipe(lr=1.0, backbone_lr_scale=0.25, weight_decay=0.5)
    values = get_hyperparameters(create_small_network("am_msff_r18"), recipe)
    for name, (lr, _) in values.items():
        assert lr == (0.25 if name.startswith("stages.") else 1)
    assert values["global_pool.p"] == (1, 0)
    assert values["fusion.out.0.weight"] == (1, 0.5)
    values = get_hyperparameters(create_small_network("resnet18"), recipe)
    assert [name for name, (lr, _) in values.items() if lr == 1] == ["fc.weight", "fc.bias"]
    values = get_hyperparameters(create_small_network("test_resnet", pretrained=False), recipe)
    assert {lr for lr, _ in values.values()} == {1}


def test_backbone_lr_scale_grows_with_weights_under_batch_norm():
    network = create_small_network("am_msff_r18")
    scale = resolve_backbone_lr_scale(network)
    with torch.no_grad():
        for parameter in network.model.stages.parameters():
            parameter *= 3
    assert scale == pytest.approx(1.2, abs=0.1)
    assert resolve_backbone_lr_scale(network) == pytest.approx(3 * scale)


@pytest.mark.parametrize("name", ["am_msff_convnext_t", "convnext_tiny.fb_in22k"])
def test_backbone_lr_scale_ignores_batch_norms_of_added_modules(name):
    assert resolve_backbone_lr_scale(create_small_network(name)) == 0.1


def test_layer_decay_lowers_the_learning_rate_of_each_earlier_block():
    recipe = Recipe(lr=1.0, backbone_lr_scale=0.5, layer_decay=0.5)
    values = get_hyperparameters(create_small_network("resnet18"), recipe)
    names = ("fc", "layer4.1.conv1", "layer4.0.conv2", "layer3.1.bn1", "conv1")
    assert [values[f"{name}.weight"][0] for name in names] == [1, 2**-2, 2**-3, 2**-4, 2**-10]


def test_cosine_schedule_warms_up_and_decays_to_zero():
    factors = [compute_lr_factor(Recipe(epochs=10), step, 10) for step in range(100)]
    assert factors[0] == pytest.approx(0.1)
    assert factors[:10] == sorted(factors[:10])
    assert factors[9:] == sorted(factors[9:], reverse=True)
    assert factors[50] == pytest.approx(0.5)
    assert 0 < factors[-1] < 0.001


def test_am_msff_schedule_decays_once_per_epoch():
    factors = [compute_lr_factor(RECIPES["am-msff"], step, 2) for step in range(5)]
    assert factors == pytest.approx([1, 1, 0.96, 0.96, 0.9216])


def test_gha_net_schedule_starts_at_its_peak():
    factors = [compute_lr_factor(RECIPES["gha-net"], step, 1) for step in (0, 75, 149)]
    assert factors == pytest.approx([1, 0.5, 0], abs=1e-3)


@pytest.mark.parametrize(("interval", "cycle_epochs"), [(0, 1), (2, 2)])
def test_restarts_schedule_repeats_the_cosine_with_a_lower_peak(interval, cycle_epochs):
    recipe = Recipe(epochs=3 * cycle_epochs, schedule="restarts", patience=interval)
    factors = [compute_lr_factor(recipe, step, 20 // cycle_epochs) for step in range(60)]
    first, second, third = torch.tensor(factors).view(3, 20)
    cosine = [compute_lr_factor(Recipe(epochs=1), step, 20) for step in range(20)]
    torch.testing.assert_close(first, torch.tensor(cosine))
    torch.testing.assert_close([second, third], [0.8 * first, 0.64 * first])


def test_freeze_layers_includes_a_custom_batch_norm():
    class CustomBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
        pass

    network = create_small_network("resnet18")
    network.model.bn1 = CustomBatchNorm(64)
    plan = create_plan(Recipe(frozen_statistics=True))
    assert network.model.bn1 in freeze_layers(network, plan)
