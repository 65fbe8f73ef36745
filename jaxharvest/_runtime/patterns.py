"""Patterns over paths, and dicts keyed by them.

Only `*` (within a segment) and `**` (zero or more segments) are special. A pattern that matches
a `nest` scope matches all that is in it.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._base import UsageError
from .site import Misfit, Name

# The keys that lead to an entry, through nested dicts.
Route = tuple[str, ...]


def _regex(pattern: str) -> re.Pattern[str]:
    """Matches a path with a slash appended, so that every segment ends in one."""

    def segment(text: str) -> str:
        return _with_gaps([re.escape(part) for part in re.split(r"\*+", text)], "[^/]") + "/"

    runs = [""]
    for text in pattern.split("/"):
        if text == "**":
            runs.append("")
        else:
            runs[-1] += segment(text)
    return re.compile(_with_gaps(runs, "(?:[^/]*/)"))


def _with_gaps(parts: Sequence[str], unit: str) -> str:
    """Joins parts by wildcards. Without atomic groups, a failure would take exponential time."""
    first, *rest = parts
    middle = "".join(f"(?>{unit}*?{part})" for part in rest[:-1])
    return f"{first}{middle}{unit}*{rest[-1]}" if rest else first


class Globs:
    """Matches a path against many patterns with wildcards, in time that does not grow with them.

    Each pattern is indexed by its rarest literal part, and tried only on paths that have that part.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        clues = {pattern: _clues(pattern) for pattern in patterns if "*" in pattern}
        counts = collections.Counter(clue for own in clues.values() for clue in own)
        self._filed: dict[str | None, list[tuple[str, re.Pattern[str]]]] = {}
        for pattern, own in clues.items():
            rarest = min(own, key=counts.__getitem__, default=None)
            self._filed.setdefault(rarest, []).append((pattern, _regex(pattern)))
        self._lengths = sorted({len(clue) - 1 for clue in self._filed if clue and "*" in clue})

    def matching(self, path: str) -> list[str]:
        if not self._filed:
            return []
        segments = path.split("/")
        ends = (end for s in segments for n in self._lengths for end in (f"{s[:n]}*", f"*{s[-n:]}"))
        files = (self._filed.get(clue, ()) for clue in dict.fromkeys([*segments, *ends, None]))
        return [pattern for file in files for pattern, regex in file if regex.fullmatch(path + "/")]


def _clues(pattern: str) -> list[str]:
    """A pattern's literal segments, and the ends of the others: `a*b*c` gives `a*` and `*c`."""
    clues = []
    for segment in pattern.split("/"):
        first, *rest = segment.split("*")
        clues += [f"{first}*", f"*{rest[-1]}"] if rest else [segment]
    return [clue for clue in clues if clue != "*"]


class Match(NamedTuple):
    route: Route
    value: Any
    exact: bool


class Table:
    """A dict from patterns to anything. Nested dicts follow `nest` scopes.

    With `dict_entries`, a dict under a site's exact path is that site's entry.
    """

    may_miss = True  # Whether `missing="ignore"` is a cure for a pattern that matches nothing.

    def __init__(
        self, entries: Mapping[Any, Any], what: str, dict_entries: bool = False, route: Route = ()
    ) -> None:
        for key in entries:
            if not isinstance(key, str) or not key:
                raise UsageError(f"Each pattern in {what} must be a non-empty string, not {key!r}.")
        self.what = what
        self._entries, self._dict_entries, self._route = entries, dict_entries, route
        self._globs = Globs(entries)
        self._nested: dict[str, Table] = {}

    def _keys_matching(self, path: str) -> list[str]:
        globs = [key for key in self._globs.matching(path) if key != path]
        return [path, *globs] if path in self._entries else globs

    def _inside(self, key: str) -> "Table | None":
        value = self._entries[key]
        if not _is_nested(value):
            return None
        if key not in self._nested:
            self._nested[key] = Table(value, self.what, self._dict_entries, (*self._route, key))
        return self._nested[key]

    def find(self, name: Name, holds_dict: bool = False) -> list[Match]:
        """Every entry that matches a site. If the site `holds_dict`, a dict may be its entry."""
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
            or bool(self._glob_endings.matching(last))
            or bool(self.find(name, holds_dict=True))
        )

    @functools.cached_property
    def _endings(self) -> set[str]:
        return {key.rpartition("/")[2] for route in self.routes() for key in route}

    @functools.cached_property
    def _glob_endings(self) -> Globs:
        return Globs(self._endings - {"**"})

    def values(self) -> Iterator[Any]:
        """The innermost entries."""
        for key, value in self._entries.items():
            inside = self._inside(key)
            yield from inside.values() if inside else [value]

    def routes(self, used: frozenset[Route] | set[Route] = frozenset()) -> Iterator[Route]:
        """The innermost entries that are not `used`, nor inside one that is."""
        for key in self._entries:
            route = (*self._route, key)
            if route not in used:
                inside = self._inside(key)
                yield from inside.routes(used) if inside else [route]


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) and key for key in value)


def best(found: list[Match], what: str) -> Match | None:
    """The match that applies: an exact path beats a pattern, and a tie is an error."""
    found = [match for match in found if match.exact] or found
    if len(found) > 1:
        first, second = (" > ".join(map(repr, match.route)) for match in found[:2])
        cure = "Drop one." if found[0].exact else "Add its exact path, which beats any pattern."
        raise Misfit(f"both {first} and {second} in {what} match it. {cure}")
    return found[0] if found else None


def folded_hint(pattern: str) -> str:
    """For a pattern that matches nothing, and may have been copied from the table of `sites`."""
    is_folded = re.search(r"\{\d[\d., ]*\}", pattern)
    return "Braces are only how `jh.sites` prints layers. Write `*` or a number. " * bool(is_folded)
