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
from .._program import as_call, bodies_of, higher_order, with_equations

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_SHARES = np.array([2, 3, 4, 5, 6, 8]) / 8  # Of the rows. A product is compiled for each.
_NARROWEST = 256  # With a narrower matrix, moving a row costs as much as multiplying it.
_FEWEST_PRODUCTS = 2**24  # Of two numbers. Below that, the comparison costs more than it saves.


def skipping_repeats(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, whose matrix products skip repeated rows under a `vmap`."""

    def edited(eqn: Any) -> Any:
        if bodies := bodies_of(eqn):
            how: Any = higher_order(eqn.primitive)
            return how.with_bodies(eqn, [skipping_repeats(body.jaxpr) for body in bodies])
        avals = [var.aval for var in eqn.invars]
        if eqn.primitive is not lax.dot_general_p or not _is_worth_it(eqn):
            return eqn
        product = custom_vmap(functools.partial(_product, eqn.params))
        product.def_vmap(functools.partial(_batched, eqn.params))
        return as_call(eqn, _jax.trace(lambda *args: [product(*args)], avals))

    inner = _jax.parts(jaxpr)[0]
    return with_equations(jaxpr, list(map(edited, inner.eqns)), inner.outvars)


def _is_worth_it(eqn: Any) -> bool:
    """Also requires one device, since rows would have to move between devices."""
    (summed, _), (paired, _) = eqn.params["dimension_numbers"]
    avals = [var.aval for var in eqn.invars]
    depth = math.prod(avals[0].shape[axis] for axis in summed)
    return (
        not paired
        and depth >= _NARROWEST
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
    if all(is_batched) or width < _NARROWEST or x.size * width < _FEWEST_PRODUCTS:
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
    is_new = jnp.pad((bits[1:] != bits[:-1]).any(2), [(1, 0), (0, 0)], constant_values=True)
    counts = jnp.cumsum(is_new.ravel(), dtype=np.int32)
    # Where each row's product is among those of the new rows, and where each new row is.
    places = lax.cummax(jnp.where(is_new, counts.reshape(is_new.shape) - 1, 0)).ravel()
    (new,) = jnp.nonzero(is_new.ravel(), size=len(rows))

    def of_first(size: int) -> Any:
        if size == len(rows):
            return product(rows, matrix)
        return _take(product(_take(rows, new[:size]), matrix), places)

    sizes = np.unique(np.ceil(_SHARES * len(rows)).astype(np.int32))
    branches = [functools.partial(of_first, size) for size in sizes.tolist()]
    out = lax.switch((counts[-1] > sizes).sum(), branches)
    out = out.reshape(*x.shape[:kept], *out.shape[1:])
    return jnp.moveaxis(out, range(1, kept), range(1 - kept, 0)) if side else out


def _take(rows: Any, indices: Any) -> Any:
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
