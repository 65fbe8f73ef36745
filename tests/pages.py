"""Runs the code in the README and docs/, and compares what it prints with the text that follows."""

import contextlib
import doctest
import io
import pathlib
import re

import jax
import numpy as np
import pytest
from helpers import import_nnx

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page.read_text(), re.S)


# These run in the environment that has PyTorch, and the others in those that do not.
TORCH_PAGES = [p for p in PAGES if any("from_torch(" in code for code, _ in examples_of(p))]


def imports_nnx():
    with contextlib.suppress(pytest.skip.Exception):
        return import_nnx()


@np.printoptions()  # A page may set its own.
def check_examples(page):
    examples, names = examples_of(page), {}
    assert len(examples) == page.read_text().count("```python"), "Each example needs its output."
    for code, want in examples:
        if "import nnx" in code and not imports_nnx():
            continue
        if "jax.devices()[:4]" in code and jax.device_count() < 4:
            pytest.skip("It needs more devices.")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), names)
        got = printed.getvalue()
        assert doctest.OutputChecker().check_output(want, got, doctest.ELLIPSIS), f"{code}\n{got}"
