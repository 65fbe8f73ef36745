"""Matches the sites of one call with its filters, plants and options, and finds what is missing."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base import MissingSiteError, UsageError, caller, closest
from .._runtime import Match, Misfit, Name, Route, Sown, Table, best, folded_hint
from .options import Options

UNPLANTED: Any = object()


class SiteOptions(NamedTuple):
    """What applies to one site."""

    plant: Any
    select: Any
    reduce: Any
    capacity: Any


PLAIN = SiteOptions(UNPLANTED, None, None, None)


class Matcher:
    """Remembers which sites and patterns one call has met."""

    def __init__(self, options: Options, plants: Any) -> None:
        if plants is not None and not isinstance(plants, Mapping):
            raise UsageError(
                "The first argument must be the plants, a dict from names to values, functions or "
                f"`jh.at` edits, but got {plants!r:.60}."
            )
        self._options = options
        self.plants = Table(plants, "the plants", dict_entries=True) if plants else None
        per_site = self.plants, options.select, options.reduce, options.capacity
        self._has_options = any(option is not None for option in per_site)
        self.seen: dict[Name, Sown] = {}
        self._filtered: set[Name] = set()
        self._used: dict[Table, set[Route]] = {}
        self._paths: dict[str, Sown] = {}
        self._scopes: dict[Name, Sown] = {}

    def meet(self, sown: Sown) -> SiteOptions | None:
        """Notes a new site. Returns None if the filters leave it out."""
        name, options = sown.name, self._options
        if sown.flaw and sown.flaw.allows == "unmatched":
            if options.ignore_missing:
                return None
            raise _missing(sown.flaw.reason)
        self.seen[name] = sown
        if not self._passes_filters(name):
            self._filtered.add(name)
            return None
        if not self._has_options:
            return PLAIN
        holds_dict = sown.tree.num_nodes > 1 and issubclass(sown.tree.node_data()[0], Mapping)

        def setting(table: Any, default: Any = None) -> Any:
            if not isinstance(table, Table):
                return default if table is None else table
            match = best(self._find(table, name, holds_dict), table.what)
            return match.value if match else default

        others = map(setting, (options.select, options.reduce, options.capacity))
        found = SiteOptions(setting(self.plants, UNPLANTED), *others)
        return PLAIN if all(map(operator.is_, found, PLAIN)) else found

    def plants_for(self, name: Name) -> list[Any]:
        """The plants that a site would get, without counting it as met."""
        found = self.plants.find(name, holds_dict=True) if self.plants else []
        return [match.value for match in found] if found and self._passes_filters(name) else []

    def _passes_filters(self, name: Name) -> bool:
        allowlist, blocklist = self._options.allowlist, self._options.blocklist
        if blocklist is not None and (
            blocklist.find(name) if isinstance(blocklist, Table) else blocklist(name.path)
        ):
            return False
        if isinstance(allowlist, Table):
            return bool(self._find(allowlist, name))
        return allowlist is None or bool(allowlist(name.path))

    def _find(self, table: Table, name: Name, holds_dict: bool = False) -> list[Match]:
        found = table.find(name, holds_dict)
        self._used.setdefault(table, set()).update(match.route for match in found)
        return found

    def claim_path(self, sown: Sown) -> None:
        """Checks that a site which is reaped or planted can be told from all such others."""
        scope, _ = name = sown.name
        other = self._paths.setdefault(name.path, sown)
        if other.name != name:
            raise Misfit(
                f"the site sown at {other.source} has the same path, with other `nest` scopes. "
                "Rename one of them."
            )
        if not (scope or self._scopes):
            return
        scopes = [Name(scope[:i], scope[i]) for i in range(len(scope))]
        named = [s for n in scopes if (s := self._paths.get(n.path)) and s.name == n]
        if clash := self._scopes.get(name) or next(iter(named), None):
            raise Misfit(
                f"it clashes with site {clash.name.path!r} (sown at {clash.source}), since a name "
                "cannot also be a `nest` scope. Rename one of them."
            )
        self._scopes.update(dict.fromkeys(scopes, sown))

    def check_missing(self, reaps: bool) -> None:
        options = self._options
        if options.ignore_missing:
            return
        tables = (self.plants, options.allowlist, options.select, options.reduce, options.capacity)
        for table in tables:
            if isinstance(table, Table):
                for route in table.routes(self._used.get(table, set())):
                    unmatched = f"{'/'.join(route)!r} in {table.what} matches no site."
                    raise _missing(
                        f"{unmatched} {self._why_unmatched(table, route)}", table.may_miss
                    )
        if reaps and not self.seen:
            raise _missing(self._no_sites())
        if reaps and len(self._filtered) == len(self.seen):
            self._check_predicates()

    def _check_predicates(self) -> None:
        """Raises if a predicate left no site, which is usually a mistake in the predicate."""
        paths = [name.path for name in self.seen]
        for option, passes in (("allowlist", True), ("blocklist", False)):
            if callable(getattr(self._options, option)):
                shown = ", ".join(map(repr, paths[:5])) + ", ..." * (len(paths) > 5)
                raise _missing(
                    f"With the predicate in `{option}`, no site is left. It gets a path, and must "
                    f"return {passes} to keep it. The paths are {shown}."
                )

    def _why_unmatched(self, table: Table, route: Route) -> str:
        pattern = "/".join(route)
        sources = {name.path: sown.source for name, sown in self.seen.items()}
        for name in sorted(self._filtered):
            if route in (match.route for match in table.find(name, holds_dict=True)):
                return f"{self.seen[name]} would, but `allowlist` or `blocklist` leaves it out."
        if len(route) > 1 and pattern in sources:
            return "Nested dicts follow only `nest` scopes: use that path as one key."
        near = ", ".join(f"{path!r} ({sources[path]})" for path in closest(pattern, sources))
        hint = f"`tap` makes a name with a colon only if asked: `jh.tap(f, {pattern!r})`. "
        hint = hint * (":" in pattern) + folded_hint(pattern)
        return f"{hint}The closest names are {near}." if near else self._no_sites()

    def _no_sites(self) -> str:
        return (
            f"No site has the tag {self._options.tag!r}. A model without sows needs `jh.tap` "
            "inside the harvest: `jh.reap(jh.tap(model))`. If it has sows, check their `tag`. Code "
            "holds no sites if it was compiled or exported ahead of time, runs in another thread, "
            "or was traced earlier outside `jh.sowing`, or if a `reap` inside has taken them. Only "
            "a value that is computed inside the harvest is a site: not one that JAX transposes, "
            "nor one from a pullback's forward pass."
        )


def _missing(message: str, may_miss: bool = True) -> MissingSiteError:
    cure = " Pass missing='ignore' if that is as you mean it." * may_miss
    return MissingSiteError(f"{message}{cure} (Called at {caller()}.)")
