"""Gives each execution that `tap` has found its site, and each site its name and mode."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _jax
from .._base import UsageError
from .._interpreter import NEVER, ONCE, Extent
from .._jax import Jaxpr
from .._program import BodyPath, Program, bodies_of
from .flaws import EMPTY
from .found import Found, shown
from .patterns import Patterns
from .views import View, listed

_TAKES = "`scopes` takes a pattern, several, or `{name: pattern}`"


class Named(NamedTuple):
    """An execution, by its index among those that were found, and the site that it is part of."""

    found: int
    name: str
    mode: str


class TapRequest:
    """The `scopes` and `split` of a `tap`.

    Attributes:
        views: The views among the values of `scopes`, by their names there.
    """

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
        self.views: dict[str, View] = {}
        for name, patterns in (scopes if self._renames else {"scopes": scopes}).items():
            if not isinstance(name, str) or not name:
                raise UsageError(f"A site's name must be a non-empty string, not {name!r:.60}.")
            if self._renames and isinstance(patterns, View):
                self.views[name], patterns = patterns, patterns.patterns
            for pattern in listed(patterns, _TAKES):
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

    def view_name(self, site: str) -> str | None:
        """The name of the view that a site belongs to, if it does."""
        name = site.rpartition("/")[0] if self._split else site
        return name if name in self.views else None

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
        return not all(one.flaw is EMPTY or one.lacks_argument for one in found)

    def unmatched(self, found: Sequence[Found], sites: Sequence[Named]) -> list[str]:
        names = {found[site.found].name for site in sites}
        used = {pattern for name in names for pattern in self.patterns.matching(name)}
        return [pattern for pattern in self.patterns.all if pattern not in used]


def _likeness(program: Program, found: Found) -> Hashable:
    """Equal for executions that can be stacked: those of one type, in the same loops."""
    loop: Hashable = ()
    for depth, at in enumerate(found.path):
        if bodies_of(program.jaxpr_at(found.path[:depth]).eqns[at.eqn])[0].repeats:
            loop = found.path[:depth], at.eqn
    return found.tree, str([(aval.shape, aval.dtype) for aval in found.avals]), loop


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
