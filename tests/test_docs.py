"""Runs the code in the README and docs/, and compares what it prints with the text that follows."""

import contextlib
import doctest
import io
import pathlib
import re

import numpy as np
import pytest
from helpers import import_nnx

import jaxharvest as jh

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _own_print_options():
    with np.printoptions():
        yield


def imports_nnx():
    with contextlib.suppress(pytest.skip.Exception):
        return import_nnx()


@pages
def test_code_prints_what_the_page_says(page):
    text, names = page.read_text(), {}
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.S)
    assert len(examples) == text.count("```python"), "Each example needs its output."
    for code, want in examples:
        if "import nnx" in code and not imports_nnx():
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), names)
        got = printed.getvalue()
        assert doctest.OutputChecker().check_output(want, got, doctest.ELLIPSIS), f"{code}\n{got}"


@pages
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", jh.__all__)
def test_each_public_name_is_in_the_reference_and_has_an_example(name):
    assert re.search(rf"`jh\.{name}\b", (ROOT / "docs" / "api.md").read_text())
    assert ">>>" in getattr(jh, name).__doc__
