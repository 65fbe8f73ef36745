"""Matches what a program offers with `tap`'s patterns, and gives each site its name and mode."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _jax
from .._base import UsageError, closest
from .._interpreter import NEVER, ONCE, Extent
from .._jax import Jaxpr
from .._program import BodyPath, Program, bodies_of
from .._runtime import Globs
from .flaws import EMPTY
from .search import COLON, Found, SiteSearch


class Patterns:
    """Patterns over the names of scopes. Only one with a colon matches a name with a suffix."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(dict.fromkeys(patterns))
        self._spelt: dict[str, list[str]] = {}
        for pattern in self.all:
            for spelling in (_as_scope(pattern), *_with_suffix(pattern)):
                self._spelt.setdefault(spelling, []).append(pattern)
        self._globs = Globs(self._spelt)
        self._matches: dict[str, list[str]] = {}
        self.suffixes = [s.rpartition(COLON)[2] for s in self._spelt if COLON in s]

    def __hash__(self) -> int:
        return hash(tuple(self.all))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and self.all == other.all

    def search(self) -> SiteSearch:
        equations = any(not re.fullmatch(r"(in|out)\d*", suffix) for suffix in self.suffixes)
        return SiteSearch(lambda name: bool(self.matching(name)), bool(self.suffixes), equations)

    def matching(self, name: str) -> list[str]:
        if name not in self._matches:
            self._matches[name] = self._matching(name)
        return self._matches[name]

    def _matching(self, name: str) -> list[str]:
        name = name if COLON in name else _as_scope(name)
        spellings = dict.fromkeys([name, *self._globs.matching(name)])
        spellings = {s: None for s in spellings if (COLON in s) == (COLON in name)}
        found = (pattern for spelling in spellings for pattern in self._spelt.get(spelling, ()))
        _, colon, suffix = name.rpartition(COLON)
        if colon and suffix in ("while", "scan"):  # `:while*` is for carries, not for results.
            return [pattern for pattern in found if pattern.rpartition(":")[2] == suffix]
        return list(found)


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


def shown(name: str) -> str:
    return name.replace(COLON, ":")


class Named(NamedTuple):
    """An execution, by its index among those that were found, and the site that it is part of."""

    found: int
    name: str
    mode: str


class Request:
    """The `scopes` and `split` of a `tap`."""

    def __init__(self, scopes: Any, split: Any) -> None:
        if split not in (True, False):
            raise UsageError(f"`split` must be True or False, but got {split!r:.60}.")
        self._split, self._renames = split, isinstance(scopes, Mapping)
        if split and not self._renames:
            raise UsageError(
                "`split` needs `scopes` in the form `{name: pattern}`, as in "
                "`jh.tap(f, {'resid': '**/h/*'}, split=True)`."
            )
        self._owners: dict[str, list[str]] = {}
        for name, patterns in (scopes if self._renames else {"scopes": scopes}).items():
            if not isinstance(name, str) or not name:
                raise UsageError(f"A site's name must be a non-empty string, not {name!r:.60}.")
            for pattern in _listed(patterns):
                self._owners.setdefault(pattern, []).append(name)
        if not self._owners:
            raise UsageError("`scopes` is empty. Leave it out to tap every scope.")
        self.patterns = Patterns(self._owners)
        self.is_default = not self._renames and self.patterns.all == ["**"]

    def sites(
        self, jaxpr: Jaxpr, found: Sequence[Found], is_planted: Callable[[str], bool]
    ) -> list[Named]:
        """Names the executions that were found in a jaxpr, in program order."""
        groups: dict[str, list[int]] = {}
        for i, one in enumerate(found):
            owners = (name for p in self.patterns.matching(one.name) for name in self._owners[p])
            for name in dict.fromkeys(owners) if self._renames else [shown(one.name)]:
                groups.setdefault(name, []).append(i)
        if not self._renames:
            groups = {
                name: group
                for name, group in groups.items()
                if self._is_site(name, [found[i] for i in group], is_planted)
            }
        if self._split:
            groups = {
                f"{name}/{number}": list(run)
                for name, group in groups.items()
                for number, (_, run) in enumerate(
                    itertools.groupby(group, lambda i: _likeness(Program(jaxpr), found[i]))
                )
            }
        named = []
        for name, group in groups.items():
            mode = "append" if self._renames else _mode(jaxpr, [found[i].path for i in group])
            named += [Named(i, name, mode) for i in group]
        return sorted(named, key=lambda site: site.found)

    def _is_site(self, name: str, found: list[Found], is_planted: Callable[[str], bool]) -> bool:
        """A layer that only returns its input is a site only if a pattern or a plant names it."""
        if len({one.name for one in found}) > 1:
            raise UsageError(
                f"{name!r} is the name of a scope, and also of a value in another scope. Rename "
                "the scope."
            )
        if all(one.is_idle for one in found):
            endings = (p.rpartition("/")[2] for p in self.patterns.matching(found[0].name))
            return name.rpartition("/")[2] in endings or is_planted(name)
        return any(one.flaw is not EMPTY for one in found)

    def unmatched(self, found: Sequence[Found], sites: Sequence[Named]) -> list[str]:
        names = {found[site.found].name for site in sites}
        used = {pattern for name in names for pattern in self.patterns.matching(name)}
        return [pattern for pattern in self.patterns.all if pattern not in used]


