"""The options that every harvest takes, checked when the function is wrapped."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from .._base import UsageError, check_options
from .._runtime import DEFAULT_TAG, Table, checked_tag
from .indices.at import Index

Filter = str | Iterable[str] | Callable[[str], bool] | None


class OptionsDict(TypedDict, total=False):
    tag: Hashable
    exclusive: bool
    allowlist: Filter
    blocklist: Filter
    missing: Literal["raise", "ignore"]
    select: Index | Mapping[str, Any] | None
    reduce: Callable[[Any], Any] | Mapping[str, Any] | None
    capacity: int | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Options:
    """`select`, `reduce` and `capacity` are each a table, or one setting for all sites."""

    tag: Hashable
    exclusive: bool
    allowlist: Table | Callable[[str], bool] | None
    blocklist: Table | Callable[[str], bool] | None
    ignore_missing: bool
    select: Any
    reduce: Any
    capacity: Any


def parse(options: Mapping[str, Any], taker: str, own: Iterable[str] = ()) -> Options:
    """`own` are the taker's other keywords, which a misspelt one may have meant."""
    check_options(options, {*OptionsDict.__optional_keys__, *own}, taker)
    missing, exclusive = options.get("missing", "raise"), options.get("exclusive", False)
    if missing not in ("raise", "ignore"):
        raise UsageError(f"`missing` must be 'raise' or 'ignore', but got {missing!r}.")
    if exclusive not in (True, False):
        raise UsageError(f"`exclusive` must be True or False, but got {exclusive!r}.")
    return Options(
        tag=checked_tag(options.get("tag", DEFAULT_TAG)),
        exclusive=bool(exclusive),
        allowlist=_filter(options.get("allowlist"), "`allowlist`"),
        blocklist=_filter(options.get("blocklist"), "`blocklist`"),
        ignore_missing=missing == "ignore",
        select=_per_site(options.get("select"), "`select`", _selection),
        reduce=_per_site(options.get("reduce"), "`reduce`", _reducer),
        capacity=_per_site(options.get("capacity"), "`capacity`", _capacity),
    )


def _filter(value: Any, what: str) -> Table | Callable[[str], bool] | None:
    if value is None or callable(value):
        return value
    if not isinstance(value, Iterable):
        raise UsageError(
            f"{what} must be a pattern, several, or a predicate on the path, but got {value!r}."
        )
    patterns = [value] if isinstance(value, str | bytes) else value
    return Table({p if isinstance(p, Hashable) else tuple(p): True for p in patterns}, what)


def _per_site(value: Any, what: str, check: Callable[[Any], Any]) -> Any:
    def checked(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: checked(entry) for key, entry in value.items()}
        return None if value is None else check(value)

    return Table(checked(value), what) if isinstance(value, Mapping) else checked(value)


def _selection(value: Any) -> Index:
    if not isinstance(value, Index) or value.earlier:
        raise UsageError(
            f"`select` takes `{{pattern: jh.at[index]}}`, with nothing after the index, "
            f"but got {value!r:.80}."
        )
    return value


def _reducer(value: Any) -> Callable[[Any], Any]:
    if not callable(value):
        raise UsageError(
            f"`reduce` takes a function, or `{{pattern: function}}`, but got {value!r:.60}."
        )
    return value


def _capacity(value: Any) -> int:
    try:
        if not isinstance(value, bool) and (size := operator.index(value)) >= 0:
            return size
    except TypeError:
        pass
    raise UsageError(
        f"`capacity` takes a number of rows that is known before the program runs, or "
        f"`{{pattern: number}}`, but got {value!r:.60}."
    )
