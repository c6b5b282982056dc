"""Saving, loading and publishing trained models, on disk and on the Hugging Face Hub."""
