"""The README and docs/: their examples, their links and the site."""

import inspect
import operator
import re
import shutil
import subprocess
import sys

import pytest
from pages import PAGES, ROOT, TORCH_PAGES, check_examples

import jaxharvest as jh

REFERENCE = ROOT / "docs" / "api.md"
MODULES = [name for name in jh.__all__ if inspect.ismodule(getattr(jh, name))]
PUBLIC = jh.__all__ + [f"{m}.{n}" for m in MODULES for n in getattr(jh, m).__all__]
SLOW_PAGES = "cut densities extending inversion reversible solvers state statistics sweeps views"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES.split())
        )
        for page in PAGES
        if page not in TORCH_PAGES
    ],
)
def test_code_prints_what_the_page_says(page):
    check_examples(page)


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
