"""The speed of `predict` with a distilled model, in each format, against its teacher."""

import shutil
from collections.abc import Iterator
from functools import partial

import pestzoo
from benchmarks.distillation import ensure_student
from benchmarks.result_files import Row
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.timing import compare_with_baseline, time_interleaved

IMAGE_COUNT = 1000
WARMUP_IMAGE_COUNT = 16


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Export the student of `beans` in both precisions, and time `predict` with each model."""
    directory = options.work_directory / "student"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    teacher, student = ensure_student("beans")
    models = {
        "teacher": teacher,
        "student": student,
        "float32 file": pestzoo.export(student, directory / "float32.onnx"),
        "int8 file": pestzoo.export(
            student, directory / "int8.onnx", int8=True, data=options.beans_directory
        ),
    }
    paths, functions = sorted(options.beans_directory.glob("train/*/*"))[:IMAGE_COUNT], {}
    for name, model in models.items():
        classifier = pestzoo.load(model, device="cpu")
        classifier.predict(paths[:WARMUP_IMAGE_COUNT])
        functions[name] = partial(classifier.predict, paths)
    durations = time_interleaved(functions, options.step_rounds, options.device)
    metric = f"time for {IMAGE_COUNT:,} images"
    yield from compare_with_baseline("`beans`", metric, "s", durations, "int8 file")
