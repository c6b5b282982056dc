"""The checkpoint format, its validation, and the resolution of model names."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from PIL import Image
from safetensors.torch import load, save
from timm.models import save_for_hf

import pestzoo
from pestzoo import PestzooError
from pestzoo.checkpoint.limits import validate_config_values
from pestzoo.checkpoint.sources import ModelSource, resolve_model_source
from pestzoo.models.hub_backbone import BACKBONE, REPOSITORY
from pestzoo.models.pretrained import ZOO_DIRECTORY
from tests.fake_hub import enable_offline_mode, serve_hub, upload_directory
from tests.support import make_images, make_noisy_image, read_csv, train_tiny

MODEL_KWARGS = {"msff_width": 16, "rga": False, "global_pool": "max"}
LABELS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def am_msff_result(shared_images, tmp_path_factory):
    """The `TrainingResult` of a model with non-default arguments and preprocessing."""
    options = {"img_size": 48, "crop_mode": "border", "lr": 1e-3, "model_kwargs": MODEL_KWARGS}
    return train_tiny(shared_images, tmp_path_factory.mktemp("run"), model="am_msff_r18", **options)


@pytest.fixture(scope="module")
def am_msff_run(am_msff_result):
    """The run directory of `am_msff_result`."""
    return Path(am_msff_result)


@pytest.fixture(scope="module")
def am_msff_classifier(am_msff_result):
    return pestzoo.load(am_msff_result)


def load_config(directory):
    return json.loads((directory / "config.json").read_bytes())


def update_config(directory, **changes):
    (directory / "config.json").write_text(json.dumps(load_config(directory) | changes), "utf-8")


def update_pretrained_cfg(directory, **changes):
    update_config(directory, pretrained_cfg=load_config(directory)["pretrained_cfg"] | changes)


def read_temperature(directory):
    return load_config(directory)["pestzoo"]["calibration"]["temperature"]


def test_timm_reproduces_labels_preprocessing_and_probabilities(am_msff_run, am_msff_classifier):
    model = timm.create_model(f"local-dir:{am_msff_run}", pretrained=True).eval()
    assert model.pretrained_cfg["label_names"] == LABELS
    assert MODEL_KWARGS.items() <= timm.models.get_model_args(model).items()
    data_config = timm.data.resolve_model_data_config(model)
    assert (data_config["input_size"], data_config["crop_mode"]) == ((3, 48, 48), "border")
    assert timm.data.resolve_model_data_config(model, use_test_size=True) == data_config

    image = Image.fromarray(make_noisy_image((200, 50, 50), size=(30, 90)))
    logits = model(timm.data.create_transform(**data_config)(image)[None])
    expected = (logits / read_temperature(am_msff_run)).softmax(1)[0]
    (prediction,) = am_msff_classifier.predict([image])
    assert list(prediction.probabilities.values()) == pytest.approx(expected.tolist(), abs=1e-4)


def test_loaded_model_reproduces_the_validation_loss(
    am_msff_result, am_msff_run, am_msff_classifier, shared_images
):
    rows = [row for row in read_csv(am_msff_run / "split.csv") if row["split"] == "val"]
    predictions = am_msff_classifier.predict([shared_images / row["path"] for row in rows])
    log_probabilities = torch.tensor([list(p.probabilities.values()) for p in predictions]).log()
    logits = log_probabilities * read_temperature(am_msff_run)
    targets = torch.tensor([LABELS.index(row["label"]) for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, targets)
    assert loss == pytest.approx(am_msff_result.validation["loss"], abs=1e-4)


def test_checkpoint_loads_offline_with_an_empty_cache(am_msff_run, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with enable_offline_mode():
        assert timm.create_model(f"local-dir:{am_msff_run}", pretrained=True).num_classes == 3
        assert pestzoo.load(am_msff_run).labels == LABELS


def test_checkpoint_omits_local_paths_and_backbone_metadata(am_msff_run, shared_images):
    assert sorted(path.name for path in am_msff_run.glob("[!.]*")) == [
        "README.md",
        "calibration.safetensors",
        "config.json",
        "history.csv",
        "model.safetensors",
        "split.csv",
    ]
    for file_name in ("config.json", "README.md"):
        text = (am_msff_run / file_name).read_text("utf-8")
        assert str(shared_images.parent) not in text
        assert ".png" not in text
    config = load_config(am_msff_run)
    assert config["pestzoo"]["format_version"] == 3
    assert not {"tag", "license", "description", "hf_hub_id"} & config["pretrained_cfg"].keys()
    assert "num_classes" not in config["model_args"]


def test_card_names_the_base_model_and_the_imagenet_terms(am_msff_run):
    card = ModelCard.load(am_msff_run / "README.md")
    assert card.data.base_model == ["timm/resnet18.a1_in1k"]
    assert card.data.base_model_relation == "finetune"
    assert "ImageNet's own terms are non-commercial" in card.text


def test_labels_are_escaped_in_the_card_and_the_split_file(tmp_path):
    labels, directory = ["<script>", "=1+1", "```", "a\n# b"], tmp_path / "run"
    train_tiny(make_images(tmp_path / "data", dict.fromkeys(labels, 3)), directory)
    assert pestzoo.load(directory).labels == labels
    html = MarkdownIt().render((directory / "README.md").read_text("utf-8"))
    assert "&lt;script&gt;\n=1+1\n```\na\\n# b\n</code>" in html
    assert "'=1+1" in {row["label"] for row in read_csv(directory / "split.csv")}


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda run: (run / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda run: (run / "model.safetensors").write_bytes(b"half"), "damaged"),
        (lambda run: (run / "calibration.safetensors").unlink(), "has no calibration"),
        (lambda run: (run / "calibration.safetensors").write_bytes(b"half"), "damaged"),
        (lambda run: (run / "config.json").write_bytes(b"{"), "damaged"),
        (lambda run: (run / "config.json").write_bytes(b"[]"), "damaged"),
        (lambda run: update_config(run, model_args={"width": 3}), "size mismatch"),
        (lambda run: update_config(run, architecture="my_net"), "architecture='my_net'.*Import"),
        (lambda run: update_config(run, label_names=None), "has no label_names"),
        (lambda run: update_config(run, label_names=["a", "a", "b"]), "label_names.*unique"),
        (lambda run: update_config(run, pestzoo={"format_version": 4}), "version=4.*Upgrade"),
    ],
)
def test_load_rejects_an_invalid_checkpoint(corrupt, cause, run):
    corrupt(run)
    with pytest.raises(PestzooError, match=cause):
        pestzoo.load(run)


@pytest.mark.parametrize("name", ["am_msff_r50", "am_msff_r50.tv_in1k"])
def test_load_rejects_a_model_with_only_backbone_weights(name):
    with pytest.raises(PestzooError, match=rf"{name} has only ImageNet weights.*finetune"):
        pestzoo.load(name)


def test_finetune_rejects_a_newer_format(run, shared_images, tmp_path):
    update_config(run, pestzoo={"format_version": 4})
    with pytest.raises(PestzooError, match=r"format_version=4.*Upgrade"):
        train_tiny(shared_images, tmp_path / "next", model=f"local-dir:{run}")


def test_load_rejects_a_single_channel_model(tmp_path):
    save_for_hf(timm.create_model("test_resnet", in_chans=1), tmp_path, safe_serialization=True)
    with pytest.raises(PestzooError, match=r"in_chans=1.*RGB"):
        pestzoo.load(tmp_path)


@pytest.fixture
def assert_commands_reject(command, shared_images, monkeypatch):
    """A function that asserts that every command rejects a checkpoint with one line on stderr."""
    # If validation ever passes by mistake, the missing token still prevents an upload.
    monkeypatch.setattr("pestzoo.checkpoint.publish.get_token", lambda: None)

    def assert_rejected(directory, cause):
        for arguments in (
            ["predict", directory, shared_images, "--json"],
            ["eval", directory, shared_images],
            ["export", directory, "--out", directory.parent / "model.onnx"],
            ["publish", directory, "farm/colors"],
        ):
            status, stdout, stderr = command(*arguments)
            assert (status, stdout, stderr.count("\n")) == (1, "", 1)
            assert cause in stderr

    return assert_rejected


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize(
    ("file_stem", "key"),
    [("model", "6.bias"), ("model", "4.running_var"), ("calibration", "6/centres")],
)
def test_commands_reject_a_non_finite_tensor(file_stem, key, value, run, assert_commands_reject):
    path = run / f"{file_stem}.safetensors"
    tensors = load(path.read_bytes())
    tensors[key].view(-1)[0] = value
    path.write_bytes(save(tensors))
    assert_commands_reject(run, f"{key} has NaN or infinite values")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("std", [0.2, 0, 0.2]),
        ("std", 0.2),
        ("mean", [0.5, 0.5]),
        ("mean", [0.5, float("nan"), 0.5]),
        ("mean", "grey"),
        ("interpolation", "smooth"),
        ("crop_pct", -1),
        ("crop_pct", 1e-4),
        ("crop_pct", 0),
        ("crop_mode", ["center"]),
        ("input_size", [3, 50000, 50000]),
        ("input_size", [3, 0, 32]),
        ("input_size", [32, 32]),
        ("num_classes", 10**10),
    ],
    ids=str,
)
def test_commands_reject_an_out_of_range_config_value(
    key, value, run, shared_images, assert_commands_reject
):
    update_pretrained_cfg(run, **{key: value})
    assert_commands_reject(run, f"its {key} must be")
    with pytest.raises(PestzooError, match=f"its {key} must be"):
        train_tiny(shared_images, run.parent / "next", model=run)


def test_predict_reports_an_unsupported_input_size_in_one_line(command, run, shared_images):
    update_pretrained_cfg(run, input_size=[3, 2, 2])
    status, _, stderr = command("predict", run, shared_images)
    assert (status, stderr.count("\n")) == (1, 1)
    assert "fails on its input" in stderr


def test_config_validation_accepts_every_pretrained_cfg_in_timm():
    names = timm.list_pretrained()
    for name in names:
        cfg = json.loads(json.dumps(timm.get_pretrained_cfg(name).to_dict()))
        validate_config_values({"pretrained_cfg": cfg})
    assert len(names) > 1000


@pytest.mark.parametrize("allow_registry", [False, True])
def test_resolver_prefers_a_checkpoint_but_not_a_dataset_to_a_zoo_model(
    allow_registry, shared_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("onion/healthy").mkdir(parents=True)
    for name in ("onion", "gha_net.onion"):
        expected = ModelSource(name, ZOO_DIRECTORY / "gha_net.onion")
        assert resolve_model_source(name, allow_registry=allow_registry) == expected
    for name in ("maize", "pests"):
        shutil.copytree(shared_run, name)
        expected = ModelSource(name, Path(name))
        assert resolve_model_source(name, allow_registry=allow_registry) == expected
        assert pestzoo.load(name).labels == LABELS


def test_resolver_prefers_an_architecture_to_a_directory_only_for_training(
    shared_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shared_run, "gha_net")
    assert resolve_model_source("gha_net") == ModelSource("gha_net", Path("gha_net"))
    source = resolve_model_source("gha_net", allow_registry=True)
    assert source == ModelSource("gha_net", registry_name="gha_net")


@pytest.mark.parametrize(
    "name",
    ["pests", "pest_groups", "pest_groups.fb_in22k", f"hf-hub:{REPOSITORY}", BACKBONE],
)
def test_resolver_maps_aliases_to_the_default_backbone_for_training(name):
    source = resolve_model_source(name, allow_registry=True)
    assert source == ModelSource(name, registry_name=BACKBONE)


@pytest.mark.parametrize(("prefix", "allow_registry"), [("hf-hub", False), ("hf_hub", True)])
def test_resolver_downloads_a_hub_checkpoint(
    prefix, allow_registry, shared_run, tmp_path, monkeypatch
):
    name = f"{prefix}:farm/colors"
    with serve_hub(tmp_path, monkeypatch) as hub:
        upload_directory(hub, "farm/colors", shared_run)
        source = resolve_model_source(name, allow_registry=allow_registry)
    assert source == ModelSource(name, source.directory, hub_name="hf-hub:farm/colors")
    assert load_config(source.directory) == load_config(shared_run)
