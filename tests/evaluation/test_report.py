"""The HTML report of `evaluate`."""

import base64
import html
import io
import json
import re
import shutil
import subprocess

import pytest
from PIL import ExifTags, Image

import pestzoo
from pestzoo import PestzooError
from tests.support import COLORS, make_noisy_image, train_tiny

LABELS = ["<script>alert(1)</script>", '"=1+1 [bold]', "稻瘟病 झुलसा"]
# The report's Content Security Policy forbids scripts, so this page inspects it in an iframe.
INSPECTOR_HTML = """<iframe src="report.html" width="1300" onload="
const page = this.contentDocument, selectAll = query => [...page.querySelectorAll(query)];
const getBox = element => element.getBoundingClientRect();
const [rows, columns] = [selectAll('.true-label'), selectAll('.predicted-label')];
document.body.textContent = JSON.stringify({
  scripts: selectAll('script').length,
  images: selectAll('img').map(image => image.naturalWidth),
  warning: selectAll('.warning').map(element => element.textContent),
  cells: selectAll('.cell').map(cell => [
    rows.find(row => getBox(row).top == getBox(cell).top).textContent,
    columns.find(column => getBox(column).left == getBox(cell).left).textContent,
    Number(cell.textContent),
  ]),
})"></iframe>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A report on the training images, with two of the first class relabeled as the second."""
    directory, pairs, exif = tmp_path_factory.mktemp("report"), [], Image.Exif()
    exif[ExifTags.Base.Model] = "test camera"
    (directory / "images").mkdir()
    for index in range(45):
        path = directory / f"images/<b>{index}.jpg"
        Image.fromarray(make_noisy_image(list(COLORS.values())[index % 3], index)).save(
            path, exif=exif
        )
        pairs.append((path, LABELS[index % 3]))
    run = train_tiny(pairs, directory / "run", epochs=8)
    pairs[0], pairs[3] = (pairs[0][0], LABELS[1]), (pairs[3][0], LABELS[1])
    pestzoo.evaluate(run, pairs, split="all", report=directory / "report.html")
    return directory / "report.html"


def test_report_renders_all_images_and_escaped_labels_in_chromium(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not browser:
        pytest.skip("Chromium is not installed")
    report.with_name("inspector.html").write_text(INSPECTOR_HTML, "utf-8")
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync "
        "--disable-background-networking --disable-component-update --dump-dom "
        "--allow-file-access-from-files"
    )
    page = report.with_name("inspector.html").as_uri()
    arguments = [browser, *flags.split(), f"--user-data-dir={tmp_path}", page]
    dom = subprocess.run(arguments, capture_output=True, check=True, timeout=120).stdout.decode()
    rendered = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    first, second, third = LABELS
    expected = [[first, first, 13], [second, first, 2], [second, second, 15], [third, third, 15]]
    assert sorted(rendered["cells"]) == sorted(expected)
    assert rendered["scripts"] == 0
    assert len(rendered["images"]) == 4 + 2 * 2  # Four plots, and two images with heatmaps.
    assert all(rendered["images"])
    assert "trained on 39 and selected on 6" in rendered["warning"][0]


def test_report_is_self_contained_and_has_no_exif_data(report):
    page = report.read_text("utf-8")
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "&lt;b&gt;0.jpg" in page
    thumbnails = [base64.b64decode(data) for data in re.findall(r'image/jpeg;base64,([^"]*)', page)]
    assert [len(Image.open(io.BytesIO(jpeg)).getexif()) for jpeg in thumbnails] == [0] * 4


def test_report_explains_missing_history_and_split_files(run, shared_images, tmp_path):
    for name in ("history.csv", "split.csv"):
        (run / name).unlink()
    pestzoo.evaluate(run, shared_images, report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "There are no curves" in page
    assert re.search(r'class="warning">[^<]*is unknown', page)


@pytest.mark.parametrize("epochs", [1, 2])
def test_report_has_training_curves_only_after_several_epochs(epochs, shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path / "run", epochs=epochs)
    pestzoo.evaluate(run, shared_images, report=tmp_path / "page.html")
    assert ("Loss by epoch" in (tmp_path / "page.html").read_text("utf-8")) == (epochs > 1)


def test_report_rejects_an_existing_or_repeated_output_path(shared_run, shared_images, tmp_path):
    (tmp_path / "existing.html").write_bytes(b"user data")
    with pytest.raises(PestzooError, match="already exists"):
        pestzoo.evaluate(shared_run, shared_images, report=tmp_path / "existing.html")
    with pytest.raises(PestzooError, match="both be written"):
        pestzoo.evaluate(
            shared_run, shared_images, report=tmp_path / "a", predictions=tmp_path / "a"
        )
    assert (tmp_path / "existing.html").read_bytes() == b"user data"
