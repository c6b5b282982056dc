"""Tests of the documentation's code blocks, links and generated parts, and of the examples."""

import re
from importlib import import_module

import pytest
import yaml

import pestzoo
from examples.drawn_leaves import draw_leaves
from scripts import api_reference
from tests.forkserver_child import run_with_fast_initialization
from tests.support import ROOT, read_code_blocks, run_in_subprocess, run_python_preloaded

EXAMPLES_DIRECTORY = ROOT / "examples"
REFERENCE_DIRECTORY = ROOT / "docs/reference"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# clients.md needs third-party libraries, so tests/test_clients.py runs its blocks.
PAGES_WITH_CODE = [
    page for page in PAGES if read_code_blocks(page, "python") and page.name != "clients.md"
]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def list_anchors(page):
    """Return the anchors of the headings of `page`, as GitHub derives them."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    """Return the relative links of `page` whose file or heading does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_page_python_blocks_run(page, project):
    # Some blocks register timm models or change the log level, so each page gets its own process.
    code = "\n".join(read_code_blocks(page, "python"))
    run_in_subprocess(run_with_fast_initialization, code, cwd=project)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_no_broken_link(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    valid_links = ["#the-users-guide", "page.md", "page.md#the-users-guide"]
    broken_links = ["#missing", "#comment", "page.md#missing", "missing.md"]
    links = " ".join(f"[text]({link})" for link in valid_links + broken_links)
    page = tmp_path / "page.md"
    page.write_text(f"# The user's `guide`\n```sh\n# comment\n```\n{links}", "utf-8")
    assert find_broken_links(page) == broken_links


def test_zoo_table_matches_generator_output():
    table = run_python_preloaded("-m", "benchmarks.zoo_table", cwd=ROOT).stdout
    assert table.count("\n") == 11
    assert table in (REFERENCE_DIRECTORY / "zoo.md").read_text("utf-8")


def test_api_reference_matches_generator_output():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.render_page()


@pytest.mark.parametrize("module_name", api_reference.PUBLIC_API)
def test_api_reference_lists_every_exported_function_and_class(module_name):
    module = import_module(module_name)
    exported_names = {name for name in module.__all__ if callable(getattr(module, name))}
    # A name that `pestzoo` re-exports is listed only under `pestzoo`.
    listed_names = {*api_reference.PUBLIC_API[module_name], *api_reference.PUBLIC_API["pestzoo"]}
    assert exported_names - listed_names == set()


def test_format_docstring_converts_google_sections_to_markdown():
    def scale_image(image, factor):
        """Scale an image.

        Args:
            image: The input, with
                shape (C, H, W).
            factor: The scale.

        Returns:
            image: A copy.
        """

    assert api_reference.format_docstring(scale_image) == (
        "Scale an image.\n\n"
        "**Args**\n\n- `image`: The input, with shape (C, H, W).\n- `factor`: The scale.\n\n"
        "**Returns**\n\nimage: A copy."
    )


def test_citation_has_current_version_and_both_paper_titles():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_bytes())
    assert citation["version"] == pestzoo.__version__
    for paper, page_name in zip(citation["references"], ("am-msff.md", "gha-net.md"), strict=True):
        page_text = (REFERENCE_DIRECTORY / page_name).read_text("utf-8")
        assert paper["title"] in " ".join(page_text.split())


@pytest.mark.parametrize(
    ("example_name", "expected_pattern"),
    [
        ("create_with_timm", r"Logits: \(2, 102\)"),
        pytest.param("own_loop", r"Epoch 3: loss 0\.[01]", marks=pytest.mark.slow),
        pytest.param("finetune_and_predict", "A new leaf with rust: rust", marks=pytest.mark.slow),
    ],
)
def test_example_prints_expected_result(example_name, expected_pattern, tmp_path):
    stdout = run_python_preloaded(EXAMPLES_DIRECTORY / f"{example_name}.py", cwd=tmp_path).stdout
    assert re.search(expected_pattern, stdout)


@pytest.mark.slow
def test_demo_evaluates_and_predicts_on_user_directory(tmp_path):
    draw_leaves(tmp_path / "my images", per_class=4)
    stdout = run_python_preloaded(EXAMPLES_DIRECTORY / "demo.py", "my images", cwd=tmp_path).stdout
    assert re.search(r"\b3 of the 12 \w+ in my images: the test split", stdout)
    assert len(re.findall(r"^my images/.*  (?:UNSURE: .*|.*%)$", stdout, re.M)) == 3


@pytest.mark.slow
def test_demo_without_directory_uses_and_announces_synthetic_leaves(tmp_path):
    script = "import demo; demo.IMAGE_BUDGET = 240; demo.main([])"
    environment = {"PYTHONPATH": str(EXAMPLES_DIRECTORY)}
    stdout = run_python_preloaded("-c", script, cwd=tmp_path, env=environment).stdout
    assert "drawn, not photographed" in stdout
    assert re.search(r"\b36 of the 240\b", stdout)


@pytest.mark.slow
def test_notebook_sorts_retrains_and_shows_heatmap(tmp_path, monkeypatch):
    import nbformat  # Imported here, so that other tests do not pay for these imports.
    from nbclient import NotebookClient

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES_DIRECTORY / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": EXAMPLES_DIRECTORY}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    assert re.search(r"Copied 24\b", text)
    assert "leaf: blight\nblank: unsure" in text
    assert "image/jpeg" in outputs[-1]["data"]
