"""Runs the notebooks. Those that convert a PyTorch model belong to `make test-torch`."""

import os
import pathlib
import sys

import nbclient
import nbformat
import pytest


def paths(*, with_torch):
    found = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
    return [path for path in found if ("from_torch(" in path.read_text()) == with_torch]


def printed(path):
    """Runs a notebook, checks that it draws a picture, and returns what it prints."""
    notebook = nbformat.read(path, as_version=4)
    with pytest.MonkeyPatch.context() as patch:
        # The kernel is started as `python`, which must be this one.
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        nbclient.execute(notebook, cwd=path.parent, timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text", "") for output in outputs)
