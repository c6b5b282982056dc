"""The example page in `examples/browser`."""

import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
from PIL import Image

import pestzoo
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.exporting.metadata import describe_resizing
from tests.support import ROOT, make_textured_image

PAGE_DIRECTORY = ROOT / "examples/browser"
RESIZE_SCRIPT = """
import { json } from "node:stream/consumers";
import { resizeImage } from "./resize.js";

const cases = await json(process.stdin);
console.log(JSON.stringify(cases.map(([image, rule]) => [...resizeImage(image, rule)])));
"""


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
def test_javascript_resize_matches_timm_to_one_level(crop_mode, interpolation):
    cases, expected = [], []
    for size, crop_pct in [
        ((161, 120), 1.0),
        ((97, 250), 0.875),
        ((30, 31), 0.95),
        ((300, 7), 1.0),
    ]:
        input_size = (3, 48, 48 if crop_mode == "center" else 64)
        config = {"input_size": input_size, "interpolation": interpolation, "crop_pct": crop_pct}
        config |= {"crop_mode": crop_mode, "mean": (0.2, 0.4, 0.6), "std": (1, 1, 1)}
        image = make_textured_image(0).resize(size)
        data = {"width": size[0], "height": size[1], "data": list(image.convert("RGBA").tobytes())}
        cases.append([data, describe_resizing(Preprocessing(**config))])
        expected.append(timm.data.create_transform(**config, normalize=False)(image))
    arguments = ["node", "--input-type=module", "--eval", RESIZE_SCRIPT]
    output = subprocess.check_output(
        arguments, input=json.dumps(cases).encode(), cwd=PAGE_DIRECTORY
    )
    np.testing.assert_allclose(
        json.loads(output), [x.permute(1, 2, 0).ravel() for x in expected], atol=1
    )


@pytest.fixture
def run_page(node_project, tmp_path):
    """A function that serves the page with an exported model, and selects each of some images."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    directory = shutil.copytree(
        PAGE_DIRECTORY, tmp_path / "page", ignore=shutil.ignore_patterns("node_modules")
    )
    (directory / "node_modules").symlink_to(node_project / "node_modules")
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"

    def select_images(model_path, image_paths, **metadata):
        shutil.copyfile(model_path, directory / "model.onnx")
        metadata = json.loads(model_path.with_suffix(".json").read_bytes()) | metadata
        (directory / "model.json").write_text(json.dumps(metadata), "utf-8")
        arguments = ["node", "run_page.js", browser, url, *image_paths]
        report = json.loads(subprocess.check_output(arguments, cwd=node_project))
        assert all(x.removeprefix("blob:").startswith(url) for x in report["requests"])
        return report["results"]

    yield select_images
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_page_gives_the_label_and_abstention_of_predict(run_page, export_once, real_data, tmp_path):
    leaves = sorted(real_data.glob("beans/test/*/*"))
    paths = [*leaves, *sorted(real_data.glob("forest99/test/*/*"))[::20]]
    exif = Image.Exif()
    exif[0x0112] = 6  # A phone stores a portrait photo sideways, with this orientation.
    for index, leaf in enumerate(leaves[::16]):
        paths.append(tmp_path / f"{index}.jpg")
        Image.open(leaf).resize((4000, 3000)).save(paths[-1], exif=exif, quality=90)
    model_path = export_once("am_msff_mnv3.beans", True)
    predictions = pestzoo.load("am_msff_mnv3.beans").predict(paths)
    expected = ["Unsure" if x.unsure else x.label for x in predictions]
    actual = [text.split()[0] for _, text in run_page(model_path, paths)]
    print(f"{np.equal(actual, expected).sum()} of {len(paths)} results are equal.")
    assert np.equal(actual, expected).mean() >= 0.98


@pytest.mark.slow
def test_page_shows_a_label_as_text_and_reports_a_damaged_file(
    run_page, export_once, real_data, tmp_path
):
    (tmp_path / "damaged.jpg").write_bytes(b"text")
    paths = [tmp_path / "damaged.jpg", min(real_data.glob("beans/test/healthy/*"))]
    model_path = export_once("am_msff_mnv3.beans", True)
    damaged, leaf = run_page(model_path, paths, labels=["a", "b", "<b>健康</b>"])
    assert damaged[0] == "error"
    assert damaged[1].startswith("Cannot classify damaged.jpg")
    assert leaf[1].startswith("<b>健康</b> ")
