"""The test suite. Environment variables are set here, before any test module imports torch."""

import gc
import os

# Some tests import ONNX Runtime directly, so pestzoo cannot disable its telemetry for them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Importing torch creates about a million long-lived objects, which the default rescans often.
gc.set_threshold(100_000)
# glibc would return freed tensors to the kernel, and then take a page fault for each new page.
# These settings apply to child processes, such as xdist's workers.
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 25))
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker and its child processes share one core.
    os.environ["OMP_NUM_THREADS"] = "1"
