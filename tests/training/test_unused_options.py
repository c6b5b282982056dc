"""Options that a run cannot use."""

import pytest

import pestzoo
from pestzoo import PestzooError
from tests.support import train_tiny


def test_views_are_refused_without_a_probe(shared_images, shared_run, tmp_path):
    options_by_cause = {
        "without pretrained weights": {"model": "test_convnext", "pretrained": False},
        "recipe has none": {"recipe": pestzoo.Recipe(probe=False)},
        "keeps the checkpoint's classifier.*recipe='probe'": {"model": shared_run},
    }
    for cause, options in options_by_cause.items():
        with pytest.raises(PestzooError, match=f"views=2.*{cause}"):
            train_tiny(shared_images, tmp_path / "run", views=2, **options)
    run = pestzoo.finetune(shared_images, shared_run, out=tmp_path / "run", recipe="probe", views=2)
    assert run.best_epoch == 0


@pytest.mark.parametrize(
    "option", [{}, {"lr": 0.1}, {"frozen": 0.5}, {"sampler": "class-balanced"}], ids=str
)
def test_epoch_options_are_reported_without_epochs(
    option, shared_images, shared_run, tmp_path, capsys
):
    pestzoo.finetune(shared_images, shared_run, out=tmp_path, recipe="probe", **option)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert [line.split("`")[1] for line in warnings] == list(option)
