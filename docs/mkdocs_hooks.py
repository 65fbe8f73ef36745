"""Fits MkDocs to pages that are also read in a checkout, and to docstrings that are doctests."""

import os
import pathlib
import re

import griffe
from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[1]
_LINK = re.compile(r"\]\(([^)#:\s]+)")
_DOCTEST = re.compile(r"^( *)>>> .*(?:\n\1.*\S.*)*", re.M)


def on_files(files, config):
    """Lays the site out as the repository is, with each file that a page links to.

    A link such as `../examples/demo.py` then means the same in both, and MkDocs checks it.
    """
    own = [file for file in files if file.src_dir == config.docs_dir]
    pending = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    found = set()
    while pending:
        path = pathlib.Path(os.path.normpath(pending.pop()))
        if path not in found and path.is_file() and path.is_relative_to(ROOT):
            found.add(path)
            if path.suffix == ".md":
                pending += [path.parent / link for link in _LINK.findall(path.read_text())]
    names = sorted(path.relative_to(ROOT).as_posix() for path in found)
    moved = [File(name, str(ROOT), config.site_dir, config.use_directory_urls) for name in names]
    return Files([*(file for file in files if file not in own), *moved])


class AsInPython(griffe.Extension):
    """Shows docstrings as `help` would."""

    def on_attribute_instance(self, *, attr, **_):
        """An instance, such as `jh.at`, has the docstring of its class."""
        if attr.parent.is_module and isinstance(attr.value, griffe.ExprCall) and not attr.docstring:
            cls = attr.parent.members.get(str(attr.value.function))
            if isinstance(cls, griffe.Class):
                attr.docstring, attr.value = cls.docstring, None

    def on_function(self, *, func, **_):
        """The default tag and stream are shown by value, since their names are private."""
        for parameter in func.parameters:
            if str(name := parameter.default) in ("DEFAULT_TAG", "DEFAULT_STREAM"):
                parameter.default = func.modules_collection[name.canonical_path].value

    def on_instance(self, *, obj, **_):
        """Markdown would read a `>>>` example as a quotation, so each gets a code block."""
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
