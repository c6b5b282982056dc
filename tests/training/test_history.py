"""Selection of the best epoch, and early stopping."""

import pytest

from pestzoo.checkpoint.history import select_best_row, should_stop_early


@pytest.mark.parametrize(
    ("correct_counts", "expected"),
    [
        ([84, 80], False),  # The interval has not ended.
        ([84, 80, 88], True),  # 4 fewer errors of 16 are within the noise.
        ([84, 89, 80], False),
        ([75, 84, 80, 70], False),
        ([75, 84, 80, 70, 88], True),
        ([100, 100, 100], True),
        ([90, 95, 98], False),
        ([90, 95, 99], True),  # With one error left, no gain can exceed the noise.
    ],
)
def test_should_stop_early_requires_a_gain_beyond_the_noise(correct_counts, expected):
    history = [
        {"epoch": epoch, "val_accuracy": count / 100, "val_photos": 100}
        for epoch, count in enumerate(correct_counts)
    ]
    assert should_stop_early(history, 2) == expected
    assert not should_stop_early(history, 0)


@pytest.mark.parametrize(
    ("correct_counts_and_losses", "expected_epoch"),
    [
        ([(21, 0.33), (19, 0.2), (20, 0.13)], 3),
        ([(20, 0.13), (21, 0.33)], 1),
        ([(19, 0.13), (21, 0.33)], 2),
        ([(21, 0.33), (19, 0.13)], 1),
        ([(21, 0.4), (20, 0.3), (19, 0.2)], 2),
        ([(19, 0.1), (20, 0.2), (21, 0.3)], 3),
    ],
)
def test_select_best_row_uses_the_loss_within_one_image_of_the_top(
    correct_counts_and_losses, expected_epoch
):
    history = [
        {"epoch": epoch, "val_accuracy": count / 21, "val_loss": loss, "val_photos": 21}
        for epoch, (count, loss) in enumerate(correct_counts_and_losses, 1)
    ]
    assert select_best_row(history)["epoch"] == expected_epoch
