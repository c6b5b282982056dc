"""The benchmarks behind the measurements in the docs. Run each with `python -m`."""
