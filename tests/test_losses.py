"""`BalancedFocalLoss`: its equations, its numerical range and its arguments."""

import itertools

import pytest
import torch
from torch import nn

from pestzoo import BalancedFocalLoss
from tests import oracles

COUNTS = [50, 7, 1, 20]
WEIGHT = [0.5, 2.0, 1.0, 3.0]
BALANCE_MODES = [
    ("paper", None),
    ("paper", COUNTS),
    ("none", None),
    ("effective", COUNTS),
    ("logit", COUNTS),
]
REDUCTIONS = ["mean", "sum", "none"]


@pytest.mark.parametrize(("balance", "counts"), BALANCE_MODES)
@pytest.mark.parametrize("soft_targets", [True, False])
def test_focal_loss_matches_reference_implementation(balance, counts, soft_targets):
    logits = (2 * torch.randn(6, 4, dtype=torch.float64)).requires_grad_()
    if soft_targets:
        target = torch.randn_like(logits).softmax(1)
        rows, divisor = target.tolist(), 6
    else:
        target = torch.tensor([0, 0, 3, -100, 1, 0])
        rows = [None if y < 0 else [float(c == y) for c in range(4)] for y in target]
        divisor = sum(WEIGHT[y] for y in target if y >= 0)

    for reduction, gamma, smoothing in itertools.product(REDUCTIONS, [0.5, 2], [0, 0.2]):
        shared_options = {"balance": balance, "gamma": gamma, "beta": 0.9, "tau": 0.7}
        criterion = BalancedFocalLoss(
            torch.tensor(WEIGHT),
            class_counts=counts,
            reduction=reduction,
            label_smoothing=smoothing,
            **shared_options,
        )
        sample_losses = oracles.compute_focal_losses(
            logits, rows, counts=counts, weight=WEIGHT, smoothing=smoothing, **shared_options
        )
        expected = {
            "mean": sample_losses.sum() / divisor,
            "sum": sample_losses.sum(),
            "none": sample_losses,
        }[reduction]
        oracles.assert_same_outputs_and_gradients(criterion(logits, target), expected, [logits])


def test_focal_loss_defaults_match_paper():
    # p = 1/2 everywhere, and the classes have 3/4 and 1/4 of the batch.
    loss = BalancedFocalLoss()(torch.zeros(4, 2), torch.tensor([0, 0, 0, 1]))
    assert loss.item() == pytest.approx((3 * 0.925 + 0.975) / 4 * 0.25 * 0.693147, rel=1e-5)


@pytest.mark.parametrize("shape", [(4,), (1, 4), (7, 4), (3, 4, 5), (2, 4, 3, 5)])
@pytest.mark.parametrize("soft_targets", [True, False])
def test_focal_loss_without_focusing_or_balance_equals_cross_entropy(shape, soft_targets):
    logits = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    class_axis = min(1, len(shape) - 1)
    target = torch.randn_like(logits).softmax(class_axis)
    options = {}
    if not soft_targets:
        target = target.argmax(class_axis)
        options = {"ignore_index": 2} if target.numel() > 1 else {}
    weights = [None, torch.tensor(WEIGHT, dtype=torch.float64)]
    for weight, reduction, smoothing in itertools.product(weights, REDUCTIONS, [0, 0.1]):
        options |= {"reduction": reduction, "label_smoothing": smoothing}
        criterion = BalancedFocalLoss(weight, gamma=0, balance="none", **options)
        reference = nn.CrossEntropyLoss(weight, **options)
        oracles.assert_same_outputs_and_gradients(
            criterion(input=logits, target=target), reference(logits, target), [logits]
        )


@pytest.mark.parametrize("gamma", [0, 0.01, 0.5, 1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_focal_loss_gradients_are_finite_for_extreme_logits(gamma, dtype):
    rows = [[20, 0], [-100, 0], [0, -100], [1000, -1000], [0, -torch.inf]]
    logits = torch.tensor(rows, dtype=dtype, requires_grad=True)
    loss = BalancedFocalLoss(gamma=gamma)(logits, torch.zeros(5, dtype=torch.long))
    loss.backward()
    assert loss.item() == pytest.approx(0.9 * 100 / 5, rel=0.01)
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("balance", ["paper", "effective", "logit"])
def test_focal_loss_is_finite_for_class_without_samples(balance):
    criterion = BalancedFocalLoss(balance=balance, class_counts=[10, 0], reduction="none")
    losses = criterion(torch.zeros(2, 2), torch.tensor([0, 1]))
    assert ((losses > 0.1) & (losses < 0.2)).all()


@pytest.mark.parametrize(("balance", "counts"), BALANCE_MODES)
def test_focal_loss_treats_one_hot_targets_as_indices(balance, counts):
    criterion = BalancedFocalLoss(balance=balance, class_counts=counts, label_smoothing=0.1)
    logits, target = torch.randn(5, 4), torch.tensor([0, 0, 1, 3, 0])
    torch.testing.assert_close(criterion(logits, torch.eye(4)[target]), criterion(logits, target))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_focal_loss_is_differentiable_zero_if_all_targets_are_ignored(reduction):
    logits = torch.randn(3, 4, requires_grad=True)
    criterion = BalancedFocalLoss(reduction=reduction, label_smoothing=0.1)
    loss = criterion(logits, torch.full((3,), -100))
    loss.sum().backward()
    assert torch.equal(loss, torch.zeros(3 if reduction == "none" else ()))
    assert torch.equal(logits.grad, torch.zeros(3, 4))


@pytest.mark.parametrize(("balance", "counts"), BALANCE_MODES)
def test_focal_loss_uses_device_and_dtype_of_logits(balance, counts):
    counts = counts and [count * 10_000 for count in counts]  # These overflow float16.
    criterion = BalancedFocalLoss(torch.tensor(WEIGHT), balance=balance, class_counts=counts).half()
    logits, target = torch.randn(5, 4), torch.tensor([0, 0, 1, 3, 2])
    expected = criterion(logits.double(), target)
    assert expected.isfinite()
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        torch.testing.assert_close(criterion(logits.to(dtype), target), expected.to(dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert criterion(logits.bfloat16(), target).dtype == torch.float32
    for device in ["meta", *(["cuda"] if torch.cuda.is_available() else [])]:
        assert criterion(logits.to(device), target.to(device)).device.type == device


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": "inverse"}, "balance .*inverse"),
        ({"balance": "effective"}, "effective.*class_counts"),
        ({"balance": "logit"}, "logit.*class_counts"),
        ({"class_counts": [3, -1]}, r"class_counts .*\[3.0, -1.0]"),
        ({"class_counts": [0, 0]}, r"class_counts .*\[0.0, 0.0]"),
        ({"class_counts": [1, 2, 3]}, "3 values, but the logits have 2"),
        ({"weight": torch.ones(1)}, "1 values, but the logits have 2"),
        ({"gamma": -1}, "gamma"),
        ({"reduction": "avg"}, "reduction"),
        ({"label_smoothing": 2}, "label_smoothing"),
    ],
)
def test_focal_loss_rejects_invalid_argument(options, message):
    with pytest.raises(ValueError, match=message):
        BalancedFocalLoss(**options)(torch.zeros(2, 2), torch.tensor([0, 1]))


def test_focal_loss_rejects_invalid_targets():
    with pytest.raises(ValueError, match="read as probabilities"):
        BalancedFocalLoss()(torch.zeros(2, 2), torch.tensor([0.0, 1.0]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        BalancedFocalLoss()(torch.zeros(2, 2), torch.tensor([0, 2]))
