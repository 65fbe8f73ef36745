"""Numbers the runs of scopes and primitives, for patterns with `#n`.

Under the pattern `a/c#1/d`, each run of `a` keeps a tally of its `c`s. The scope `d` in the second
one then has two spellings, `a/c/d` and `a/c#1/d`, and its values are offered under both.
"""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._runtime import Flaw, Globs
from .flaws import UNCOUNTED, too_few
from .found import COLON, HASH, OPERATION, Holds, shown

_NUMBER = re.compile(f"{HASH}(\\d+|\\*)")


class _Numbered(NamedTuple):
    """One `#n` of a pattern, which reads `head#number` and then one of the `rests`.

    Attributes:
        number: None for `#*`.
        last: The end of `head`, from its last slash or colon on.
    """

    head: str
    number: int | None
    rests: Sequence[str]
    last: str


class _Index:
    """Things that are filed under globs. A wildcard matches no colon and no `#n`."""

    def __init__(self, entries: Iterable[tuple[str, _Numbered]]) -> None:
        self._filed = collections.defaultdict(list)
        for glob, entry in entries:
            self._filed[glob].append(entry)
        self._globs, self._found = Globs(self._filed), dict[str, list[_Numbered]]()

    def __getitem__(self, name: str) -> list[_Numbered]:
        if name not in self._found:
            text = name.replace(OPERATION, "")
            globs = dict.fromkeys([text, *self._globs.matching(text)])
            fitting = (g for g in globs if all(g.count(c) == text.count(c) for c in (COLON, HASH)))
            self._found[name] = [entry for g in fitting for entry in self._filed.get(g, ())]
        return self._found[name]


class Numbering:
    """The `#n`s of some patterns.

    Args:
        readings: Gives the globs for a pattern, in which a colon may or may not start a suffix.

    Attributes:
        heads: For a name, the `#n`s that may follow it.
        parents: For a scope, the `#n`s of what must run in it. After `**`, no scope must run it.
    """

    def __init__(self, patterns: Iterable[str], readings: Callable[[str], Sequence[str]]) -> None:
        heads, parents = [], []
        for pattern in patterns:
            for match in _NUMBER.finditer(pattern):
                head, rests = pattern[: match.start()], readings(pattern[match.end() :])
                number = None if match[1] == "*" else int(match[1])
                for glob in readings(head):
                    parent, last = re.findall(f"(?s)(.*?)([/{COLON}]?[^/{COLON}]*)$", glob)[0]
                    heads.append((glob, entry := _Numbered(head, number, rests, last)))
                    if not head.rpartition("/" if glob == head else ":")[0].endswith("**"):
                        parents.append((parent, entry))
        self.heads, self.parents = _Index(heads), _Index(parents)


class Refusal(NamedTuple):
    """A run that a pattern names, and that cannot be given. It has one of these `names`."""

    names: list[str]
    flaw: Flaw
    holds: Holds


