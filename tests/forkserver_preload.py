"""The imports that the fork server of `tests.support` performs once for all of its children."""

import gc

import pytest  # noqa: F401
import timm  # noqa: F401

gc.freeze()  # A child's garbage collector would copy every page that it scans.
