"""Requirements of Windows scripts, notebooks and installs without extras."""

import json

from tests.support import ROOT, make_images, run_python, run_python_preloaded

# These make Python's default encoding ASCII, which is stricter than Windows' cp1252.
ASCII_LOCALE = {
    "LC_ALL": "C",
    "PYTHONCOERCECLOCALE": "0",
    "PYTHONUTF8": "0",
    "PYTHONIOENCODING": "cp1252",
}
UNGUARDED_SCRIPT = """
import json, multiprocessing
multiprocessing.set_start_method("spawn", force=True)
import pestzoo
from pestzoo.cli import main

for out in ("first", "second"):
    options = {"pretrained": False, "epochs": 2, "img_size": 32, "workers": 2}
    pestzoo.finetune("data", "test_resnet", out=out, **options)
print(json.dumps(pestzoo.load("second").labels))
print(pestzoo.evaluate("second", "data", predictions="predictions.csv")["selected_on"])
raise SystemExit(main(["predict", "first", "data", "--csv"]))
"""


def test_script_without_main_guard_trains_twice_on_chinese_labels_in_an_ascii_locale(tmp_path):
    make_images(tmp_path / "data", {"健康": 5, "锈病": 5})
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT, "utf-8")
    labels, validation_count, _, *rows = run_python(
        "script.py", cwd=tmp_path, env=ASCII_LOCALE
    ).stdout.splitlines()
    assert (json.loads(labels), validation_count, len(rows)) == (["健康", "锈病"], "2", 10)
    assert {row.split(",")[1] for row in rows} <= {"健康", "锈病"}
    for name in ("first/README.md", "first/split.csv", "predictions.csv"):
        assert "锈病" in (tmp_path / name).read_text("utf-8")


def test_import_loads_no_optional_dependency():
    script = (
        "import sys, pestzoo.cli; print(*{'accelerate', 'sklearn', 'scipy'} & sys.modules.keys())"
    )
    assert run_python_preloaded("-c", script, cwd=ROOT).stdout.strip() == ""
