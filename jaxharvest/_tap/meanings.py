"""Decides what a pattern means where it could be read in two ways, from all that it has matched.

`a:max` may be an argument or a primitive, and `c#1` may be a run of `c` or a scope of that name.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

from .._runtime import Flaw
from .flaws import two_meanings, worse
from .found import ARGUMENT, COLON, HASH, Found, Holds, numbered_runs


def settled(
    found: Sequence[Found], matching: Callable[[str], list[str]], doubted: Mapping[str, Flaw]
) -> dict[int, Found]:
    """The executions that some pattern means, by index.

    Args:
        doubted: The flaws of names that start with these numbered runs.
    """
    matches = collections.defaultdict[str, dict[int, Found]](dict)
    for i, one in enumerate(found):
        for run in numbered_runs(one.name) if doubted else ():
            one = one._replace(flaw=worse(doubted.get(run), one.flaw))
        for pattern in matching(one.name):
            matches[pattern][i] = one
    kept = (pair for pattern, own in matches.items() for pair in _meant(pattern, own))
    return dict(sorted(dict(kept).items()))


def _meant(pattern: str, matches: dict[int, Found]) -> Iterator[tuple[int, Found]]:
    known = [one for one in matches.values() if one.holds > Holds.UNKNOWN]
    if not known:  # It is misspelt, so the closest names say more.
        return
    hashes = min(one.name.count(HASH) for one in known)  # A scope's own name goes first.
    is_primitive = any(ARGUMENT not in one.name for one in known)
    colons = {COLON in one.name for one in known}
    suffix = pattern.rpartition(":")[2]
    for i, one in matches.items():
        if one.name.count(HASH) != hashes or (COLON in one.name) not in colons:
            continue
        if ARGUMENT not in one.name:
            yield i, one
        elif "*" in suffix:
            if one.holds > Holds.NOTHING:
                yield i, one
        elif not is_primitive:
            yield i, one
        elif one.holds is Holds.ARRAYS:
            yield i, one._replace(name=one.name.replace(ARGUMENT, ""), flaw=two_meanings(suffix))
