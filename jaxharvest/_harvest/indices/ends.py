"""Decides how an index that counts from the end of the first append axis learns its length.

That axis grows until the function returns. A compiled program can be told its length afterwards
(`_interpreter/late.py`). Anything else has to look ahead (`_interpreter/lookahead.py`).
"""

from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import Any

import jax
import numpy as np

from ... import _jax
from ..._interpreter import may_be_negative
from .at import Edit, Index, Slice, Slot


def indices_in(setting: Any) -> Iterator[Index]:
    """The indices of a plant or a `select`."""
    if isinstance(setting, Edit):
        yield from (step.index for step in setting.steps)
    elif isinstance(setting, Index):
        yield setting


def may_look_ahead(plants: Iterable[Any], selects: Iterable[Any]) -> bool:
    """Whether any item counts from the end. Until a site is met, its axis is not known."""
    return any(
        _needs_length(item, selects=is_select)
        for is_select, settings in ((False, plants), (True, selects))
        for setting in settings
        for index in indices_in(setting)
        for item in (*index.items, *index.arrays)
    )


def must_look_ahead(setting: Any, axis: int, ranks: Iterable[int]) -> bool:
    """Whether a plant or a `select` needs the length of `axis`, in reaps of these ranks."""
    return any(
        _needs_length(index.by_axis(rank)[axis], selects=index is setting)
        for rank in ranks
        for index in indices_in(setting)
    )


def _needs_length(item: Any, selects: bool) -> bool:
    if isinstance(item, Slice):
        return item.counts_back
    if isinstance(item, jax.core.Tracer):
        return not _jax.is_staged() and may_be_negative(item)
    is_negative = not isinstance(item, Slot | EllipsisType) and bool((np.asarray(item) < 0).any())
    # `select` takes its type from the executions that it picks, so it has to know which they are.
    return is_negative and (selects or not _jax.is_staged())
