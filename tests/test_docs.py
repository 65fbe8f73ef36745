"""Runs the code in the README and docs/, and compares what it prints with the text that follows."""

import contextlib
import doctest
import io
import operator
import pathlib
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import import_nnx

import jaxharvest as jh

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "api.md"
PUBLIC = jh.__all__ + [f"{m}.{n}" for m in ("interop", "state") for n in getattr(jh, m).__all__]
SLOW_PAGES = {"solvers.md", "cut.md", "extending.md", "state.md", "sweeps.md"}


@pytest.fixture(autouse=True)
def _own_print_options():
    with np.printoptions():
        yield


def imports_nnx():
    with contextlib.suppress(pytest.skip.Exception):
        return import_nnx()


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.slow] * (p.name in SLOW_PAGES)) for p in PAGES],
)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor.startswith("jaxharvest.") and target.samefile(REFERENCE):
            assert operator.attrgetter(anchor.removeprefix("jaxharvest."))(jh) is not None
        elif anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_is_in_the_reference_and_has_an_example(name):
    listed = re.findall(r"^::: jaxharvest\.(.+)", REFERENCE.read_text(), re.M)
    assert name.partition(".")[0] in listed  # A module brings the names of its `__all__`.
    assert ">>>" in operator.attrgetter(name)(jh).__doc__


@pytest.mark.slow
def test_the_site_shows_every_name_and_fails_on_each_kind_of_broken_link(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "site"))
    broken = ["none.md", "state.md#none", "#neither", "../examples/none.py", "../README.md#none"]
    with (copy / "docs" / "sweeps.md").open("a") as page:
        page.writelines(f"\n[A link]({link})\n" for link in broken)
    command = [sys.executable, "-m", "mkdocs", "build"]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True, timeout=600)
    assert done.returncode
    assert sorted(re.findall(r"WARNING.*? link '(.*?)'", done.stderr)) == sorted(broken)

    reference = (copy / "site" / "docs" / "api.html").read_text()
    assert not [name for name in PUBLIC if f'id="jaxharvest.{name}"' not in reference]
    assert "<blockquote>" not in reference, "An example is not shown as code."
    assert (copy / "site" / "examples" / "world_model.py").exists()
