"""The forward and backward passes of a reversible scan, as in RevNet (arXiv 1707.04585).

The user's floats in the carry are *rebuilt*: each step of the backward pass inverts the layer, and
then pulls the cotangents back through it. Any other leaf, such as a counter or a key, is *stored*
for each step, and the compiler drops those that nothing reads.

The first step, and each `every`-th, starts from a *kept* carry instead. Its result is the true next
carry, which shows how far the rebuilt one has drifted.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._base import NonInvertibleError
from .._interpreter import chosen, filled, is_inexact, partial_vjp
from .._inverse import belatedly, coarsest, muted, solution
from .._jax import Jaxpr, Params
from .._program import equations_in, read_row, scan_like, scan_operands
from .._runtime import REVERSED
from .drift import agrees, marked, mean_size

Arrays = Sequence[Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reversal:
    """What the user asked for.

    Attributes:
        bounds: A `(low, high)` for each of their leaves in the carry.
        guards: What `ReversibleLoop.count_guards` gave for the step as they wrote it.
    """

    name: str
    every: int | None
    assume: frozenset[str]
    bounds: list[list[Any]]
    guards: int = 0

    def __repr__(self) -> str:
        return f"every {self.every}" if self.every else "from init"


class Saved(NamedTuple):
    """What the forward pass leaves. `kept` are stacked, and empty if only `init` is kept."""

    last: Arrays
    kept: Arrays
    stored: Arrays


class _State(NamedTuple):
    """The backward pass, after it has undone the steps from `step` on.

    `least` has the least mean size of each leaf since the last kept carry.
    """

    step: Any
    rebuilt: Arrays
    least: Arrays
    carry_cts: Arrays
    const_cts: Arrays
    ok: Any


@dataclasses.dataclass(frozen=True)
class ReversibleLoop:
    """A scan. `silent` is its step without sows and prints, and `rebuilds` a mask of its carry."""

    params: Params
    reversal: Reversal
    silent: Jaxpr
    rebuilds: list[bool]

    @classmethod
    def of(cls, params: Params, reversal: Reversal) -> "ReversibleLoop":
        carry = scan_operands(params, params["jaxpr"].in_avals)[1]
        # What a harvest carries comes after the user's leaves.
        rebuilds = [i < len(reversal.bounds) and is_inexact(x) for i, x in enumerate(carry)]
        return cls(params, reversal, muted(params["jaxpr"]), rebuilds)

    @property
    def _stores(self) -> list[bool]:
        return [not rebuilds for rebuilds in self.rebuilds]

    @property
    def _span(self) -> int:
        """The number of steps from one kept carry to the next."""
        length = self.params["length"]
        return min(self.reversal.every or length, length)

    def _joined(self, rebuilt: Arrays, stored: Arrays) -> list[Any]:
        return filled(self.rebuilds, rebuilt, filled(self._stores, stored, self.rebuilds))

    def count_guards(self) -> int:
        """In how many ways the step's inverse may fail at run time. Raises if there is none."""

        def invert(*args: Any) -> list[Any]:
            consts, carry, row = scan_operands(self.params, args)
            self._inverse(consts, chosen(self.rebuilds, carry), chosen(self._stores, carry), row)
            return []

        if not any(self.rebuilds):
            return 0
        eqns = equations_in(_jax.trace(invert, self.silent.in_avals))
        return sum(eqn.primitive.name == "check_under_checkify" for eqn in eqns)

    def as_edited(self) -> "ReversibleLoop":
        """Stores every carry if a plant may have taken the inverse away, as an ablation does."""
        with contextlib.suppress(NonInvertibleError):
            if self.count_guards() <= self.reversal.guards:
                return self
        return dataclasses.replace(self, rebuilds=[False] * len(self.rebuilds))

    def _inverse(self, consts: Arrays, after: Arrays, stored: Arrays, row: Arrays) -> Any:
        """The leaves that a step took to `after`, and whether they are the only ones."""
        outputs = len(self.silent.out_avals)
        step = _jax.prune(self.silent, [*self.rebuilds, *[False] * outputs][:outputs])

        def f(carry: Arrays) -> list[Any]:
            return _jax.evaluate(step, *consts, *self._joined(carry, stored), *row)

        f.__name__ = self.reversal.name
        bounds = chosen(self.rebuilds[: len(self.reversal.bounds)], self.reversal.bounds)
        options: dict[str, Any] = {"assume": self.reversal.assume}
        if any(side is not None for pair in bounds for side in pair):
            options["domain"] = tuple(map(list, zip(*bounds, strict=True)))
        types = chosen(self.rebuilds, scan_operands(self.params, step.in_avals)[1])
        return solution(f, types, after, options)

    def silently(self, *operands: Any) -> Sequence[Any]:
        return lax.scan_p.bind(*operands, **dict(self.params, jaxpr=self.silent))

    def forwards(self, operands: Arrays) -> tuple[list[Any], Saved]:
        consts, init, xs = scan_operands(self.params, operands)
        slots = -(-self.params["length"] // self._span)

        def step(state: Any, row: Arrays) -> Any:
            count, carry, kept = state
            # A slot is written until the step that starts from it. Later steps write one more.
            slot = (count + self._span - 1) // self._span
            pairs = zip(kept, chosen(self.rebuilds, carry), strict=False)
            kept = [lax.dynamic_update_index_in_dim(rows, x, slot, 0) for rows, x in pairs]
            outs = _jax.evaluate(self.params["jaxpr"], *consts, *carry, *row)
            state = count + 1, outs[: len(carry)], kept
            return state, (outs[len(carry) :], chosen(self._stores, carry))

        first = chosen(self.rebuilds, init) * (slots > 1)
        kept = [jnp.broadcast_to(jnp.asarray(x)[None], (slots + 1, *jnp.shape(x))) for x in first]
        (_, last, kept), (ys, stored) = belatedly(
            scan_like, self.params, step, (np.int32(0), list(init), kept), list(xs), lost=REVERSED
        )
        return [*last, *ys], Saved(chosen(self.rebuilds, last), kept, stored)

    def backwards(self, operands: Arrays, saved: Saved, cts: Arrays, moving: list[bool]) -> Arrays:
        """The cotangents of the `moving` operands, from those of the results. None is zero."""
        consts, init, xs = scan_operands(self.params, operands)
        floats = list(map(is_inexact, init))
        moving_consts, _, moving_xs = scan_operands(self.params, moving)
        used = [*floats, *(ct is not None for ct in cts[len(init) :])]
        layer = functools.partial(_jax.evaluate, _jax.prune(self.silent, used))
        axes = _jax.varying_axes(operands)

        def step(state: _State, rows: Any) -> Any:
            (row, stored, y_cts), count = rows, state.step - 1

            def pulled_back(before: Arrays) -> tuple[Arrays, Any]:
                args = [*consts, *self._joined(before, stored), *row]
                outs, pullback = partial_vjp(layer, args, [*moving_consts, *floats, *moving_xs])
                after = chosen(chosen(floats, self.rebuilds), outs[: sum(floats)])
                return after, scan_operands(self.params, pullback([*state.carry_cts, *y_cts]))

            def from_rebuilt() -> Any:
                before, ok = self._inverse(consts, state.rebuilt, stored, row)
                return before, pulled_back(before)[1], _jax.vary(jnp.asarray(ok), axes)

            def from_kept() -> Any:
                before = [read_row(rows, count // self._span) for rows in saved.kept]
                after, found = pulled_back(before := before or chosen(self.rebuilds, init))
                ok = self._agree(state.rebuilt, after, saved.last, state.least)
                return before, found, _jax.vary(ok, axes)

            if any(self.rebuilds) and self._span > 1:
                before, found, ok = lax.cond(count % self._span == 0, from_kept, from_rebuilt)
            else:
                before, found, ok = from_kept()
            const_cts = list(map(jnp.add, state.const_cts, chosen(moving_consts, found[0])))
            least = [
                jnp.minimum(mean_size(x), jnp.where(count % self._span == 0, np.inf, old))
                for x, old in zip(before, state.least, strict=True)
            ]
            carry_cts = chosen(floats, found[1])
            return _State(count, before, least, carry_cts, const_cts, state.ok & ok), found[2]

        carry_cts = [
            jnp.zeros_like(x) if ct is None else ct for x, ct in zip(init, cts, strict=False)
        ]
        start = _State(
            np.int32(self.params["length"]),
            saved.last,
            list(map(mean_size, saved.last)),
            chosen(floats, carry_cts),
            list(map(jnp.zeros_like, chosen(moving_consts, consts))),
            _jax.vary(jnp.array(True), axes),
        )
        rows = list(xs), saved.stored, [ct for ct in cts[len(init) :] if ct is not None]
        end, xs_cts = scan_like(self.params, step, start, rows, backwards=True)
        found = [
            *filled(moving_consts, end.const_cts, [None] * len(consts)),
            *filled(floats, end.carry_cts, [None] * len(init)),
            *xs_cts,
        ]
        ok = lax.pmin(end.ok.astype(np.int32), tuple(axes)) > 0 if axes else end.ok
        _jax.check_under_checkify(
            ok,
            "`reversible_scan` could not rebuild a carry to within rounding. Pass `every=k`, or a "
            "smaller k, to keep each k-th one.",
        )
        return marked(ok, found)

    def _agree(self, rebuilt: Arrays, true: Arrays, last: Arrays, least: Arrays) -> Any:
        ok, eqns = jnp.array(True), _jax.parts(self.silent)[0].eqns
        for leaves in zip(*lax.stop_gradient((rebuilt, true, last, least)), strict=True):
            ok &= agrees(*leaves, coarsest(eqns, leaves[0].dtype), self._span)
        return ok
