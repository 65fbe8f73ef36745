"""The options that every inversion takes."""

import dataclasses
from collections.abc import Collection, Mapping, Set
from typing import Any, Literal, TypedDict

import numpy as np

from .._base import UsageError, check_options

_ASSUMPTIONS = ("monotone", "contractive", "bijective")


class InverseKeywords(TypedDict, total=False):
    event_ndims: Any
    reduce_ildj: bool
    domain: tuple[Any, Any] | None
    assume: str | Collection[str]
    on_invalid: Literal["nan", "-inf"]


@dataclasses.dataclass(frozen=True)
class InverseOptions:
    event_ndims: Any = None
    reduce_ildj: bool = True
    domain: tuple[Any, Any] | None = None
    assume: Any = frozenset()
    on_invalid: str = "nan"


def parse(given: Mapping[str, Any], taker: str, own: Collection[str] = ()) -> InverseOptions:
    check_options(given, {*InverseKeywords.__optional_keys__, *own}, taker)
    options = InverseOptions(**given)
    if not isinstance(options.reduce_ildj, bool | np.bool_):
        raise UsageError(f"`reduce_ildj` must be True or False, not {options.reduce_ildj!r}.")
    if not isinstance(options.on_invalid, str) or options.on_invalid not in ("nan", "-inf"):
        raise UsageError(f'`on_invalid` must be "nan" or "-inf", not {options.on_invalid!r}.')
    domain = options.domain
    is_sequence = isinstance(domain, tuple | list) or getattr(domain, "ndim", 0) > 0
    if domain is not None and not (is_sequence and len(domain) == 2):
        raise UsageError(f"`domain` must be a pair `(low, high)`, not {domain!r:.60}.")
    return dataclasses.replace(options, assume=_assumptions(options.assume))


def _assumptions(given: Any) -> frozenset[str]:
    names = () if given is None else given if isinstance(given, tuple | list | Set) else [given]
    if not all(isinstance(name, str) and name in _ASSUMPTIONS for name in names):
        raise UsageError(
            f'`assume` may hold "monotone", "contractive" and "bijective", not {given!r:.60}.'
        )
    return frozenset(names)
