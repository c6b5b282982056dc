"""Other libraries with pestzoo's models, through the examples in docs/how-to/clients.md."""

import os
import shlex
from pathlib import Path

import pytest

from benchmarks.accuracy import baselines
from examples.drawn_leaves import draw_leaves
from pestzoo.data.readers import read_layout
from pestzoo.data.training_set import validate_and_split
from tests.models.zoo import BACKBONES
from tests.support import ROOT, read_code_blocks, run_python

pytestmark = pytest.mark.slow
PAGE = ROOT / "docs/how-to/clients.md"
FASTAI_EXAMPLE, PIPELINE_EXAMPLE, TIMM_SAVE_EXAMPLE, SEGMENTATION_EXAMPLE = read_code_blocks(
    PAGE, "python"
)


def run_example(example, check, project):
    """Run the docs' `example`, followed by the assertions in `check`, in a new interpreter."""
    seeding = "import timm.utils; timm.utils.random_seed(0)"
    run_python("-c", f"{seeding}\n{example}\n{check}", cwd=project)


@pytest.mark.parametrize("name", ["gha_net_r18", "am_msff_mnv3"])
def test_fastai_trains_added_modules_with_frozen_backbone(name, project):
    check = f"""
import timm, torch
initial_state = timm.create_model("{name}", pretrained=True).stages.state_dict()
body = learn.model[0].model
assert body.fusion.scale.any()
for key, weight in body.stages.named_parameters():
    assert weight.ndim == 1 or torch.equal(weight.cpu(), initial_state[key]), key
losses = [row[0] for row in learn.recorder.values]
assert losses[-1] < losses[0], losses

default_learner = vision_learner(loaders, "{name}")
default_learner.fit(1)
assert not default_learner.model[0].model.fusion.scale.any()
default_learner.fine_tune(1)
assert default_learner.model[0].model.fusion.scale.any()
"""
    run_example(FASTAI_EXAMPLE.replace("gha_net_r18", name), check, project)


def test_fastai_predicts_label_and_probabilities_with_pestzoo_losses(project):
    check = """
expected = learn.predict("leaf.jpg")
for learn.loss_func in (pestzoo.BalancedFocalLoss(), pestzoo.GroupLoss()):
    label, index, probabilities = learn.predict("leaf.jpg")
    assert (label, index) == expected[:2], label
    assert probabilities.allclose(expected[2]), probabilities
"""
    run_example(FASTAI_EXAMPLE, check, project)


def test_transformers_pipeline_matches_classifier_predict(project):
    check = """
from pathlib import Path
from pestzoo.checkpoint.format import read_config

run_directories = ["runs/first"]
for name in ("gha_net_r18", "am_msff_mnv3", "am_msff_convnext_t"):
    pestzoo.finetune("photos", name, out=f"runs/{name}", epochs=1, img_size=64)
    run_directories.append(f"runs/{name}")
for run_directory in run_directories:
    config = read_config(Path(run_directory))
    temperature = config["pestzoo"]["calibration"]["temperature"]
    outputs = pipeline("image-classification", model=run_directory)("leaf.jpg")
    scaled = [output["score"] ** (1 / temperature) for output in outputs]
    (prediction,) = pestzoo.load(run_directory).predict(["leaf.jpg"])
    assert outputs[0]["label"] == prediction.label, (outputs, prediction)
    assert abs(scaled[0] / sum(scaled) - prediction.confidence) < 1e-4, (outputs, prediction)
"""
    run_example(PIPELINE_EXAMPLE, check, project)


def test_transformers_pipeline_loads_model_saved_by_timm(project):
    check = """
prediction = pestzoo.load("saved").predict(["leaf.jpg"])[0]
assert predictions[0]["label"] == prediction.label
assert abs(predictions[0]["score"] - prediction.confidence) < 1e-4
"""
    run_example(TIMM_SAVE_EXAMPLE, check, project)


def test_segmentation_encoder_has_gradients_for_all_parameters(project):
    check = f"""
for name in {list(BACKBONES)}:
    for architecture in (smp.Unet, smp.FPN):
        network = architecture(f"tu-{{name}}", encoder_weights=None, classes=2)
        network(torch.rand(2, 3, 64, 96)).sum().backward()
        assert network.encoder.model.model.added_parameters()
        assert all(p.grad is not None for p in network.encoder.parameters()), name
"""
    run_example(SEGMENTATION_EXAMPLE, check, project)


@pytest.fixture
def split_project(tmp_path):
    """A working directory that has a dataset with train and validation splits in `split`."""
    for name in ("train", "validation"):
        draw_leaves(tmp_path / "split" / name, per_class=4)
    return tmp_path


def test_timm_scripts_train_and_validate(split_project):
    if "TIMM_REPO" not in os.environ:
        pytest.skip("TIMM_REPO is not set to a clone of timm. The wheel omits timm's scripts")
    (split_project / "timm-repo").symlink_to(Path(os.environ["TIMM_REPO"]).resolve())
    _, train, validate = "".join(read_code_blocks(PAGE, "sh")).splitlines()
    run_python("-m", *shlex.split(train), cwd=split_project)
    assert '"top1"' in run_python("-m", *shlex.split(validate), cwd=split_project).stdout


def test_timm_only_script_trains_saves_and_reloads(split_project):
    (split_project / "script.py").write_text(
        """
import sys, timm, torch
from timm.data import create_dataset, create_loader, resolve_data_config
from timm.utils import CheckpointSaver, ModelEmaV3

def train(name):
    model = timm.create_model(name, pretrained=True, num_classes=3, drop_path_rate=0.1)
    config = resolve_data_config({"img_size": 64}, model=model)
    loader = create_loader(
        create_dataset("", "split", split="train"), config["input_size"], 4, is_training=True,
        num_workers=1, device=torch.device("cpu"),
    )
    model.to(memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3, layer_decay=0.9)
    ema = ModelEmaV3(model, decay=0.5)
    for x, y in loader:
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update(model)
    CheckpointSaver(model, optimizer, model_ema=ema, checkpoint_dir=".").save_checkpoint(0, 1)
    reloaded = timm.create_model(name, num_classes=3)
    timm.models.load_checkpoint(reloaded, "model_best.pth.tar", use_ema=True)
    assert reloaded.fusion.scale.any()
    torch.testing.assert_close(reloaded.eval()(x), ema.module(x), atol=1e-4, rtol=1e-4)

if __name__ == "__main__":  # The loader's worker process imports this file.
    for name in sys.argv[1:]:
        train(name)
""",
        "utf-8",
    )
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    run_python(
        *launcher,
        "-m",
        "pestzoo",
        "run",
        "script.py",
        "gha_net_r18",
        "am_msff_mnv3",
        cwd=split_project,
    )


@pytest.mark.parametrize("train_baseline", [baselines.train_with_fastai, baselines.train_with_timm])
def test_benchmark_baseline_learns_and_predicts_in_input_order(
    train_baseline, shared_images, tmp_path
):
    records = validate_and_split(read_layout(shared_images).records, 0.15, 0, None)
    baselines.link_class_directories(records, tmp_path)
    paths = [shared_images / f"{color}/0.png" for color in ("red", "blue", "green")]
    assert train_baseline(tmp_path, 6, size=64)(paths) == ["red", "blue", "green"]
