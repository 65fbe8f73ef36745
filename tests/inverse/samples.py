"""Keeps a part of a large parametrisation in the quick tests."""

import pytest


def sampled(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
