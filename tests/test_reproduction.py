"""`examples/reproduce.py`, on synthetic images in the layout of each paper's datasets."""

import json

import pytest

from examples import reproduce
from tests.support import make_textured_image

# Pairs of an image index and a class index.
SAMPLES = [(index, index % 2) for index in range(24)]
SPLITS = {"train": SAMPLES[:16], "val": SAMPLES[16:18], "test": SAMPLES[18:]}


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_textured_image(seed).save(path, "JPEG")


def write_ip102(root):
    for split, samples in SPLITS.items():
        for index, _ in samples:
            write_image(root / f"images/{index:05}.jpg", index)
        lines = [f"{index:05}.jpg {target}\n" for index, target in samples]
        (root / f"{split}.txt").write_text("".join(lines), "ascii")
    (root / "classes.txt").write_bytes(b"1  rice leaf roller\t\r\n2  rice leaf caterpillar\r\n")


def write_d0(root):
    for index, target in SAMPLES:
        write_image(root / f"species {target}/{index}.jpg", index)


def write_cassava(root):
    for index, _ in SAMPLES:
        write_image(root / f"train_images/{index}.jpg", index)
    rows = "".join(f"{index}.jpg,{target}\n" for index, target in SAMPLES)
    (root / "train.csv").write_text(f"image_id,label\n{rows}", "ascii")
    (root / "label_num_to_disease_map.json").write_text('{"0": "CBB", "1": "CBSD"}', "ascii")


def write_ai_challenger(root):
    for directory_name, split_name, samples in [
        ("AgriculturalDisease_trainingset", "train", SPLITS["train"]),
        ("AgriculturalDisease_validationset", "validation", SPLITS["test"]),
    ]:
        directory, annotations = root / directory_name, []
        for index, target in samples:
            file_name = f"{index} 副本.JPG"
            write_image(directory / "images" / file_name, index)
            annotations.append({"disease_class": target, "image_id": file_name})
        annotation_path = directory / f"AgriculturalDisease_{split_name}_annotations.json"
        annotation_path.write_text(json.dumps(annotations), "ascii")


DATASET_WRITERS = {
    "ip102": write_ip102,
    "d0": write_d0,
    "cassava": write_cassava,
    "ai-challenger": write_ai_challenger,
}


# A model that the paper lacks is compared with the published accuracy of the paper's default model.
# Each paper's architecture trains once, and the other datasets use a faster network.
FAST_CASES = [
    ("am-msff", "ip102", "am_msff_mnv3", 6, 64, 72.64),
    ("am-msff", "d0", "tiny_net", 6, 32, 99.05),
    ("gha-net", "ip102", "gha_net_r18", 6, 16, 57.1),
    ("gha-net", "cassava", "tiny_net", 4, 16, 97.4),
    ("gha-net", "ai-challenger", "tiny_net", 6, 16, 96.4),
]
RESNET50_CASES = [
    ("am-msff", "ip102", "am_msff_r50", 6, 64, 72.64),
    ("am-msff", "d0", "am_msff_r50", 6, 32, 99.05),
    ("gha-net", "ip102", "gha_net_r50", 6, 16, 56.9),
    ("gha-net", "cassava", "gha_net_r50", 4, 16, 96.1),
    ("gha-net", "ai-challenger", "gha_net_r50", 6, 16, 96.0),
]


@pytest.mark.parametrize(
    ("paper", "dataset", "model", "scored_count", "batch_size", "published_accuracy"),
    [*FAST_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in RESNET50_CASES)],
)
def test_reproduce_uses_paper_settings_and_prints_published_accuracy(
    paper, dataset, model, scored_count, batch_size, published_accuracy, tmp_path, capsys
):
    DATASET_WRITERS[dataset](tmp_path / "data")
    options = ["--out", str(tmp_path / "run"), "--model", model, "--epochs=1", "--img-size=32"]
    reproduce.main([paper, dataset, str(tmp_path / "data"), *options])

    output = capsys.readouterr().out
    assert f"Scored {scored_count} of the" in output
    assert f"This run, {model}: " in output
    assert f"on the full dataset: {published_accuracy}%" in output
    assert "epochs=1, img_size=32" in output
    config = json.loads((tmp_path / "run/config.json").read_bytes())
    assert config["model_args"]["wiring"] == "paper"
    expected = {"batch_size": batch_size, "probe": False, "frozen": 0, "layer_decay": 1}
    assert expected.items() <= config["pestzoo"]["recipe"].items()
