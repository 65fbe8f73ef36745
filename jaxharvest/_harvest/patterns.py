"""Patterns over paths, and dicts keyed by them.

Only `*` (within a segment) and `**` (zero or more segments) are special. A pattern that matches
a `nest` scope matches all that is in it.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._errors import UsageError
from .site import Misfit, Name

# The keys that lead to an entry, through nested dicts.
Route = tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def _regex(pattern: str) -> re.Pattern[str]:
    """Matches a path with a slash appended, so that every segment ends in one."""
    segments = (
        "(?:[^/]*/)*" if s == "**" else "[^/]*".join(map(re.escape, re.split(r"\*+", s))) + "/"
        for s in pattern.split("/")
    )
    return re.compile("".join(segments))


def matches(pattern: str, path: str) -> bool:
    return _regex(pattern).fullmatch(path + "/") is not None


class Match(NamedTuple):
    route: Route
    value: Any
    exact: bool


class Table:
    """A dict from patterns to anything. Nested dicts follow `nest` scopes.

    With `dict_entries`, a dict under a site's exact path is that site's entry.
    """

    def __init__(
        self, entries: Mapping[Any, Any], what: str, dict_entries: bool = False, route: Route = ()
    ) -> None:
        for key in entries:
            if not isinstance(key, str) or not key:
                raise UsageError(f"Each pattern in {what} must be a non-empty string, not {key!r}.")
        self.what = what
        self._entries, self._dict_entries, self._route = entries, dict_entries, route
        # The rest are looked up, so that cost does not grow with the number of entries.
        self._globs = [key for key in entries if "*" in key]
        self._nested: dict[str, Table] = {}

    def _keys_matching(self, path: str) -> list[str]:
        globs = [key for key in self._globs if key != path and matches(key, path)]
        return [path, *globs] if path in self._entries else globs

    def _inside(self, key: str) -> "Table | None":
        value = self._entries[key]
        if not _is_nested(value):
            return None
        if key not in self._nested:
            self._nested[key] = Table(value, self.what, self._dict_entries, (*self._route, key))
        return self._nested[key]

    def find(self, name: Name, holds_dict: bool = False) -> list[Match]:
        """Every entry that matches a site. A dict under a pattern can if the site `holds_dict`."""
        found: dict[Route, Match] = {}
        for depth in range(1, len(name.scope) + 1):
            prefix = "/".join(name.scope[:depth])
            for key in self._keys_matching(prefix):
                if inside := self._inside(key):
                    for match in inside.find(Name(name.scope[depth:], name.name), holds_dict):
                        found[match.route] = match._replace(exact=match.exact and key == prefix)
                else:
                    route = (*self._route, key)
                    found[route] = Match(route, self._entries[key], False)
        for key in self._keys_matching(name.path):
            exact, route = key == name.path, (*self._route, key)
            is_entry = self._dict_entries and (exact or holds_dict)
            if is_entry or not _is_nested(self._entries[key]):
                found[route] = Match(route, self._entries[key], exact)
        return list(found.values())

    def may_match(self, name: Name) -> bool:
        """Whether an entry matches a site, or would in some other scope."""
        last = name.name.rpartition("/")[2]
        return (
            last in self._endings
            or any(matches(ending, last) for ending in self._glob_endings)
            or bool(self.find(name, holds_dict=True))
        )

    @functools.cached_property
    def _endings(self) -> set[str]:
        return {key.rpartition("/")[2] for route in self.routes() for key in route}

    @functools.cached_property
    def _glob_endings(self) -> list[str]:
        return [ending for ending in self._endings if "*" in ending and ending != "**"]

    def routes(self, used: frozenset[Route] | set[Route] = frozenset()) -> Iterator[Route]:
        """The innermost entries that are not `used`, nor inside one that is."""
        for key in self._entries:
            route = (*self._route, key)
            if route not in used:
                inside = self._inside(key)
                yield from inside.routes(used) if inside else [route]


def _is_nested(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(isinstance(key, str) and key for key in value)
    )


def best(found: list[Match], what: str) -> Match | None:
    """An exact path beats a pattern. Two of a kind are an error."""
    found = [match for match in found if match.exact] or found
    if len(found) > 1:
        first, second = ("/".join(match.route) for match in found[:2])
        raise Misfit(
            f"both {first!r} and {second!r} in {what} match it. "
            "Make them disjoint, or add its exact path, which beats any pattern."
        )
    return found[0] if found else None
