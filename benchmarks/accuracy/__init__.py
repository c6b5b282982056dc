"""The accuracy benchmarks of docs/reference/results.md."""
