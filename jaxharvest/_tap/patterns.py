"""Matches the names that a program offers with `tap`'s patterns, and explains a failure."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._base import closest
from .._frameworks import EVERY_POSITION, unscoped_members
from .._runtime import Globs, folded_hint
from .counting import Numbering
from .found import ARGUMENT, COLON, HASH, OPERATION, shown
from .search import Query, SiteSearch

_FUSED = "scaled_dot_product_attention"
_BOUNDARY = re.compile(r"(in|out)\d*")
_RESERVED = re.compile(r"in|(in|out|while|scan)\d+")


class Patterns:
    """Patterns over the names of scopes. Only one with a colon matches a name with a suffix.

    Attributes:
        arguments: The suffixes that may name an argument of a layer.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(dict.fromkeys(patterns))
        self._spelt: dict[str, list[str]] = {}
        numbered = []
        for pattern in self.all:
            for text in _with_numbers(pattern):
                numbered += [text] * (HASH in text)
                for spelling in (_as_scope(text), *_readings(text)[1:]):
                    self._spelt.setdefault(spelling, []).append(pattern)
        self._globs = Globs(self._spelt)
        self._matches: dict[str, list[str]] = {}
        self._numbering = Numbering(numbered, _readings) if numbered else None
        suffixes = dict.fromkeys(s.rpartition(COLON)[2] for s in self._spelt if COLON in s)
        self.suffixes = [suffix.removeprefix(ARGUMENT) for suffix in suffixes]
        self._keys = tuple(suffix[1:] for suffix in suffixes if suffix.startswith(ARGUMENT))
        self.arguments = frozenset(key.removesuffix("=") for key in self._keys)

    def __hash__(self) -> int:
        return hash(tuple(self.all))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and self.all == other.all

    def search(self) -> SiteSearch:
        equations = not all(map(_BOUNDARY.fullmatch, self.suffixes))
        return SiteSearch(
            Query(self.matching, bool(self.suffixes), equations, self._keys, self._numbering)
        )

    def matching(self, name: str) -> list[str]:
        if name not in self._matches:
            self._matches[name] = self._matching(name)
        return self._matches[name]

    def _matching(self, name: str) -> list[str]:
        if OPERATION in name:
            return [p for p in self._matching(name.replace(OPERATION, "")) if "::" in p]
        name = name if COLON in name else _as_scope(name)
        marks = _marks(name)
        spellings = dict.fromkeys([name, *self._globs.matching(name)])
        found = [p for s in spellings if _marks(s) == marks for p in self._spelt.get(s, ())]
        _, colon, suffix = name.rpartition(COLON)
        if colon and suffix in ("while", "scan"):  # `:while*` is for carries, not for results.
            return [pattern for pattern in found if pattern.rpartition(":")[2] == suffix]
        return found


def _marks(text: str) -> tuple[bool, bool, int]:
    """A name and a glob must agree in these, since no wildcard stands for them."""
    return COLON in text, ARGUMENT in text, text.count(HASH)


def _with_numbers(pattern: str) -> list[str]:
    """The pattern with each choice of which `#n`s number a run, and which are in a scope's name."""
    first, *rest = re.split(r"#(?=(?:0|[1-9][0-9]*|\*)(?:[/:#]|$))", pattern)
    choices = itertools.product(*(("#" + part, HASH + part) for part in rest))
    return [first + "".join(choice) for choice in choices]


def _readings(pattern: str) -> list[str]:
    """The pattern itself, and the globs for it if it ends in a suffix, such as an argument."""
    globs = _with_suffix(pattern)
    scope, _, suffix = pattern.rpartition(":")
    is_name = suffix.removesuffix("=").isidentifier() and not _RESERVED.fullmatch(suffix)
    if (is_name or suffix == EVERY_POSITION) and not scope.endswith(":"):
        globs += [glob.replace(COLON, COLON + ARGUMENT) for glob in globs]
    return [pattern, *globs]


def _as_scope(text: str) -> str:
    """Hides a double colon, which is part of a name: `*:in*` must not match `aten::index`."""
    return text.replace("::", "\1")


def _with_suffix(pattern: str) -> list[str]:
    """The globs for a pattern read as `scope:suffix`. `a/**:in` needs two: `a/**/*:in`, `a:in`."""
    scope, colon, suffix = pattern.rpartition(":")
    if not colon or "/" in suffix:
        return []
    outer, _, last = scope.rpartition("/")
    if last != "**":
        return [f"{scope}{COLON}{suffix}"]
    return [f"{scope}/*{COLON}{suffix}", *_with_suffix(f"{outer}:{suffix}")]


