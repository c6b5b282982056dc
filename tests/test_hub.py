"""Publishing checkpoints to a fake Hub, and downloading them from it."""

import errno
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import ModelCard, file_download, hf_hub_download
from timm.models import save_for_hf

import pestzoo
from pestzoo import PestzooError
from pestzoo.models import pretrained
from pestzoo.models.hub_backbone import fetch_verified_backbone
from tests.fake_hub import TOKEN, Repository, enable_offline_mode, serve_hub, upload_directory
from tests.support import COLORS, make_images, make_noisy_image, run_python, train_tiny

IMAGES = [make_noisy_image(color) for color in (*COLORS.values(), (255, 0, 130))]
PUBLISHED_FILES = ["README.md", "calibration.safetensors", "config.json", "model.safetensors"]
REPOSITORY = "farm/colors"
HUB_NAME = f"hf-hub:{REPOSITORY}"
INTERRUPTED_MESSAGE = "was interrupted"
OVERFLOWING_TIMEOUT = "1500000000"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def backbone_path():
    """The default backbone's file. Module scope fetches it before `hub` redirects the client."""
    return fetch_verified_backbone()


@pytest.fixture(scope="module")
def timm_run(shared_images, tmp_path_factory):
    """A run directory of an architecture that timm itself registers."""
    directory = tmp_path_factory.mktemp("run")
    train_tiny(shared_images, directory, model="test_resnet", pretrained=False, epochs=2, lr=3e-3)
    return directory


@pytest.fixture(scope="module")
def plain_checkpoint(tmp_path_factory):
    """A directory that timm saved, with safetensors weights."""
    directory = tmp_path_factory.mktemp("plain")
    save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
    return directory


def read_published_card(hub, repository=REPOSITORY):
    return ModelCard(hub.repositories[repository].files["README.md"].decode())


def get_model_class_name(name):
    return type(pestzoo.load(name).model).__name__


def create_cli_arguments(command_name, model, data, output_directory):
    if command_name == "train":
        return [command_name, data, "--model", model, "--out", output_directory]
    return [command_name, model, data]


def test_publish_uploads_one_private_commit_without_local_paths(hub, command, timm_run):
    assert "private" in command("publish", timm_run, REPOSITORY)[1]
    repository = hub.repositories[REPOSITORY]
    assert repository.private
    assert len(repository.commits) == 1
    assert sorted(repository.files) == PUBLISHED_FILES
    for content in repository.files.values():
        assert str(timm_run.parent).encode() not in content
        assert b".png" not in content
    metadata = read_published_card(hub).data
    assert (metadata.library_name, metadata.pipeline_tag) == ("timm", "image-classification")
    assert (metadata.license, metadata.eval_results[0].metric_type) == (None, "accuracy")


def test_published_checkpoint_matches_the_local_one(hub, timm_run, shared_images):
    pestzoo.publish(timm_run, REPOSITORY)
    assert pestzoo.load(HUB_NAME).predict(IMAGES) == pestzoo.load(timm_run).predict(IMAGES)
    assert pestzoo.evaluate(HUB_NAME, shared_images)["photos"] == 60
    torch.testing.assert_close(
        timm.create_model(HUB_NAME, pretrained=True).state_dict(),
        pestzoo.load(timm_run, device="cpu").model.state_dict(),
    )


def test_named_revision_loads_and_fine_tunes_on_new_classes(hub, timm_run, shared_run, tmp_path):
    pestzoo.publish(timm_run, REPOSITORY)
    name = f"{HUB_NAME}@{hub.repositories[REPOSITORY].head}"
    pestzoo.publish(shared_run, REPOSITORY, overwrite=True)
    assert get_model_class_name(name) == "ResNet"
    assert get_model_class_name(HUB_NAME) == "Sequential"
    data = make_images(tmp_path / "new", {"ash": 6, "grey": 6})
    result = train_tiny(data, tmp_path / "run", model=name)
    assert pestzoo.load(result).labels == ["ash", "grey"]
    assert ModelCard.load(tmp_path / "run/README.md").data.base_model == [REPOSITORY]


