"""Propagation of the starting weights' license to the config, the model card and `publish`."""

import json
import shutil

import pytest
import timm
from huggingface_hub import ModelCard
from timm.models import save_for_hf

import pestzoo
from pestzoo import PestzooError
from pestzoo.checkpoint.model_card import create_card_marker
from pestzoo.models.pretrained import ZOO_DIRECTORY
from tests.fake_hub import serve_hub, upload_directory
from tests.support import make_images, train_tiny

DINOV3 = "dinov3-license"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A minimal dataset, since licenses do not depend on the data."""
    return make_images(tmp_path_factory.mktemp("data"), {"blue": 4, "red": 4})


def save_backbone(directory, config_license=None, card_metadata=None):
    """Save a small model as timm does, which by default writes apache-2.0 to its config."""
    model = timm.create_model("test_resnet", num_classes=2)
    assert model.pretrained_cfg["license"] == "apache-2.0"
    if config_license:
        model.pretrained_cfg["license"] = config_license
    save_for_hf(model, directory, safe_serialization=True)
    if card_metadata:
        (directory / "README.md").write_text(f"---\n{card_metadata}\n---\n", "utf-8")
    return directory


def train_probe(data, output_directory, model, **model_kwargs):
    train_tiny(data, output_directory, model=model, model_kwargs=model_kwargs, epochs=0)
    return output_directory


def read_base_licenses(directory):
    return json.loads((directory / "config.json").read_bytes())["pestzoo"]["base_licenses"]


def read_published_card(hub, name="farm/model"):
    return ModelCard(hub.repositories[name].files["README.md"].decode())


@pytest.fixture(scope="module")
def restricted_run(dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("restricted")
    backbone = save_backbone(root / "backbone", DINOV3)
    return train_probe(dataset, root / "run", "gha_net", backbone=f"local-dir:{backbone}")


@pytest.mark.parametrize("role", ["model", "backbone"])
@pytest.mark.parametrize("source", ["local-dir", "hf-hub"])
@pytest.mark.parametrize(
    ("config_license", "card_metadata", "expected"),
    [
        (None, None, "unknown"),
        (None, "license: apache-2.0", "apache-2.0"),
        (None, "license: other\nlicense_name: farm-terms", "farm-terms"),
        (DINOV3, "license: apache-2.0", DINOV3),
        ("<b>Farm`\n# Terms", None, "b-farm-terms"),
    ],
)
def test_checkpoint_records_the_license_of_its_starting_checkpoint(
    config_license, card_metadata, expected, source, role, hub, dataset, tmp_path
):
    directory = save_backbone(tmp_path / "start", config_license, card_metadata)
    upload_directory(hub, "other/start", directory)
    commit = hub.repositories["other/start"].head
    name = f"local-dir:{directory}" if source == "local-dir" else f"hf-hub:other/start@{commit}"
    options = {"model": name} if role == "model" else {"model": "gha_net", "backbone": name}
    run = train_probe(dataset, tmp_path / "run", **options)
    card = ModelCard.load(run / "README.md")
    assert read_base_licenses(run) == [expected]
    assert expected in card.text.partition("## License")[2]
    assert card.data.base_model == (["other/start"] if source == "hf-hub" else None)


def test_checkpoint_records_the_registry_license(hub, dataset, tmp_path):
    name = "convnextv2_atto.fcmae"
    save_for_hf(timm.create_model(name), tmp_path / "start", safe_serialization=True)
    upload_directory(hub, f"timm/{name}", tmp_path / "start")
    run = train_probe(dataset, tmp_path / "run", "gha_net", backbone=name)
    assert read_base_licenses(run) == ["cc-by-nc-4.0"]
    assert ModelCard.load(run / "README.md").data.license == "cc-by-nc-4.0"


@pytest.mark.parametrize("license", [None, "mit"])
def test_weights_file_does_not_inherit_the_license_of_the_tag(license, dataset, tmp_path):
    overlay = {"file": save_backbone(tmp_path / "start") / "model.safetensors", "num_classes": 2}
    overlay |= {"license": license} if license else {}
    run = train_probe(dataset, tmp_path / "run", "test_resnet", pretrained_cfg_overlay=overlay)
    assert read_base_licenses(run) == [license or "unknown"]


def test_continued_training_keeps_the_base_licenses(restricted_run, hub, dataset, tmp_path):
    continued_run = train_probe(dataset, tmp_path / "a", restricted_run)
    assert read_base_licenses(continued_run) == [DINOV3]
    pestzoo.publish(restricted_run, "farm/model", license="cc-by-nc-4.0", relicense=True)
    run = train_probe(dataset, tmp_path / "b", "hf-hub:farm/model")
    assert read_base_licenses(run) == [DINOV3, "cc-by-nc-4.0"]
    assert ModelCard.load(run / "README.md").data.license == "other"


def test_unreadable_card_logs_a_warning_and_records_an_unknown_license(
    hub, dataset, tmp_path, capsys
):
    upload_directory(hub, "other/start", save_backbone(tmp_path / "start", None, "license: mit"))
    hub.error_statuses = {"README.md": 429}
    run = train_probe(dataset, tmp_path / "run", "hf-hub:other/start")
    assert read_base_licenses(run) == ["unknown"]
    assert "rate limit" in capsys.readouterr().err


@pytest.mark.parametrize("license", [None, DINOV3, "other"])
def test_publish_inherits_a_restrictive_license(license, restricted_run, hub):
    pestzoo.publish(restricted_run, "farm/model", license=license)
    card = read_published_card(hub)
    assert (card.data.license, card.data.license_name) == ("other", DINOV3)
    assert "No license" not in card.text


def test_publish_needs_relicense_for_a_conflicting_license(restricted_run, hub, command):
    arguments = ("publish", restricted_run, "farm/model", "--license", "apache-2.0")
    status, _, stderr = command(*arguments)
    assert (status, stderr.count("\n"), hub.repositories) == (1, 1, {})
    assert DINOV3 in stderr
    assert "--relicense" in stderr
    assert command(*arguments, "--relicense")[0] == 0
    card = read_published_card(hub)
    assert (card.data.license, card.data.license_name) == ("apache-2.0", None)
    assert f"starting weights are under `{DINOV3}`" in card.text
    assert f"under the license `{DINOV3}`" not in card.text


def test_publish_rejects_a_card_edited_to_a_conflicting_license(restricted_run, hub, tmp_path):
    run = shutil.copytree(restricted_run, tmp_path / "run")
    card = ModelCard.load(run / "README.md")
    card.data.license = "mit"
    card.save(run / "README.md")
    with pytest.raises(PestzooError, match="not published under mit"):
        pestzoo.publish(run, "farm/model")


def test_publish_looks_up_the_license_if_the_config_lacks_base_licenses(
    restricted_run, hub, tmp_path
):
    run = shutil.copytree(restricted_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_bytes())
    base_model = "timm/convnext_tiny.dinov3_lvd1689m"
    del config["pestzoo"]["base_licenses"]
    config["pestzoo"]["base_models"] = [f"{base_model}@v1"]
    (run / "config.json").write_text(json.dumps(config), "utf-8")
    metadata = f"---\nlibrary_name: timm\nbase_model:\n- {base_model}@v1\n---\n"
    text = f"{metadata}{create_card_marker((run / 'config.json').read_bytes())}\n\n## Use\n"
    (run / "README.md").write_text(text, "utf-8")
    with pytest.raises(PestzooError, match=DINOV3):
        pestzoo.publish(run, "farm/model", license="apache-2.0")
    pestzoo.publish(run, "farm/model")
    card = read_published_card(hub)
    assert (card.data.license_name, card.data.base_model) == (DINOV3, [base_model])
    assert card.data.library_name == "pestzoo"
    assert DINOV3 in card.text
    assert "not on PyPI" in card.text


def replace_card_text(directory, text):
    """Replace the body of the card in `directory` with `text`, and keep its metadata and marker."""
    card = ModelCard.load(directory / "README.md")
    card.text = f"{create_card_marker((directory / 'config.json').read_bytes())}\n\n{text}\n"
    card.save(directory / "README.md")


def test_publish_replaces_the_no_license_sentence_of_an_earlier_version(run, hub):
    replace_card_text(
        run,
        "Taken in spring.\n\n## Licence\n\nNo licence is claimed: the terms of the training photos "
        "and of the starting weights may bind this model.",
    )
    pestzoo.publish(run, "farm/model", license="mit")
    expected = "Taken in spring.\n\n## Licence\n\nThe weights are under the license `mit`."
    assert read_published_card(hub).text.rstrip().endswith(expected)


def test_publish_replaces_the_license_sentence_of_an_earlier_version(restricted_run, hub, tmp_path):
    run = shutil.copytree(restricted_run, tmp_path / "run")
    replace_card_text(run, f"The weights are under the licence `{DINOV3}`.")
    pestzoo.publish(run, "farm/model", license="mit", relicense=True)
    text = read_published_card(hub).text
    assert "The weights are under the license `mit`." in text
    assert "licence" not in text


def test_publish_does_not_repeat_the_unknown_license_sentence_of_an_earlier_version(
    hub, dataset, tmp_path
):
    run = train_probe(dataset, tmp_path / "run", save_backbone(tmp_path / "start"))
    replace_card_text(run, "The licence of the starting weights is unknown.")
    pestzoo.publish(run, "farm/model")
    assert read_published_card(hub).text.count("starting weights is unknown") == 1


@pytest.mark.parametrize(
    "directory",
    [path.parent for path in sorted(ZOO_DIRECTORY.glob("*/model.safetensors"))],
    ids=lambda directory: directory.name,
)
def test_zoo_card_matches_its_config_and_names_the_backbone_license(directory):
    text = (directory / "README.md").read_text("utf-8")
    assert read_base_licenses(directory) == ["apache-2.0"]
    assert create_card_marker((directory / "config.json").read_bytes()) in text
    assert "The starting weights are under `apache-2.0`." in text


@pytest.mark.parametrize("role", ["model", "backbone"])
def test_weights_file_keeps_the_restrictive_license_of_the_tag(role, dataset, tmp_path):
    name = "convnextv2_atto.fcmae_ft_in1k"
    save_for_hf(timm.create_model(name), tmp_path / "start", safe_serialization=True)
    options = {"model": name} if role == "model" else {"model": "gha_net", "backbone": name}
    overlay = {"file": tmp_path / "start/model.safetensors"}
    run = train_probe(dataset, tmp_path / "run", **options, pretrained_cfg_overlay=overlay)
    assert read_base_licenses(run) == ["cc-by-nc-4.0"]
