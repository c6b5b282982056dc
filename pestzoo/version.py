"""The package version, which the build backend also reads."""

__version__ = "0.3.0"
