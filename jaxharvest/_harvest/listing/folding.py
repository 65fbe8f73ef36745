"""Folds the paths of repeated layers into one, such as `layers/{0..29}/mlp`."""

import itertools
import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_FEWEST = 3  # Two rows are as easy to read as they are.


class Fold(NamedTuple):
    """Text and numbers in turn, as `re.split` gives them, and how many paths that stands for."""

    parts: tuple[str, ...]
    paths: int


def folded(rows: Mapping[str, T]) -> list[tuple[str, int, T]]:
    """Merges paths that differ only in their numbers and have equal rows, in order of the first.

    Returns each path, how many it stands for, and their row. A merged path expands to exactly
    the paths that it replaces.
    """
    folds = [(Fold(tuple(_NUMBER.split(path)), 1), row) for path, row in rows.items()]
    # Outer numbers go first, so that a layer with one expert fewer does not split the others.
    for slot in range(1, max((len(fold.parts) for fold, _ in folds), default=0), 2):
        groups: dict[Hashable, list[int]] = {}
        for i, ((parts, _), row) in enumerate(folds):
            groups.setdefault((parts[:slot], parts[slot + 1 :], row), []).append(i)
        kept = dict(enumerate(folds))
        for group in groups.values():
            if len(group) >= _FEWEST:
                kept[group[0]] = _merged([folds[i][0] for i in group], slot), folds[group[0]][1]
                for i in group[1:]:
                    del kept[i]
        folds = list(kept.values())
    return [("".join(fold.parts), fold.paths, row) for fold, row in folds]


def _merged(folds: list[Fold], slot: int) -> Fold:
    numbers = sorted(int(fold.parts[slot]) for fold in folds)
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    text = ",".join(_run([number for _, number in run]) for _, run in runs)
    parts = folds[0].parts
    return Fold((*parts[:slot], f"{{{text}}}", *parts[slot + 1 :]), sum(f.paths for f in folds))


def _run(numbers: list[int]) -> str:
    return f"{numbers[0]}..{numbers[-1]}" if len(numbers) > 2 else ",".join(map(str, numbers))