class ScopeTally:
    """What has run so far in one run of a scope.

    Attributes:
        spellings: The scope's name, plain and then with each `#n` that a pattern may want.
        doubts: For each name, the ranges of numbers that belong to no certain place in the program.
    """

    def __init__(
        self,
        numbering: Numbering,
        spellings: Sequence[str] = ("",),
        outer: "ScopeTally | None" = None,
    ) -> None:
        self._numbering, self.spellings, self._outer = numbering, tuple(spellings), outer
        self._counts: dict[str, int] = {}
        self._doubts = collections.defaultdict[str, list[tuple[int, float, Flaw]]](list)

    def _chain(self) -> Iterator["ScopeTally"]:
        tally: ScopeTally | None = self
        while tally:
            yield tally
            tally = tally._outer

    def _spelt(self, name: str) -> list[str]:
        tail = name[len(self.spellings[0]) :]
        return [spelling + tail for spelling in self.spellings]

    def count(self, name: str, doubt: Flaw | None = None) -> list[str]:
        """Counts a run, and returns its spellings. With a `doubt`, it may be any number of runs."""
        # A shared module is counted in the scope that it is named after, whoever calls it.
        own = next(tally for tally in self._chain() if _is_inside(name, tally.spellings[0]))
        spellings, number = own._spelt(name), own._counts.get(name, 0)
        counted = [spelling for spelling in spellings if self._numbering.heads[spelling]]
        if counted:
            own._counts[name] = number + 1
            if doubt:
                own._doubts[name].append((number, math.inf, doubt))
        return spellings + [f"{spelling}{HASH}{number}" for spelling in counted]

    def inner(self, name: str, doubt: Flaw | None) -> "ScopeTally":
        return ScopeTally(self._numbering, self.count(name, doubt), self)

    def saved(self) -> tuple[Any, ...]:
        """The counts of this run and those around it, in a form that can be hashed."""
        return tuple((tally.spellings, tuple(tally._counts.items())) for tally in self._chain())

    @classmethod
    def restored(cls, numbering: Numbering, saved: Sequence[Any]) -> "ScopeTally":
        tally = None
        for spellings, counts in reversed(saved):
            tally = cls(numbering, spellings, tally)
            tally._counts.update(counts)
        return tally or cls(numbering)

    @contextlib.contextmanager
    def repeating(self, times: Any, flaw: Flaw) -> Iterator[None]:
        """What is counted in this block runs in a loop. All its steps share one place."""
        before = [(tally, dict(tally._counts)) for tally in self._chain()]
        yield
        for tally, counts in before:
            for name, count in tally._counts.items():
                if count > (start := counts.get(name, 0)):
                    is_known = isinstance(times, int) and times > 0
                    end = start + times * (count - start) if is_known else math.inf
                    tally._counts[name] = int(end) if is_known else count
                    tally._doubts[name].append((start, end, flaw))

    def branches(self, count: int) -> Iterator[int]:
        """Starts each branch with the same counts. Those that end up unequal are in doubt."""
        tallies, ends = list(self._chain()), []
        before = [tally._counts for tally in tallies]
        for index in range(count):
            for tally, counts in zip(tallies, before, strict=True):
                tally._counts = dict(counts)
            yield index
            ends.append([tally._counts for tally in tallies])
        for tally, start, *own in zip(tallies, before, *ends, strict=True):
            for name in functools.reduce(dict.__or__, own):
                if len(totals := {end.get(name, 0) for end in own}) > 1:
                    tally._counts[name] = max(totals)
                    tally._doubts[name].append((start.get(name, 0), math.inf, UNCOUNTED))

    def doubted(self) -> Iterator[tuple[str, Flaw]]:
        """The spellings, up to their `#n`, that were given out and are in doubt."""
        for name, doubts in self._doubts.items():
            for start, end, flaw in doubts:
                for spelling in self._spelt(name):
                    for entry in self._numbering.heads[spelling]:
                        every = range(start, int(min(end, self._counts[name])))
                        for n in every if entry.number is None else [entry.number]:
                            if start <= n < end:
                                yield f"{spelling}{HASH}{n}", flaw

    def refusals(self) -> Iterator[Refusal]:
        """At the end of the run, what the patterns name and did not get."""
        heads, met = self._numbering.heads, set()
        doubted = dict(self.doubted())
        for name, count in self._counts.items():
            for spelling in self._spelt(name):
                for head, number, rests, _ in heads[spelling]:
                    met.add(head)
                    start = f"{spelling}{HASH}{number}"
                    if number is not None and (start in doubted or number >= count):
                        flaw = doubted.get(start) or too_few(shown(spelling), count)
                        yield Refusal([start + rest for rest in rests], flaw, Holds.NOTHING)
        for spelling in self.spellings:
            for head, number, rests, last in self._numbering.parents[spelling]:
                is_meant = spelling or shown(last) == shown(head)  # `*` is no name for the top.
                if is_meant and head not in met and number is not None:
                    names = [f"{spelling}{last}{HASH}{number}{rest}" for rest in rests]
                    yield Refusal(names, too_few(shown(spelling + last), 0), Holds.UNKNOWN)


def _is_inside(name: str, scope: str) -> bool:
    return not scope or name.startswith((f"{scope}/", scope + COLON))
