"""The source stays easy to find one's way in."""

import ast
import collections
import pathlib
import re

import pytest

import jaxharvest as jh

PACKAGE = pathlib.Path(jh.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
ROOT = pathlib.Path(__file__).parents[1]


def test_each_class_has_a_name_of_its_own():
    homes = collections.defaultdict(list)
    for path in FILES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(PACKAGE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_files_and_folders_are_small():
    assert [path for path in FILES if len(path.read_text().splitlines()) > 600] == []
    folders = collections.Counter(path.parent for path in FILES)
    assert [folder for folder, count in folders.items() if count > 20] == []


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_files_that_a_page_names_exist(page):
    folders = PACKAGE, ROOT / "tests", ROOT / "docs"
    paths = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / page).read_text())
    assert named
    assert [name for name in named if not any(path.endswith("/" + name) for path in paths)] == []
