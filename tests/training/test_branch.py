"""The branch stage, and fine-tuning of a model with a branch."""

import json
import shutil
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import pestzoo
from pestzoo import PestzooError
from pestzoo.training import map_cache
from pestzoo.training.branch_training import crop_maps_randomly, select_logit_weights
from pestzoo.training.stages import branch as branch_stage
from tests.support import load_weights, train_tiny
from tests.training.support import interrupt_run, load_validation_batch

BRANCH_WIDTH = 16


@pytest.fixture(scope="module")
def options(tiny_backbone):
    model_kwargs = {"backbone": f"local-dir:{tiny_backbone}", "width": BRANCH_WIDTH}
    options = {"model": "gha_net", "recipe": "probe", "epochs": None, "img_size": 32, "lr": 1e-4}
    return options | {"model_kwargs": model_kwargs}


@pytest.fixture(scope="module")
def branch_run(striped_images, options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("branch_run")
    return train_tiny(striped_images, directory, precision="float32", **options)


def load_branch_columns(run):
    return load_file(run.folder / "model.safetensors")["classifier.weight"][:, -BRANCH_WIDTH:]


@pytest.mark.parametrize("is_useful", [True, False])
def test_branch_is_kept_only_if_it_helps_validation(
    is_useful, striped_images, tiny_backbone, options, tmp_path, monkeypatch, capsys
):
    train_branch = branch_stage.train_branch

    def train_on_flipped_targets(branch, maps, targets, *args, **kwargs):
        return train_branch(branch, maps, 1 - targets, *args, **kwargs)

    if not is_useful:
        monkeypatch.setattr(branch_stage, "train_branch", train_on_flipped_targets)
    run = train_tiny(striped_images, tmp_path, **options)
    log, card = capsys.readouterr().err, (tmp_path / "README.md").read_text("utf-8")
    assert [row["step"] for row in run.history] == ["branch" if is_useful else "probe"]
    assert bool(load_branch_columns(run).any()) == is_useful
    assert ("The branch and the classifier" in card) == is_useful
    assert ("gets the weight 0" in log) == ("are untrained" in card) == (not is_useful)

    classifier = pestzoo.load(run, device="cpu")
    images, targets = load_validation_batch(run.folder, striped_images)
    loss = F.cross_entropy(classifier.model(images), targets).item()
    assert run.validation["loss"] == pytest.approx(loss, rel=1e-3)
    backbone_weights = load_file(tiny_backbone / "model.safetensors")
    for key, weight in classifier.model.backbone.state_dict().items():
        assert weight.equal(backbone_weights[key])
    assert str(tiny_backbone) not in (tmp_path / "config.json").read_text("utf-8")
    assert classifier.heatmap(striped_images / "vertical/1.png").weights.shape == (32, 32)


@pytest.mark.parametrize("loss", ["focal", None])
def test_branch_stays_at_zero_with_few_images_and_reports_an_unused_loss(
    loss, options, shared_images, tmp_path, capsys
):
    run = train_tiny(shared_images, tmp_path, **options, loss=loss)
    log = capsys.readouterr().err
    assert "folds" in run.history[0]
    assert branch_stage.TOO_FEW_IMAGES_MESSAGE in log
    assert not load_branch_columns(run).any()
    assert ("`loss` has no effect" in log) == bool(loss)


def test_branch_is_the_same_when_its_maps_exceed_the_memory_limit(
    branch_run, striped_images, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(map_cache, "MAX_MEMORY_BYTES", 1000)
    with mock.patch.object(tempfile, "TemporaryFile", wraps=tempfile.TemporaryFile) as create_file:
        run = train_tiny(striped_images, tmp_path, precision="float32", **options)
    assert create_file.call_args.kwargs["dir"] == str(tmp_path)
    assert load_branch_columns(run).any()
    assert load_weights(run.folder) == load_weights(branch_run.folder)
    assert all((branch_run.folder / path.name).exists() for path in tmp_path.iterdir())


def test_branch_trains_on_a_balanced_sample_if_the_disk_is_full(
    striped_images, options, tmp_path, monkeypatch, capsys
):
    train_branch, row_bytes, class_counts = branch_stage.train_branch, [], []

    def record_and_train(branch, read_maps, targets, *args, **kwargs):
        row_bytes.append(sum(x.nbytes for x in read_maps(torch.tensor([0]))))
        class_counts.append(targets.bincount().tolist())
        return train_branch(branch, read_maps, targets, *args, **kwargs, epochs=1)

    monkeypatch.setattr(branch_stage, "train_branch", record_and_train)
    train_tiny(striped_images, tmp_path / "all", **options)
    usage = SimpleNamespace(free=2 * 64 * row_bytes[0])
    monkeypatch.setattr(map_cache, "MAX_MEMORY_BYTES", 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    train_tiny(striped_images, tmp_path / "sample", **options)
    assert class_counts == [[85, 85], [32, 32]]
    assert capsys.readouterr().err.count("only 64 of the 170 images") == 1


@pytest.mark.parametrize("max_memory_bytes", [100, 10**6])
def test_map_cache_returns_the_appended_rows(max_memory_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(map_cache, "MAX_MEMORY_BYTES", max_memory_bytes)
    maps = [torch.randn(7, 2, 4, 3).bfloat16(), torch.randn(7, 5, 2, 1).bfloat16()]
    indices = torch.tensor([6, 0, 3, 3, 2])
    with map_cache.MapCache(tmp_path) as cache:
        for rows in (slice(3), slice(3, 7)):
            cache.append([x[rows] for x in maps])
        torch.testing.assert_close(cache.read(indices), [x[indices] for x in maps], atol=0, rtol=0)


def test_fine_tuning_with_a_branch_resumes_and_continues_from_its_checkpoint(
    striped_images, options, tmp_path
):
    options = options | {"recipe": None, "epochs": 2, "seed": 3, "loss": "focal", "batch_size": 85}
    expected = train_tiny(striped_images, tmp_path / "uninterrupted", **options)
    directory = interrupt_run(striped_images, tmp_path / "resumed", epoch=1, **options)
    pestzoo.finetune(striped_images, out=directory, resume=True)
    assert load_weights(directory) == load_weights(expected.folder)
    continued = train_tiny(striped_images, tmp_path / "continued", model=expected, lr=1e-6)
    assert continued.validation["accuracy"] > 0.8


def test_branch_trains_with_the_requested_loss(
    branch_run, striped_images, options, tmp_path, capsys
):
    def train_with_loss(name, loss):
        run = train_tiny(striped_images, tmp_path / name, precision="float32", loss=loss, **options)
        return load_branch_columns(run)

    focal_columns = train_with_loss("focal", "focal")
    assert not torch.allclose(load_branch_columns(branch_run), focal_columns, atol=1e-2)
    module = pestzoo.BalancedFocalLoss(balance="none", label_smoothing=0.1)
    assert train_with_loss("module", module).equal(focal_columns)
    assert "`loss` has no effect" not in capsys.readouterr().err


def test_custom_loss_module_trains_and_is_required_to_resume(shared_images, tmp_path):
    module = pestzoo.BalancedFocalLoss(balance="none")
    losses = {"named": "focal", "module": module, "margin": nn.MultiMarginLoss()}
    named_weights, module_weights, margin_weights = (
        load_weights(train_tiny(shared_images, tmp_path / name, loss=loss, epochs=2).folder)
        for name, loss in losses.items()
    )
    assert named_weights == module_weights != margin_weights
    config = json.loads((tmp_path / "module/config.json").read_bytes())
    assert config["pestzoo"]["recipe"]["loss"] == "custom"

    directory = interrupt_run(shared_images, tmp_path / "interrupted", loss=module)
    with pytest.raises(PestzooError, match="loss=None"):
        pestzoo.finetune(shared_images, out=directory, resume=True)
    resumed = pestzoo.finetune(shared_images, out=directory, resume=True, loss=module)
    assert len(resumed.history) == 4
    with pytest.raises(PestzooError, match=r"loss=Bilinear.*parameters"):
        train_tiny(shared_images, tmp_path / "trainable", loss=nn.Bilinear(3, 1, 1))


def test_early_stopping_of_a_checkpoint_survives_a_resume(
    branch_run, striped_images, tmp_path, capsys
):
    # With a learning rate of 0, every epoch equals the checkpoint.
    recipe = pestzoo.Recipe(patience=2, backbone_lr_scale=0.0, batch_size=85)
    options = {"model": branch_run, "recipe": recipe, "epochs": 9, "precision": "float32"}
    directory = interrupt_run(striped_images, tmp_path, epoch=2, model_kwargs={}, **options)
    run = pestzoo.finetune(striped_images, out=directory, resume=True)
    assert "stops early" in capsys.readouterr().err
    # Equal losses also show that the branch's batch norms kept their statistics.
    losses = [row["val_loss"] for row in run.history]
    assert losses == pytest.approx([branch_run.validation["loss"]] * 4, abs=1e-4)
    assert not (directory / "resume.pt").exists()


def test_fine_tuning_gives_the_probe_and_the_branch_separate_losses(
    striped_images, options, tmp_path
):
    loss_inputs, model_logits = [], []

    class RecordingLoss(nn.CrossEntropyLoss):
        def forward(self, logits, targets):
            loss_inputs.append(logits.detach())
            return super().forward(logits, targets)

    class LogitRecorder(pestzoo.Callback):
        def on_setup(self, model, groups):
            model.register_forward_hook(lambda _, __, logits: model_logits.append(logits.detach()))

    options = options | {"recipe": None, "epochs": 1, "precision": "float32"}
    train_tiny(
        striped_images, tmp_path, loss=RecordingLoss(), callbacks=[LogitRecorder()], **options
    )
    # On 170 images, the branch stage takes 50 steps, and the epoch takes 11.
    assert len(loss_inputs) == 50 + 2 * 11
    steps = zip(loss_inputs[50::2], loss_inputs[51::2], model_logits[:11], strict=True)
    for probe_logits, branch_logits, logits in steps:
        assert probe_logits.std() > 0 < branch_logits.std()
        torch.testing.assert_close(probe_logits + branch_logits / 2, logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("noise_stds", "expected"), [((1, 30), 0), ((2, 2), 1 / 2), ((3, 1), 2 / 3)]
)
def test_select_logit_weights_favors_the_less_noisy_head_and_calibrates(noise_stds, expected):
    targets = torch.arange(4).repeat(500)
    probe, branch = (3 * F.one_hot(targets) + std * torch.randn(2000, 4) for std in noise_stds)
    probe_weight, branch_weight = select_logit_weights(probe, branch, targets)
    assert branch_weight / (probe_weight + branch_weight) == pytest.approx(expected)
    confidences, predictions = (probe_weight * probe + branch_weight * branch).softmax(1).max(1)
    assert abs(confidences.mean() - (predictions == targets).float().mean()) < 0.02


def test_crop_maps_randomly_crops_the_same_region_of_each_map():
    coarse_map = torch.arange(35.0).view(1, 1, 7, 5)
    maps = [coarse_map.repeat_interleave(2, 2).repeat_interleave(2, 3), coarse_map]
    crops = [crop_maps_randomly(maps) for _ in range(50)]
    assert all(fine[..., ::2, ::2].equal(coarse) for fine, coarse in crops)
    assert {coarse.shape[2] for _, coarse in crops} == {4, 5, 6, 7}