@pytest.mark.parametrize(
    ("is_private", "options", "cause"),
    [
        (True, "", "already exists"),
        (False, "--public", "already exists"),
        (False, "--overwrite", "is public"),
        (True, "--overwrite --public", "is private"),
    ],
)
def test_publish_needs_overwrite_and_matching_visibility_for_an_existing_repository(
    is_private, options, cause, hub, command, shared_run
):
    hub.repositories["farm/old"] = Repository(is_private)
    status, _, stderr = command("publish", shared_run, "farm/old", *options.split())
    assert (status, stderr.count("\n")) == (1, 1)
    assert cause in stderr
    assert hub.repositories["farm/old"] == Repository(is_private)


def test_publish_uploads_an_edited_card_with_the_requested_license(hub, run):
    with (run / "README.md").open("a", encoding="utf-8") as file:
        file.write("Photographed in spring.")
    pestzoo.publish(run, REPOSITORY, public=True, license="CC-BY-4.0")
    card = read_published_card(hub)
    assert (hub.repositories[REPOSITORY].private, card.data.license) == (False, "cc-by-4.0")
    assert "Photographed in spring." in card.text
    assert "No license" not in card.text


def test_publish_does_not_upload_an_unrelated_readme(hub, run):
    (run / "README.md").write_text("My private notes", "utf-8")
    pestzoo.publish(run, REPOSITORY)
    assert b"private notes" not in hub.repositories[REPOSITORY].files["README.md"]


