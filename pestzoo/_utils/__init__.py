"""Internal utilities for devices, downloads, errors, files, logging and text output."""
