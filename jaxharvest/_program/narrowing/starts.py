"""Finds what each element of an array of indices is: a number, or an element of another array.

JAX spells `x[arange(4), -1, answers]` as a gather at one array of shape (4, 3). Its columns turn
out to be 0 to 3, a constant, and four elements of `answers`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from ... import _jax
from ..._jax import Jaxpr
from ..addresses import variables
from .parts import MOST_LISTED, Traced, is_plain


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(a, 1) for a in range(len(shape))]), shape)


def _iota(*, shape: Any, dimension: int, **_: Any) -> Any:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _select(which: Any, *cases: Any) -> Any:
    which = np.clip(which.astype(int), 0, len(cases) - 1)
    return np.select([which == i for i in range(len(cases))], cases)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# These only copy elements, and all of them. So they apply to traced elements too.
_COPIES: dict[Any, Callable[..., Any]] = {
    lax.broadcast_in_dim_p: _broadcast,
    lax.concatenate_p: lambda *xs, dimension: np.concatenate(xs, dimension),
    lax.convert_element_type_p: lambda x, **_: x,
    lax.reshape_p: lambda x, *, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    lax.squeeze_p: lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    lax.stack_p: lambda *xs, axis: np.stack(xs, axis),
    lax.transpose_p: lambda x, *, permutation: x.transpose(permutation),
}
_FOLDS: dict[Any, Callable[..., Any]] = {
    **_COPIES,
    lax.add_p: np.add,
    lax.iota_p: _iota,
    lax.lt_p: np.less,
    lax.max_p: np.maximum,
    lax.min_p: np.minimum,
    lax.select_n_p: _select,
    lax.slice_p: _slice,
    lax.sub_p: np.subtract,
}


class Starts:
    """The elements of the arrays at which the gathers and dynamic slices of one jaxpr read."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        jaxpr, consts = _jax.parts(jaxpr)
        self._consts = dict(zip(jaxpr.constvars, consts, strict=True))
        self._elements: dict[Any, Any] = {}
        wanted: set[Any] = set()
        eqns = []
        for eqn in reversed(jaxpr.eqns):
            if eqn.primitive in (lax.gather_p, lax.dynamic_slice_p):
                wanted.update(variables(eqn.invars[1:]))
            elif eqn.primitive in _FOLDS and eqn.outvars[0] in wanted:
                wanted.update(variables(eqn.invars))
                eqns.append(eqn)
        for eqn in reversed(eqns):
            if all(_is_listable(v.aval) for v in (*eqn.invars, *eqn.outvars)):
                self._fold(eqn)

    def __call__(self, atom: Any) -> Any:
        """A NumPy array of integers, or of objects if some are `Traced`. None if it is too big."""
        if not _is_listable(aval := atom.aval):
            return None
        if type(atom) is Literal:
            return np.asarray(atom.val, aval.dtype)
        if atom not in self._elements:
            if _is_at_hand(const := self._consts.get(atom)):
                self._elements[atom] = np.asarray(const, aval.dtype)
            else:
                traced = [Traced(atom, at) for at in range(aval.size)]
                self._elements[atom] = np.array(traced, object).reshape(aval.shape)
        return self._elements[atom]

    def _fold(self, eqn: Any) -> None:
        operands, [out] = [self(v) for v in eqn.invars], eqn.outvars
        is_known = [x.dtype != object for x in operands]
        if all(is_known):
            result = _FOLDS[eqn.primitive](*operands, **eqn.params)
            self._elements[out] = np.asarray(result).astype(out.aval.dtype)
        elif eqn.primitive is lax.select_n_p and is_known[0] and not operands[0].any():
            self._elements[out] = operands[1]  # No index is negative, so none counts from the end.
        elif eqn.primitive in _COPIES and np.can_cast(eqn.invars[0].aval.dtype, out.aval.dtype):
            self._elements[out] = _COPIES[eqn.primitive](*operands, **eqn.params)


def _is_listable(aval: Any) -> bool:
    is_integer = is_plain(aval) and isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biu"
    return is_integer and aval.size <= MOST_LISTED


def _is_at_hand(const: Any) -> bool:
    if isinstance(const, jax.Array):
        return not isinstance(const, jax.core.Tracer) and const.is_fully_addressable
    return const is not None