@pytest.mark.parametrize(
    ("token", "repository", "cause"),
    [("", "a/b", "HF_TOKEN"), ("hf_old", "a/b", "rejected the token"), (TOKEN, "b", "org/name")],
)
def test_publish_reports_a_bad_token_or_name_in_one_line(
    token, repository, cause, hub, command, shared_run, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    status, _, stderr = command("publish", shared_run, repository)
    assert (status, stderr.count("\n"), hub.repositories) == (1, 1, {})
    assert cause in stderr


def test_publish_succeeds_with_overwrite_after_a_failed_commit(hub, command, shared_run):
    hub.rejects_commits = True
    assert "add --overwrite" in command("publish", shared_run, REPOSITORY)[2]
    hub.rejects_commits = False
    assert command("publish", shared_run, REPOSITORY, "--overwrite")[0] == 0


def test_publish_reports_the_server_message(hub, command, shared_run):
    message = "Private repository storage limit reached"
    hub.creation_error = (403, {"error": message})
    stderr = command("publish", shared_run, REPOSITORY)[2]
    assert stderr == f"pestzoo: Cannot publish to {REPOSITORY}: {message}.\n"


@pytest.mark.parametrize("status", [401, 403])
def test_publish_accepts_a_token_scoped_to_the_repository(status, hub, shared_run):
    hub.creation_error = (status, {"error": "This token cannot create repositories"})
    hub.repositories[REPOSITORY] = Repository(private=True)
    pestzoo.publish(shared_run, REPOSITORY, overwrite=True)
    assert sorted(hub.repositories[REPOSITORY].files) == PUBLISHED_FILES


def test_publish_creates_no_repository_for_an_unknown_license(hub, command, shared_run):
    status, _, stderr = command("publish", shared_run, REPOSITORY, "--license", "apache2")
    assert (status, stderr.count("\n"), hub.repositories) == (1, 1, {})
    assert '"license" must be one of' in stderr


def test_publish_restores_the_backbone_of_a_crop_model(backbone_path, hub, monkeypatch):
    monkeypatch.setattr(
        "pestzoo.models.hub_backbone.fetch_verified_backbone", lambda _: backbone_path
    )
    pestzoo.publish("onion", "farm/onion")
    files = hub.repositories["farm/onion"].files
    weights = safetensors.torch.load(files["model.safetensors"])
    expected = safetensors.torch.load_file(backbone_path)["stem.0.weight"]
    assert weights["backbone.stem.0.weight"].equal(expected)
    assert "backbone_sha256" not in weights
    assert b"Appiah" in files["README.md"]


def test_publish_distinguishes_an_unreadable_card_from_a_missing_one(hub, command, timm_run):
    pestzoo.publish(timm_run, REPOSITORY)
    pestzoo.load(HUB_NAME)
    hub.error_statuses = {"README.md": 503}
    status, _, stderr = command("publish", HUB_NAME, "farm/copy")
    assert (status, stderr.count("\n")) == (1, 1)
    assert "farm/copy" not in hub.repositories
    assert re.search("README.md.*HTTP 503", stderr)

    hub.error_statuses = {}
    del hub.repositories[REPOSITORY].files["README.md"]
    status, _, stderr = command("publish", HUB_NAME, "farm/copy")
    assert status == 0
    assert "has no card" in stderr


def test_zoo_tag_loads_from_the_hub_once_its_source_points_there(hub, command, monkeypatch):
    name = "am_msff_mnv3.beans"
    expected = pestzoo.load(name, device="cpu")
    assert command("publish", name, "farm/beans", "--public")[0] == 0
    monkeypatch.setitem(pretrained.TRAINED_SOURCES, name, "hf-hub:farm/beans")
    assert pestzoo.load(name, device="cpu").predict(IMAGES) == expected.predict(IMAGES)
    cfg = pretrained.read_trained_cfgs("am_msff_mnv3")[name]
    assert "file" not in cfg
    model = timm.create_model("am_msff_mnv3", pretrained=True, pretrained_cfg=cfg)
    torch.testing.assert_close(model.state_dict(), expected.model.state_dict())

    pestzoo.publish(name, "farm/copy")
    files = hub.repositories["farm/copy"].files
    assert b"Makerere" in files["README.md"]
    assert json.loads(files["config.json"])["pretrained_cfg"]["license"] == "apache-2.0"


@pytest.mark.parametrize(
    ("label_names", "use_safetensors", "expected_labels"),
    [
        (["x", "y"], True, ["x", "y"]),
        ({1: "y", 0: "x"}, False, ["x", "y"]),
        (None, True, ["0", "1"]),
        (["x", "x"], True, ["x (0)", "x (1)"]),
    ],
)
def test_plain_timm_checkpoint_predicts_with_a_calibration_warning(
    label_names, use_safetensors, expected_labels, hub, tmp_path, capsys
):
    model, directory = timm.create_model("test_resnet", num_classes=2).eval(), tmp_path / "plain"
    save_for_hf(model, directory, {"label_names": label_names}, safe_serialization=use_safetensors)
    upload_directory(hub, "other/plain", directory)
    classifier = pestzoo.load("hf-hub:other/plain", device="cpu")
    torch.testing.assert_close(classifier.model.state_dict(), model.state_dict())
    assert list(classifier.predict(IMAGES)[0].probabilities) == expected_labels
    assert "not calibrated" in capsys.readouterr().err


class CreateFileOnUnpickle:
    """An object whose unpickling creates the file `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_load_does_not_execute_pickled_code(hub, tmp_path):
    directory, marker_path = tmp_path / "plain", tmp_path / "executed"
    save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=False)
    torch.save({"fc.bias": CreateFileOnUnpickle(marker_path)}, directory / "pytorch_model.bin")
    upload_directory(hub, "other/plain", directory)
    with pytest.raises(PestzooError, match="damaged"):
        pestzoo.load("hf-hub:other/plain")
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("repository", "cause"),
    [
        ("farm/none", "no such repository"),
        (f"{REPOSITORY}@v9", "no such revision"),
        ("farm/empty", "has no config.json"),
        ("a/b/c", "the form org/name"),
        (REPOSITORY, INTERRUPTED_MESSAGE),
    ],
)
@pytest.mark.parametrize("command_name", ["predict", "train"])
def test_failed_download_reports_its_cause_and_can_be_retried(
    repository, cause, command_name, hub, command, timm_run, shared_images, tmp_path
):
    pestzoo.publish(timm_run, REPOSITORY)
    upload_directory(hub, "farm/empty", shared_images / "red")
    hub.truncates_downloads = True
    status, stdout, stderr = command(
        *create_cli_arguments(command_name, f"hf-hub:{repository}", shared_images, tmp_path / "run")
    )
    assert (status, stdout) == (1, "")
    assert cause in stderr.splitlines()[-1]
    hub.truncates_downloads = False
    assert pestzoo.load(HUB_NAME).labels == ["blue", "green", "red"]


@pytest.mark.parametrize("downloader", ["pestzoo", "timm"])
def test_interrupted_update_falls_back_to_the_last_complete_snapshot(
    downloader, hub, timm_run, shared_run, capsys
):
    pestzoo.publish(timm_run, REPOSITORY)
    assert get_model_class_name(HUB_NAME) == "ResNet"
    pestzoo.publish(shared_run, REPOSITORY, overwrite=True)
    hub.truncates_downloads = True
    if downloader == "timm":  # timm downloads the config first, which updates the cache's ref
        hf_hub_download(REPOSITORY, "config.json")
    else:
        assert get_model_class_name(HUB_NAME) == "ResNet"
        assert INTERRUPTED_MESSAGE in capsys.readouterr().err

    with enable_offline_mode():
        assert get_model_class_name(HUB_NAME) == "ResNet"
        if downloader == "pestzoo":
            assert timm.create_model(HUB_NAME, pretrained=True).num_classes == 3
    hub.truncates_downloads = False
    assert get_model_class_name(HUB_NAME) == "Sequential"
    with enable_offline_mode():
        assert get_model_class_name(HUB_NAME) == "Sequential"


@pytest.mark.parametrize("command_name", ["predict", "train"])
@pytest.mark.parametrize("revision", ["v2", "main"])
def test_named_revision_never_falls_back_to_another_snapshot(
    revision, command_name, hub, command, timm_run, shared_run, shared_images, tmp_path
):
    pestzoo.publish(timm_run, REPOSITORY)
    repository = hub.repositories[REPOSITORY]
    pestzoo.load(f"{HUB_NAME}@{repository.head}")
    pestzoo.publish(shared_run, REPOSITORY, overwrite=True)
    repository.tags["v2"], hub.truncates_downloads = repository.head, True
    hf_hub_download(REPOSITORY, "config.json", revision=revision)  # timm's first request
    name = f"{HUB_NAME}@{revision}"
    status, stdout, stderr = command(
        *create_cli_arguments(command_name, name, shared_images, tmp_path / "run")
    )
    assert (status, stdout) == (1, "")
    assert INTERRUPTED_MESSAGE in stderr
    assert "used instead" not in stderr


def test_cached_revision_of_a_pickled_checkpoint_loads_offline(hub, tmp_path):
    save_for_hf(timm.create_model("test_resnet"), tmp_path / "plain", safe_serialization=False)
    upload_directory(hub, "other/plain", tmp_path / "plain")
    hub.repositories["other/plain"].tags["v1"] = hub.repositories["other/plain"].head
    expected = pestzoo.load("hf-hub:other/plain@v1").predict(IMAGES)
    with enable_offline_mode():
        assert pestzoo.load("hf-hub:other/plain@v1").predict(IMAGES) == expected


@pytest.mark.parametrize(
    ("status", "cause"),
    [(429, "rate limit"), (503, "HTTP 503: Service Unavailable"), (403, "HTTP 403")],
)
@pytest.mark.parametrize("model", ["pests", "beans", HUB_NAME, "hf-hub:other/plain", "test_resnet"])
def test_failed_download_names_the_http_error(
    model, status, cause, hub, timm_run, plain_checkpoint, shared_images, tmp_path
):
    pestzoo.publish(timm_run, REPOSITORY)
    upload_directory(hub, "other/plain", plain_checkpoint)
    hub.error_statuses = {".safetensors": status, "timm/": status}
    with pytest.raises(PestzooError, match=cause):
        train_tiny(shared_images, tmp_path / "run", model=model)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"Data processing error: IO Error: {os.strerror(errno.ENOSPC)} (os error 28)"),
    ],
    ids=["http", "xet"],
)
def test_failed_download_names_a_full_disk(error, hub, timm_run, monkeypatch):
    pestzoo.publish(timm_run, REPOSITORY)
    monkeypatch.setattr(file_download, "http_get", mock.Mock(side_effect=error))
    with pytest.raises(PestzooError, match=r"disk is full.*HF_HUB_CACHE"):
        pestzoo.load(HUB_NAME)


def test_failed_download_names_offline_mode(hub):
    with enable_offline_mode(), pytest.raises(PestzooError, match="HF_HUB_OFFLINE is set"):
        pestzoo.load(HUB_NAME)


def test_failed_safetensors_download_is_not_reported_as_missing(
    hub, plain_checkpoint, shared_images, tmp_path
):
    upload_directory(hub, "timm/test_resnet.r160_in1k", plain_checkpoint)
    hub.error_statuses = {".safetensors": 403}
    with pytest.raises(PestzooError, match="HTTP 403"):
        train_tiny(shared_images, tmp_path / "run", model="test_resnet")


@pytest.mark.parametrize("file_name", ["model.safetensors", "calibration.safetensors"])
def test_truncated_cached_checkpoint_loads_after_following_the_hint(file_name, hub, timm_run):
    pestzoo.publish(timm_run, REPOSITORY)
    Path(hf_hub_download(REPOSITORY, file_name)).write_bytes(b"half")
    with pytest.raises(PestzooError, match="damaged") as error:
        pestzoo.load(HUB_NAME)
    shutil.rmtree(re.search("Delete the directory (.*) to download", str(error.value))[1])
    assert pestzoo.load(HUB_NAME).labels == ["blue", "green", "red"]


def test_card_of_a_custom_architecture_says_to_register_it(shared_run):
    assert "import the author's module" in (shared_run / "README.md").read_text("utf-8")


@pytest.fixture(scope="module")
def fresh_process(timm_run, shared_images, tmp_path_factory):
    """The results of one new interpreter with an empty cache and overflowing Hub timeouts.

    It runs the usage examples of three cards, then loads a checkpoint with pestzoo and with timm,
    both before and after it is cached.
    """
    root = tmp_path_factory.mktemp("fresh")
    branched_run = root / "run"
    options = {"model": "gha_net", "model_kwargs": {"backbone": "test_resnet"}, "pretrained": False}
    train_tiny(shared_images, branched_run, **options)
    image_path = shutil.copy(shared_images / "red/0.png", branched_run / "leaf.jpg")
    with pytest.MonkeyPatch.context() as monkeypatch, serve_hub(root, monkeypatch) as hub:
        pestzoo.publish(timm_run, REPOSITORY)
        pestzoo.publish(timm_run, "farm/copy")
        pestzoo.publish(branched_run, "farm/branched")
        cards = {
            "timm": read_published_card(hub),
            "branched-local": ModelCard.load(branched_run / "README.md"),
            "branched-hub": read_published_card(hub, "farm/branched"),
        }
        examples = [re.search(r"```python\n(.*?)```", c.text, re.S)[1] for c in cards.values()]
        repeated_loads = (
            "import timm\n"
            "for _ in range(2):\n"
            "    pestzoo.load('hf-hub:farm/copy')\n"
            "    timm.create_model('hf-hub:farm/copy', pretrained=True)\n"
        )
        environment = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(root / "empty"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ETAG_TIMEOUT": OVERFLOWING_TIMEOUT,
            "HF_HUB_DOWNLOAD_TIMEOUT": OVERFLOWING_TIMEOUT,
        }
        script = "".join([*examples, repeated_loads])
        result = run_python("-c", script, cwd=branched_run, env=environment)
    return SimpleNamespace(
        cards=cards,
        outputs=dict(zip(cards, result.stdout.splitlines(), strict=True)),
        stderr=result.stderr,
        hub=hub,
        branched_run=branched_run,
        image_path=image_path,
    )


def predict_example_output(run_directory, image_path):
    (prediction,) = pestzoo.load(run_directory).predict(image_path)
    return "unsure" if prediction.unsure else prediction.label


def test_card_example_of_a_timm_model_runs_from_the_hub(fresh_process, timm_run):
    expected = predict_example_output(timm_run, fresh_process.image_path)
    assert fresh_process.outputs["timm"] == expected


@pytest.mark.parametrize("card_name", ["branched-local", "branched-hub"])
def test_card_example_of_a_branched_model_runs(card_name, fresh_process):
    card = fresh_process.cards[card_name]
    assert card.data.library_name == "pestzoo"  # for "timm", the Hub shows code that fails
    assert re.search(r"not on PyPI.*`pip install \.`", card.text)
    expected = predict_example_output(fresh_process.branched_run, fresh_process.image_path)
    assert fresh_process.outputs[card_name] == expected


def test_published_card_example_downloads_the_weights(fresh_process):
    commit = fresh_process.hub.repositories["farm/branched"].head
    assert (commit, "model.safetensors") in fresh_process.hub.downloads


def test_models_load_with_timeouts_that_overflow_the_transport(fresh_process):
    assert "Cannot download" not in fresh_process.stderr