def _listed(patterns: Any) -> list[str]:
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes | Mapping)
    listed = list(patterns) if many else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str) or not pattern:
            raise UsageError(
                "`scopes` takes a pattern, several, or `{name: pattern}`, and a pattern is a "
                f"non-empty string, but got {pattern!r:.60}."
            )
    if not listed:
        raise UsageError("`scopes` has an empty list of patterns.")
    return listed


def _likeness(program: Program, found: Found) -> Hashable:
    """Equal for executions that can be stacked: those of one type, in the same loops."""
    loop: Hashable = ()
    for depth, at in enumerate(found.path):
        if bodies_of(program.jaxpr_at(found.path[:depth]).eqns[at.eqn])[0].repeats:
            loop = found.path[:depth], at.eqn
    return found.is_tuple, str([(aval.shape, aval.dtype) for aval in found.avals]), loop


def _mode(jaxpr: Jaxpr, paths: Sequence[BodyPath]) -> str:
    extent = _extent(jaxpr, paths)
    return "append" if not extent.single else "strict" if extent.rows == 1 else "clobber"


def _extent(jaxpr: Jaxpr, paths: Sequence[BodyPath]) -> Extent:
    """How often the executions at the ends of these paths run."""
    total = NEVER
    inside: dict[int, list[BodyPath]] = {}
    for path in paths:
        if path:
            inside.setdefault(path[0].eqn, []).append(path)
        else:
            total = total.then(ONCE)
    for eqn, group in inside.items():
        bodies = bodies_of(_jax.parts(jaxpr)[0].eqns[eqn])
        extents = (
            _extent(body.jaxpr, [path[1:] for path in group if path[0].body == i])
            for i, body in enumerate(bodies)
        )
        extent = functools.reduce(
            Extent.either if bodies[0].kind == "branch" else Extent.then, extents
        )
        total = total.then(extent.repeated(None) if bodies[0].repeats else extent)
    return total


def why_unmatched(pattern: str, names: Iterable[str]) -> str:
    """The message for a pattern that matches none of these names."""
    spelt = {
        shown(name): name
        for name in names
        if (":" in shown(name) if ":" in pattern else COLON not in name)
    }
    candidates = list(spelt)
    start = f"{pattern!r} in the `scopes` of `tap` matches no scope."
    if not candidates:
        return (
            f"{start} The function has none that computes on JAX arrays. An NNX or Equinox model "
            "gets scopes for its submodules from `jh.add_scopes`, and other code from "
            "`jax.named_scope`. Or tap a primitive or a loop, such as ':dot_general' or ':while0'. "
            "For a symbolic input, pass a `jax.ShapeDtypeStruct` to `jh.sites`."
        )
    # A name that fits but for its outer scopes or its ending is likelier than one spelt alike.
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
