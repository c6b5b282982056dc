import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import pestzoo
from pestzoo import PestzooError
from tests.support import COLORS, make_images, make_noisy_image, train_tiny
from tests.training.support import create_small_network


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_timm_model_trains_at_another_size_and_reloads(name, shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path, model=name, pretrained=False, img_size=48, lr=1e-3)
    assert pestzoo.evaluate(run, shared_images)["accuracy"] == run.validation["accuracy"]
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    images = torch.randn(1, 3, 48, 48)
    assert torch.equal(model(images), pestzoo.load(run, device="cpu").model(images))


def test_checkpoint_initializes_a_model_for_other_classes(shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path, model="test_resnet", pretrained=False, lr=1e-4)
    name, weights = f"local-dir:{tmp_path}", load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(
        create_small_network(name, sorted(COLORS)).model.state_dict(), weights
    )
    network = create_small_network(name, ["x", "y", "z"])
    assert torch.equal(network.model.conv1[0].weight, weights["conv1.0.weight"])
    assert not torch.equal(network.model.fc.weight, weights["fc.weight"])
    assert str(tmp_path) not in str((network.timm_config, network.base_models))
    assert pestzoo.load(run).predict(make_noisy_image(0))[0].label in COLORS

    renamed = {f"net.{key}": value.clone() for key, value in weights.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    with pytest.raises(PestzooError, match="Missing key"):
        create_small_network(name)


def test_checkpoint_of_a_custom_network_never_restarts_from_random_weights(shared_run):
    model = create_small_network(f"local-dir:{shared_run}", sorted(COLORS)).model
    torch.testing.assert_close(model.state_dict(), load_file(shared_run / "model.safetensors"))
    with pytest.raises(PestzooError, match="reset_classifier"):
        create_small_network(f"local-dir:{shared_run}")


@pytest.mark.parametrize(
    ("name", "model_kwargs", "pattern"),
    [
        ("am_msff_r5", {}, "Unknown model 'am_msff_r5'.*mean 'am_msff_r50'"),
        ("am_msff_r18.beans", {}, "Invalid pretrained tag"),
        ("runs/rice", {}, "runs/rice does not exist.*hf-hub:ORG/NAME"),
        ("local-dir:nowhere", {}, "nowhere"),
        ("resnet200", {}, "no pretrained weights.*pretrained=False"),
        ("am_msff_r18", {"attention": False}, "attention"),
        ("am_msff_r18", {"num_classes": 9}, "num_classes=9"),
        ("am_msff_r18", {"features_only": True}, "one logit for each of the 2"),
    ],
)
def test_create_network_refuses_an_unusable_model(name, model_kwargs, pattern):
    with pytest.raises(PestzooError, match=pattern):
        create_small_network(name, **model_kwargs)


class PooledNet(torch.nn.Module):
    """Has attributes from which timm infers arguments that its entry point does not accept."""

    def __init__(self, num_classes):
        super().__init__()
        self.in_chans, self.global_pool = 3, pestzoo.layers.GeM()
        self.fc = torch.nn.Linear(3, num_classes)

    def forward(self, x):
        return self.fc(self.global_pool(x))


@timm.models.register_model
def pooled_net(
    pretrained,
    pretrained_cfg,
    pretrained_cfg_overlay,
    cache_dir,
    num_classes,
    pretrained_model_args=None,
):
    return PooledNet(num_classes)


def test_checkpoint_stores_only_arguments_that_the_entry_point_accepts(shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path, model="pooled_net")
    assert isinstance(pestzoo.load(run).model, PooledNet)


def test_weights_file_with_wrong_keys_is_refused(tmp_path):
    weights, path = timm.create_model("test_resnet").state_dict(), tmp_path / "w.safetensors"
    save_file(weights, path)
    model = create_small_network("test_resnet", pretrained_cfg_overlay={"file": str(path)}).model
    assert torch.equal(model.conv1[0].weight, weights["conv1.0.weight"])
    save_file({f"module.{key}": value for key, value in weights.items() if "fc" in key}, path)
    with pytest.raises(PestzooError, match="Missing key"):
        create_small_network("test_resnet", pretrained_cfg_overlay={"file": str(path)})


@pytest.mark.parametrize("name", ["mobilenetv3_large_100", "efficientnet_b0", "resnet18"])
def test_new_classifier_with_few_classes_starts_with_small_logits(name):
    classifier = create_small_network(name, pretrained=False).model.get_classifier()
    assert classifier(torch.rand(32, classifier.in_features)).abs().max() < 2


@pytest.mark.parametrize("name", ["run", "./run/", "~/run", "local-dir:run"])
def test_run_directory_is_accepted_as_a_model(name, run, monkeypatch):
    monkeypatch.chdir(run.parent)
    monkeypatch.setenv("HOME", str(run.parent))
    model = create_small_network(name, sorted(COLORS)).model
    torch.testing.assert_close(model.state_dict(), load_file(run / "model.safetensors"))


@pytest.fixture(scope="module")
def five_class_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("five")
    data = make_images(directory / "data", dict.fromkeys(("ant", "bee", "fly", "moth", "wasp"), 3))
    return train_tiny(data, directory / "run", model="test_resnet", pretrained=False)


@pytest.mark.parametrize("labels", [("ant", "bee"), ("Ant", "BEE"), ("ant", "bee", "mite")])
def test_dropping_checkpoint_classes_requires_drop_classes(labels, five_class_run, tmp_path):
    data, out = make_images(tmp_path / "data", dict.fromkeys(labels, 3)), tmp_path / "run"
    with pytest.raises(
        PestzooError, match=r"'fly', 'moth', 'wasp'\..*add images.*drop_classes=True"
    ):
        train_tiny(data, out, model=five_class_run)
    assert not out.exists()
    run = train_tiny(data, out, model=five_class_run, drop_classes=True)
    assert pestzoo.load(run).labels == list(labels)


@pytest.mark.parametrize("labels", ["blight rust", "ant bee fly mite moth wasp"])
def test_disjoint_or_additional_classes_need_no_option(labels, five_class_run, tmp_path):
    data = make_images(tmp_path / "data", dict.fromkeys(labels.split(), 3))
    run = train_tiny(data, tmp_path / "run", model=five_class_run)
    assert pestzoo.load(run).labels == labels.split()
