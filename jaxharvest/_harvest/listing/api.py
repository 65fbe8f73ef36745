"""Traces a function under a lenient reap, and describes each site that it meets."""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, Unpack

import jax

from ..._base import (
    SignatureError,
    UsageError,
    is_installed,
    is_numpy_array,
    like,
    partition,
    transformation,
)
from ..._frameworks import Loan
from ..._runtime import Layout, describe
from ..buffer import Buffer, flattened_axes
from ..indices.address import Block
from ..ledger import Ledger
from ..options import OptionsDict, parse
from ..record import Record
from .display import Row, as_html, as_text

P = ParamSpec("P")


@dataclasses.dataclass(frozen=True)
class Site:
    """What `reap` would return for one name, with the same options.

    >>> site = jh.sites(lambda x: jh.sow(x, "x", mode="append"))(jnp.ones(3))["x"]
    >>> site.spec.shape, site.axes, site.nbytes
    ((1, 3), ('append',), 12)

    Attributes:
        spec: A pytree of `jax.ShapeDtypeStruct`, as reaped. None if the executions are unlike, or
            their number depends on data and there is no `capacity`.
        axes: For each leading axis, `"vmap"`, `"device"` or `"append"`.
        mode: The mode it is sown in.
        nbytes: The size of `spec`, or None.
        source: `"file:line"` of its first sow.
    """

    spec: Any
    axes: tuple[str, ...]
    mode: str
    nbytes: Any
    source: str
    _shapes: tuple[str, ...] = dataclasses.field(default=(), repr=False)


class Sites(dict[str, Site]):
    """A dict from paths to sites, in program order, that prints as a table or a tree."""

    def _rows(self) -> dict[str, Row]:
        return {path: _row(site) for path, site in self.items()}

    def __repr__(self) -> str:
        return as_text(self._rows())

    def _repr_html_(self) -> str:
        return as_html(self._rows())


def _row(site: Site) -> Row:
    size = f"{site.nbytes:,}" if isinstance(site.nbytes, int) else str(site.nbytes or "?")
    # A library's path is long.
    source = os.path.basename(site.source) if is_installed(site.source) else site.source
    return Row(site.mode, site._shapes, ", ".join(site.axes), size, source)


@transformation("jh.sites(f)(x)")
def sites(
    f: Callable[P, Any],
    /,
    pattern: str | Collection[str] | None = None,
    **options: Unpack[OptionsDict],
) -> Callable[P, dict[str, Site]]:
    """Turns `f` into a function that lists its sites, as `{path: Site}` in program order.

    It traces `f` as `jax.eval_shape` does and computes nothing, so the arguments may be
    `jax.ShapeDtypeStruct`s, with symbolic dimensions too. The result prints as a table, in which
    repeated layers share a row. In a notebook it is a tree that opens and closes.

    >>> def f(xs):
    ...     return jax.vmap(lambda x: jh.sow(x @ x, "energy"))(xs)
    >>> site = jh.sites(f)(jax.ShapeDtypeStruct((8, 100), jnp.float32))["energy"]
    >>> site.spec.shape, site.axes
    ((8,), ('vmap',))

    Args:
        f: The function. For a model without sows, pass `jh.tap(model)`.
        pattern: Lists only the sites that match it, or one of several, as `allowlist` does.
        **options: Those of `reap`.
    """
    if pattern is not None:
        options = {**options, "allowlist": _checked(pattern, options)}
    parsed = parse(options, "sites")

    def wrapper(*args: Any, **kwargs: Any) -> Sites:
        loan = Loan(f, args, kwargs)
        arrays, rebuild = partition((args, kwargs), _is_array)
        ledger = Ledger(parsed, lenient=True)

        def reap(arrays: list[Any]) -> Any:
            args, kwargs = rebuild(arrays)
            loan.call(lambda: ledger.run(lambda: f(*args, **kwargs), (args, kwargs)))
            values = collections.OrderedDict(ledger.reaped())
            described.update((r.site.name, _describe(r, values)) for r in ledger.records.values())
            ledger.forget()
            return values

        described: dict[Any, Site] = {}
        specs = jax.eval_shape(reap, arrays)
        return Sites(
            (name.path, _with_spec(site, specs[name]) if name in specs else site)
            for name, site in described.items()
        )

    return like(f, wrapper)


def _checked(pattern: Any, options: OptionsDict) -> Any:
    several = isinstance(pattern, list | tuple | set | frozenset)
    if not all(isinstance(p, str) for p in (pattern if several else [pattern])):
        raise SignatureError(
            f"`sites` takes a pattern after the function, but got {pattern!r:.60}. The arguments "
            "of the function come in a second call: `jh.sites(f)(x)`."
        )
    if options.get("allowlist") is not None:
        raise UsageError("`sites` got both a pattern and an `allowlist`, which do the same job.")
    return pattern


def _is_array(x: Any) -> bool:
    return is_numpy_array(x) or isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def _describe(record: Record, values: dict[Any, Any]) -> Site:
    uses = list(record.site.uses)
    layout = record.site.layout(uses[0], complete=True)
    axes = [*(lane.kind for lane in layout.lanes), *["append"] * len(layout.append)]
    if record.site.name not in values:
        return Site(
            None, tuple(axes), record.site.sown.mode, None, record.site.sown.source, _groups(record)
        )
    assert record.reaper is not None
    if record.reaper.is_buffered:
        axes = axes[: len(axes) - flattened_axes(layout.append) + 1]
    elif addresses := record.reaper.view.addresses:
        address = addresses[0]
        indexed = [axes[axis] for axis, i in address.arrays.items() if axis < len(axes) and i.ndim]
        kept = filter(address.is_leading, address.dims)
        axes = [indexed[-1] if isinstance(dim, Block) else axes[dim] for dim in kept]
    return Site(None, tuple(axes), record.site.sown.mode, None, record.site.sown.source)


def _groups(record: Record) -> tuple[str, ...]:
    """For a site that has no one shape, each shape that it has, and how often."""
    by_kind = collections.defaultdict(list)
    for group, rows in record.site.extent.groups.items():
        append = (rows, *group.inner) if record.site.sown.mode == "append" else ()
        by_kind[group.kind].append(Layout((), (*group.lanes, *append), complete=True))
    shapes = (
        "refused"
        if (flaw := use.info.sown.flaw) and flaw.allows == "nothing"
        else f"{layout.describe() + ' of ' if layout.shape else ''}{describe(*use.info.types)}"
        for use in record.site.uses
        for layout in by_kind[use.info.kind]
    )
    return tuple(dict.fromkeys(shapes))


def _with_spec(site: Site, spec: Any) -> Site:
    nbytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(spec))
    leaves, tree = jax.tree.flatten(spec.values if isinstance(spec, Buffer) else spec)
    shape = f"{'Buffer of ' * isinstance(spec, Buffer)}{describe(tree, leaves)}"
    return dataclasses.replace(site, spec=spec, nbytes=nbytes, _shapes=(shape,))
