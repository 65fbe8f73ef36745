"""`reap_grads`: the forward pass is a harvest with probes, and the backward pass collects them."""

import contextlib
import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._base import UsageError, checked_loss, is_jax_array, like, partition, transformation
from .._frameworks import Loan, mask_of, sharing_updates, watched, with_mask
from .._interpreter import (
    Claim,
    Context,
    Frame,
    Handler,
    Outermost,
    Policy,
    filled,
    interpret,
    is_inexact,
    on_mesh,
)
from .._jax import Aval, Params
from .._runtime import GateLevel, Layout, Name, gate
from .buffer import Buffer, GradientBufferStore
from .indices.at import at
from .indices.resolve import resolve
from .ledger import Ledger, nested
from .options import Options, OptionsDict, parse
from .probe import gradient_p
from .reaper import out_of_range_as_nan
from .record import Record
from .stores import WindowStore, assemble, zeros


@transformation("jh.reap_grads(f)(x)")
def reap_grads(
    f: Callable[..., Any],
    /,
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    **options: Unpack[OptionsDict],
) -> Callable[..., tuple[Any, ...]]:
    """Turns a loss into a function that returns `(loss, reaps, grads)`, from one backward pass.

    `grads` holds d loss / d value along all paths, laid out as `reaps` is. `select` and `reduce`
    apply to each gradient as they do to its value. Leaves that are not floats get `float0`.

    >>> def loss(x):
    ...     return jax.lax.fori_loop(0, 3, lambda _, h: jh.sow(2 * h, "h", mode="append"), x)
    >>> _, reaps, grads = jh.reap_grads(loss)(1.0)
    >>> print(reaps["h"], grads["h"])
    [2. 4. 8.] [4. 2. 1.]

    Args:
        f: A function that returns a real scalar.
        argnums: As for `jax.grad`. If given, these arguments' gradients are a fourth result.
        has_aux: Whether `f` returns `(loss, aux)`, which is then the first result.
        **options: Those of `reap`.
    """
    parsed = parse(options, "reap_grads", own=("argnums", "has_aux"))
    single = hasattr(argnums, "__index__")
    listed: Any = [argnums] if single else [] if argnums is None else argnums
    try:
        numbers = [operator.index(i) for i in listed]
    except TypeError:
        raise UsageError(f"`argnums` must be an int or several, but got {argnums!r}.") from None

    def wrapper(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        positions = _positions(numbers, args)

        loan, originals = Loan(f, args, kwargs), [args[i] for i in positions]

        def call(moving: Sequence[Any]) -> Any:
            masked = map(with_mask, moving, map(mask_of, originals))
            given = dict(zip(positions, masked, strict=True))
            with sharing_updates(originals, moving):
                return f(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)

        def loss(*moving: Any) -> tuple[Any, Any]:
            out, updates = loan.call(lambda: call(moving))
            value, aux = checked_loss(out, has_aux, "reap_grads")
            return value, (aux, updates)

        (value, (aux, updates)), reaps, grads, arg_grads = _Passes(parsed).run(
            loss, originals, loan.holds
        )
        loan.repay(updates)
        result = ((value, aux) if has_aux else value, nested(reaps), nested(grads))
        if argnums is None:
            return result
        return (*result, arg_grads[0] if single else tuple(arg_grads))

    return like(f, watched(wrapper))


def _positions(numbers: Sequence[int], args: Sequence[Any]) -> list[int]:
    if not all(-len(args) <= i < len(args) for i in numbers):
        raise UsageError(
            f"`argnums` is {numbers}, but the call has {len(args)} positional arguments."
        )
    positions = [i % len(args) for i in numbers]
    if len(set(positions)) < len(positions):
        raise UsageError(f"`argnums` names an argument twice: {numbers}.")
    for i in positions:
        for path, leaf in jax.tree.leaves_with_path(args[i]):
            if not jax.extend.core.valid_jaxtype(leaf) or not is_inexact(leaf):
                raise UsageError(
                    f"Argument {i} is in `argnums`, so it must hold only floats, but it holds "
                    f"{leaf!r:.60}{' at ' * bool(path)}{jax.tree_util.keystr(path)}. Pass the "
                    "floats as an argument of their own: `nnx.split(model, nnx.Param, ...)` and "
                    "`eqx.partition(model, eqx.is_inexact_array)` take them out of a model."
                )
    return positions


def _token(seed: Any, layout: Layout, varying: frozenset[Hashable]) -> Any:
    return zeros(layout.lanes, (), jax.typeof(seed), varying) + seed


@dataclasses.dataclass(frozen=True)
class _GradientCollector(Handler):
    """Writes each probe's gradient to the place where its value was reaped."""

    policy = Policy(stateless=False)

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is not gradient_p:
            return None
        name, _ = params["label"]
        return Claim(name, f"The gradient of site {name.path!r}")

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        (name, signature), (hit, *rest) = params["label"], args
        views, store = frame.consts[name]
        steps, grads = rest[: signature.depth or 0], rest[signature.depth or 0 :]
        floats = [is_inexact(aval) for aval in signature.avals]
        others = [
            None if f else jnp.zeros(a.shape, a.dtype)
            for a, f in zip(signature.avals, floats, strict=True)
        ]
        leaves = filled(floats, grads, others)
        frame.cells[name] = store.write(frame.cells[name], views[signature], leaves, hit, steps)
        return []


class _Passes:
    """The forward and backward passes of one call. The forward one gives the stores' shapes."""

    def __init__(self, options: Options) -> None:
        self._outer = gate.value
        # While any tag is open, the hooks keep a `vmap` around probes as the lanes see it.
        self._gate = self._outer.opened(_GradientCollector, GateLevel.READ)
        with gate(self._gate):
            self._ledger = Ledger(options)
        self._frame = Frame(Context(_GradientCollector()))
        self._reaps: dict[Name, Any] = {}
        self._in_range: dict[Name, list[Any]] = {}

    def run(
        self, loss: Callable[..., Any], args: Sequence[Any], is_model: Callable[[Any], bool]
    ) -> tuple[Any, Any, Any, Any]:
        """Returns `(loss, aux)`, the reaps, their gradients, and those of `args`."""
        ledger, rebuilds = self._ledger, []

        def forward(seed: Any, *args: Any) -> Any:
            ledger.token = functools.partial(_token, seed)
            value, aux = ledger.run(lambda: loss(*args))
            tokens = [cell.token for cell in ledger.frame.cells.values()]
            arrays, rebuild = partition(aux, is_jax_array, is_model)
            rebuilds.append(rebuild)
            reaps = OrderedDict(ledger.reaped())
            records = ledger.records.items()
            in_range = OrderedDict((name, r.reaper.in_range) for name, r in records if r.reaper)
            ledger.forget_values()
            return (value, tokens), (arrays, reaps, in_range)

        def both() -> Any:
            outs, pullback, (aux, self._reaps, self._in_range) = jax.vjp(
                forward, np.float32(0), *args, has_aux=True
            )
            with ledger.like_sites():
                ones = jax.tree.map(lambda x: ad.zeros_like_aval(jax.typeof(x)) + 1, outs)
            return outs[0], aux, pullback(ones)[1:]

        with gate(self._gate):
            value, arrays, arg_grads = interpret(self._frame, both, self._prepare)
        aux = rebuilds[0](arrays)
        with ledger.like_sites():
            grads = {name: self._gradient(ledger.records[name]) for name in self._reaps}
        return (value, aux), self._reaps, grads, arg_grads

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, equation: Outermost) -> Iterator[None]:
        with gate(self._outer), self._ledger.like_sites():
            for name in equation.survey:
                if isinstance(name, Name) and name not in frame.cells:
                    with on_mesh(frame.mesh):
                        self._open(self._ledger.records[name])
            yield

    def _open(self, record: Record) -> None:
        reaper, reaped = record.reaper, self._reaps[record.site.name]
        assert reaper is not None
        layout, view = record.site.layout(reaper.use, complete=True), reaper.view
        store: Any
        if reaper.is_buffered:
            values = [jnp.zeros_like(x) for x in jax.tree.leaves(reaped.values)]
            store, cell = GradientBufferStore(), (values, reaped.steps)
        else:
            address = view.addresses[0] if view.addresses else resolve(at[...], layout, ())
            pads = isinstance(reaper.store, WindowStore) and reaper.store.pads_with_nan
            store = WindowStore(address if layout.append else None, None, pads)
            cell = store.empty(layout, view)
        self._frame.consts[record.site.name] = (OrderedDict(reaper.views), store)
        self._frame.cells[record.site.name] = cell

    def _gradient(self, record: Record) -> Any:
        reaper, reaped = record.reaper, self._reaps[record.site.name]
        assert reaper is not None
        if record.site.name not in self._frame.cells:
            self._open(record)
        cell = self._frame.cells[record.site.name]
        layout = record.site.layout(reaper.use, complete=True)
        leaves = cell[0] if reaper.is_buffered else assemble(cell, reaper.view, layout)
        leaves = out_of_range_as_nan(
            self._in_range[record.site.name], leaves, jax.tree.leaves(reaped)
        )
        floats = [is_inexact(aval) for aval in reaper.use.info.avals]
        if reaper.reduce is not None:
            leafwise = reaper.tree == record.site.sown.tree and any(floats)
            pairs = zip(floats, leaves, strict=False)
            floats = (
                [f or is_inexact(x) for f, x in pairs] if leafwise else [any(floats)] * len(leaves)
            )
        leaves = [
            x if f else np.zeros(x.shape, jax.dtypes.float0)
            for x, f in zip(leaves, floats, strict=True)
        ]
        values = jax.tree.unflatten(reaper.tree, leaves)
        return Buffer(values, reaped.count, reaped.steps) if reaper.is_buffered else values