def why_unmatched(pattern: str, names: Mapping[str, str | None], unfollowed: str) -> str:
    """The message for a pattern that matches none of these names, or only those with a reason.

    `unfollowed` says why arithmetic on an argument may have left no trace, or is empty.
    """
    own = Patterns([pattern])
    reason = next((why for name, why in names.items() if why and own.matching(name)), None)
    hint = f" If it means an argument, {reason}" if reason else _hint(pattern)
    return _with_closest(
        pattern, [name for name, why in names.items() if not why], hint, unfollowed
    )


def why_incomplete(patterns: Iterable[str], names: Iterable[str], root: Any) -> str | None:
    """The message if a wildcard would miss a submodule that has no scope, in reach of `root`."""
    starts = {}  # A pattern may match inside the submodule.
    for pattern in (pattern for pattern in patterns if "*" in pattern):
        segments = re.sub(r"#[^/:]*|(?<!:):[^/:]*$", "", pattern).split("/")
        starts.update(dict.fromkeys(itertools.accumulate(segments, "{}/{}".format), pattern))
    for scopes, paths in unscoped_members(root) if starts else ():
        own, globs = set(scopes), Globs(starts)
        cuts = ((name, match.end()) for name in names for match in re.finditer("^|/", name))
        outers = {name[:cut] for name, cut in cuts if name[cut:] in own}
        for path, outer in itertools.product(paths, sorted(outers)):
            for start in (outer + path, *globs.matching(outer + path)):
                if start in starts:
                    return (
                        f"{starts[start]!r} in the `scopes` of `tap` would miss the submodule "
                        f"{path!r}, which has no scope since it joined its model after "
                        "`jh.add_scopes`. Call `jh.add_scopes` on the model again."
                    )
    return None


def _hint(pattern: str) -> str:
    if re.search(r":(in|out|arg|while|scan)\d*#", pattern):
        return " `#n` follows a scope or a primitive, as in `a/b#1:in`. A loop's steps are rows."
    if "#" in pattern and len(_with_numbers(pattern)) < 2 ** pattern.count("#"):
        return (
            " The `n` of `#n` is 0, 1, 2 and so on, or `*` for each. To count from the end, leave "
            "it out and use `select=jh.at[-1]`."
        )
    if re.fullmatch(r":arg\d+", pattern):
        return " Only a layer has arguments, and the tapped function itself is none."
    return f" {folded_hint(pattern)}".rstrip()


def _with_closest(pattern: str, names: list[str], hint: str, unfollowed: str) -> str:
    spelt = {
        shown(name): name
        for name in names
        if (":" in shown(name) if ":" in pattern else COLON not in name)
        and (OPERATION not in name or "::" in pattern)
    }
    candidates = list(spelt)
    start = f"{pattern!r} in the `scopes` of `tap` matches no scope.{hint}{unfollowed}"
    if re.search("softmax|matmul|pattern", pattern) and any(_FUSED in name for name in names):
        return (
            f"{start} The model calls `{_FUSED}`, which gives no attention pattern. Load a Hugging "
            'Face model with `attn_implementation="eager"`.'
        )
    if unfollowed and not candidates:
        return start
    if not candidates:
        return (
            f"{start} The function has none that computes on JAX arrays. An NNX or Equinox model "
            "gets scopes for its submodules from `jh.add_scopes`, and other code from "
            "`jax.named_scope`. Or tap a primitive or a loop, such as ':dot_general' or ':while0'. "
            "For a symbolic input, pass a `jax.ShapeDtypeStruct` to `jh.sites`."
        )
    # A name that fits but for its outer scopes or its ending is likelier than one spelt alike.
    pattern = re.sub(r"#[^/:]*", "", pattern) or pattern
    scope, colon, suffix = pattern.lower().partition(":")
    looser = Patterns([f"**/{scope}/**:{suffix}*" if colon else f"**/{scope}*"])
    near = [name for name in candidates if looser.matching(spelt[name].lower())][:5]
    if pattern.startswith("**/"):
        depth = pattern.count("/")
        endings = {"/".join(name.split("/")[-depth:]): name for name in reversed(candidates)}
        near += map(endings.__getitem__, closest(pattern.removeprefix("**/"), endings))
    near = list(dict.fromkeys(near + closest(pattern, candidates)))[:5]
    return (
        f"{start} The closest are {', '.join(map(repr, near))}. A layer that computes "
        "nothing, such as dropout in evaluation, needs its name in full or `{name: pattern}`. A "
        "`named_scope` has no site if it computes nothing, or ends in `float`, `math` or the like."
    )
