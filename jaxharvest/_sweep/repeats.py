"""Multiplies a row by a matrix once, if it is the same in consecutive runs of a batch.

Much of what a run computes is not changed by its patch: the earlier positions of a causal model,
the other examples, or a part of the prompt that the patch's source shares. That is seen while the
program runs, by comparing bits. So it holds however a model writes its mask, and cannot be wrong.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from .. import _jax
from .._jax import Jaxpr
from .._program import Scan, as_call, bodies_of, higher_order, with_equations
from .traffic import depth_of

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_SHARES = np.arange(1, 4) / 5  # Of the rows. A product is compiled for each, and for all rows.
_NARROWEST = 256  # With a narrower matrix, moving a row costs as much as multiplying it.
_GLANCE = 16  # How many numbers of each row are compared, to see if comparing all can pay.
# Multiplications in one batch, and in the whole sweep, that pay for the comparing and compiling.
_FEWEST_IN_A_BATCH, _FEWEST_IN_ALL = 2**24, 2**35


def skipping_repeats(jaxpr: Jaxpr, runs: int) -> Jaxpr:
    """The same program, whose large matrix products skip repeated rows under a `vmap`."""

    def edited(eqn: Any) -> Any:
        if bodies := bodies_of(eqn):
            how: Any = higher_order(eqn.primitive)
            steps = eqn.params["length"] if isinstance(how, Scan) else 1
            return how.with_bodies(eqn, [skipping_repeats(b.jaxpr, runs * steps) for b in bodies])
        if eqn.primitive is not lax.dot_general_p or not _is_worth_it(eqn, runs):
            return eqn
        product = custom_vmap(functools.partial(_product, eqn.params))
        product.def_vmap(functools.partial(_batched, eqn.params))
        avals = [var.aval for var in eqn.invars]
        return as_call(eqn, _jax.trace(lambda *args: [product(*args)], avals))

    inner = _jax.parts(jaxpr)[0]
    return with_equations(jaxpr, list(map(edited, inner.eqns)), inner.outvars)


def _is_worth_it(eqn: Any, runs: int) -> bool:
    """Also requires one device, since rows would have to move between devices."""
    _, (paired, _) = eqn.params["dimension_numbers"]
    avals, depth = [var.aval for var in eqn.invars], depth_of(eqn)
    return (
        not paired
        and depth >= _NARROWEST
        and runs * depth * eqn.outvars[0].aval.size >= _FEWEST_IN_ALL
        and all(a.sharding.mesh.empty and a.dtype.name in _FLOATS for a in avals)
    )


def _product(params: Any, a: Any, b: Any) -> Any:
    return lax.dot_general_p.bind(a, b, **params)


def _batched(params: Any, runs: int, is_batched: list[bool], a: Any, b: Any) -> tuple[Any, bool]:
    plain = jax.vmap(functools.partial(_product, params), [0 if x else None for x in is_batched])
    side = is_batched.index(True)
    x, matrix = (a, b)[side], (a, b)[1 - side]
    depth = math.prod(x.shape[1 + axis] for axis in params["dimension_numbers"][0][side])
    width = matrix.size // depth
    if all(is_batched) or width < _NARROWEST or x.size * width < _FEWEST_IN_A_BATCH:
        return plain(a, b), True

    # On an accelerator, the host would have to wait for each comparison.
    @custom_vmap
    def skipping(a: Any, b: Any) -> Any:
        on_cpu = functools.partial(_distinct, params, side)
        return lax.platform_dependent(a, b, cpu=on_cpu, default=plain)

    @skipping.def_vmap
    def _(size: int, outer: list[bool], *args: Any) -> tuple[Any, bool]:
        """A `vmap` of the whole sweep would compute the product of every size."""
        return jax.vmap(plain, [0 if x else None for x in outer])(*args), True

    return skipping(a, b), True


def _distinct(params: Any, side: int, *operands: Any) -> Any:
    """The product for each run. The operand on this `side` has an axis of runs in front."""
    summed = params["dimension_numbers"][0]
    x, matrix = operands[side], operands[1 - side]
    kept = x.ndim - len(summed[side])
    x = jnp.moveaxis(x, [1 + axis for axis in summed[side]], range(kept, x.ndim))
    rows = x.reshape(-1, *x.shape[kept:])
    numbers = (tuple(range(1, rows.ndim)), summed[1 - side]), ((), ())
    product = functools.partial(_product, dict(params, dimension_numbers=numbers))

    bits = x.reshape(len(x), -1, rows[0].size).view(f"uint{8 * x.dtype.itemsize}")
    sizes = np.ceil(_SHARES * len(rows)).astype(np.int32)
    all_new = np.int32(len(rows)), *[np.zeros(len(rows), np.int32)] * 2
    may_pay = _are_new(bits[..., :_GLANCE]).sum() <= sizes[-1]
    count, new, places = lax.cond(may_pay, lambda: _repeats(bits), lambda: all_new)

    def of_first(size: int | None) -> Any:
        if size is None:
            return product(rows, matrix)
        return _take(product(_take(rows, new[:size]), matrix), places)

    branches = [functools.partial(of_first, size) for size in [*sizes.tolist(), None]]
    out = lax.switch((count > sizes).sum(), branches)
    out = out.reshape(*x.shape[:kept], *out.shape[1:])
    return jnp.moveaxis(out, range(1, kept), range(1 - kept, 0)) if side else out


def _are_new(bits: Any) -> Any:
    """For each run and row, whether it differs from that row of the run before."""
    differ = (bits[1:] ^ bits[:-1]).max(2) != 0
    return jnp.pad(differ, [(1, 0), (0, 0)], constant_values=True)


def _repeats(bits: Any) -> tuple[Any, Any, Any]:
    """How many rows are new, their indices, and for each row the place of its like among those."""
    is_new = _are_new(bits)
    new = jnp.argsort(~is_new.ravel(), dtype=np.int32)
    places = jnp.argsort(new, dtype=np.int32).reshape(is_new.shape)
    return is_new.sum(dtype=np.int32), new, lax.cummax(jnp.where(is_new, places, 0)).ravel()


def _take(rows: Any, indices: Any) -> Any:
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
