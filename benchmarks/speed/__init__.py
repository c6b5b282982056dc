"""The speed and memory benchmarks of docs/reference/speed.md."""
