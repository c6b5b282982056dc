"""`GroupLoss`, and the behavior that it probabilities with `BalancedFocalLoss`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pestzoo import BalancedFocalLoss, GroupLoss
from tests import oracles


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_group_loss_equals_cross_entropy_of_class_mean_features(smoothing):
    classifier = nn.Linear(6, 9).double()
    features = torch.randn(9, 6, dtype=torch.float64, requires_grad=True)
    target = torch.tensor([7, 0, 7, -100, 3, 7, 0, 7, -100])
    losses = []
    for label in (0, 3, 7):
        exp_logits = classifier(features[target == label].mean(0)).exp()
        log_p = (exp_logits / exp_logits.sum()).log()
        losses.append(-(1 - smoothing) * log_p[label] - smoothing * log_p.mean())
    actual = GroupLoss(label_smoothing=smoothing)(classifier(features), target)
    oracles.assert_same_outputs_and_gradients(
        actual, sum(losses) / 3, [features, *classifier.parameters()]
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_group_loss_with_one_sample_per_class_equals_cross_entropy(dtype):
    logits, target = torch.randn(4, 200), torch.tensor([156, 0, 2, 1])
    logits[0, 3] = -torch.inf
    torch.testing.assert_close(
        GroupLoss()(logits, target.to(dtype)), F.cross_entropy(logits, target)
    )


def test_group_loss_is_differentiable_zero_if_all_targets_are_ignored():
    logits = torch.randn(3, 4, requires_grad=True)
    loss = GroupLoss(ignore_index=1)(logits, torch.ones(3, dtype=torch.long))
    loss.backward()
    assert (loss, logits.grad.abs().sum()) == (0, 0)


def test_group_loss_uses_device_and_dtype_of_logits():
    target = torch.tensor([0, 0, 0, 1])
    logits = torch.tensor([[6e4, 0.0]] * 3 + [[0.0, 0.0]], dtype=torch.float16)
    torch.testing.assert_close(GroupLoss()(logits, target), torch.tensor(2.0).log().half() / 2)
    assert GroupLoss()(logits.to("meta"), target.to("meta")).is_meta


@pytest.mark.parametrize("target", [torch.rand(2, 3), torch.zeros(2, 1).long(), torch.zeros(2)])
def test_group_loss_rejects_targets_that_are_not_class_indices(target):
    with pytest.raises(ValueError, match="class indices"):
        GroupLoss()(torch.randn(2, 3), target)


@pytest.mark.parametrize("criterion", [GroupLoss(), BalancedFocalLoss()], ids=str)
def test_loss_is_differentiable_zero_for_empty_batch(criterion):
    classifier = nn.Linear(6, 4)
    loss = criterion(classifier(torch.zeros(0, 6)), torch.zeros(0, dtype=torch.long))
    loss.backward()
    assert (loss, classifier.weight.grad.abs().sum()) == (0, 0)


@pytest.mark.parametrize("criterion", [GroupLoss(), BalancedFocalLoss()], ids=str)
def test_loss_implements_fastai_activation_and_decodes(criterion):
    probabilities = torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.25, 0.25]])
    torch.testing.assert_close(criterion.activation(probabilities.log() + 3), probabilities)
    assert (criterion.decodes(probabilities).tolist(), criterion.decodes(probabilities[0])) == (
        [1, 0],
        1,
    )
