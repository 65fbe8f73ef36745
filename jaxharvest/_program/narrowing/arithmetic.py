"""Rules for primitives that treat some axes independently, as an einsum treats its free axes.

Such a primitive is described by the axis of the result that each axis of an operand *follows*:
element `i` along the one needs only element `i` along the other. An axis that follows None, such
as one that is summed over, is needed whole. For `ij,jk->ik` that is `[(0, None), (None, 1)]`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import primitives

from ..evaluation import bind
from .emitter import Emitter, EquationPlan, ValuePart, unchanged
from .parts import Need, flattened, join, renumbered, shape_of, size_of, whole

Follows = Sequence[Sequence[int | None]]


class Alignment(NamedTuple):
    """How the axes of an equation's operands correspond to those of its results.

    Attributes:
        free: Further axes of the results that can be narrowed, by the parameter `shape`.
        work: The arithmetic for each element of the result.
    """

    follows: Follows
    free: Iterable[int] = ()
    work: int = 1


def alignment_of(eqn: Any) -> Alignment | None:
    return _ALIGNMENTS[eqn.primitive](eqn) if eqn.primitive in _ALIGNMENTS else None


def along(
    eqn: Any, needs: Sequence[Need], follows: Follows, free: Iterable[int] = (), work: int = 1
) -> EquationPlan:
    """Runs the same primitive on parts of its operands."""
    aval = eqn.outvars[0].aval
    if whole(aval) in needs:
        return unchanged(eqn, work * aval.size)
    narrowed = {*free, *(axis for axes in follows for axis in axes)}
    need = flattened(
        join(needs, whole(aval)),
        aval,
        keep=lambda axis, rows: all(rows in axes for axes in follows if axis in axes),
    )
    part = tuple(need[a] if a in narrowed else range(n) for a, n in enumerate(aval.shape))
    reads = []
    for operand, axes in zip(eqn.invars, follows, strict=True):
        sized = zip(axes, operand.aval.shape, strict=True)
        reads.append(renumbered(tuple(range(n) if a is None else part[a] for a, n in sized), axes))
    params = dict(eqn.params, shape=shape_of(part)) if "shape" in eqn.params else eqn.params

    def emit(emitter: Emitter, *operands: ValuePart) -> list[ValuePart]:
        outs = bind(eqn.primitive, params, list(map(emitter.take, operands, reads)))
        return [ValuePart(out, part) for out in outs]

    return EquationPlan(reads, emit, work * size_of(part))


def _same(eqn: Any, but: Iterable[int] = ()) -> Follows:
    """Each axis follows the same axis of the result, unless it is broadcast or among `but`."""
    shape, mixed = eqn.outvars[0].aval.shape, set(but)
    return [
        [None if a in mixed or n != shape[a] else a for a, n in enumerate(v.aval.shape)]
        for v in eqn.invars
    ]


def _numbered(ndim: int, axes: Iterable[int]) -> list[int | None]:
    """These axes follow the result's, in this order."""
    number = {axis: n for n, axis in enumerate(axes)}
    return [number.get(axis) for axis in range(ndim)]


def _others(ndim: int, *axes: int) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def _mixing(axes: Callable[..., Iterable[int]]) -> Callable[[Any], Alignment]:
    """The rule of a primitive that is elementwise but along `axes(**params)`."""
    return lambda eqn: Alignment(_same(eqn, axes(**eqn.params)))


def _reduce(eqn: Any) -> Alignment:
    x, axes = eqn.invars[0].aval, eqn.params["axes"]
    follows = _numbered(x.ndim, _others(x.ndim, *axes))
    return Alignment([follows], work=math.prod(x.shape[axis] for axis in axes))


def _dot_general(eqn: Any) -> Alignment:
    (x_summed, y_summed), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    x, y = (v.aval for v in eqn.invars)
    x_free, y_free = _others(x.ndim, *x_summed, *x_batch), _others(y.ndim, *y_summed, *y_batch)
    follows = [
        _numbered(x.ndim, [*x_batch, *x_free]),
        _numbered(y.ndim, [*y_batch, *[-1] * len(x_free), *y_free]),
    ]
    return Alignment(follows, work=2 * math.prod(x.shape[axis] for axis in x_summed))


def _convolution(eqn: Any) -> Alignment:
    x_spec, kernel_spec, out_spec = eqn.params["dimension_numbers"]
    x, kernel = (v.aval for v in eqn.invars)
    follows: list[list[int | None]] = [[None] * x.ndim, [None] * kernel.ndim]
    if eqn.params["batch_group_count"] == 1:
        follows[0][x_spec[0]] = out_spec[0]
        if eqn.params["feature_group_count"] == 1:
            follows[1][kernel_spec[0]] = out_spec[1]
    return Alignment(follows, work=2 * kernel.size // kernel.shape[kernel_spec[0]])


def _transpose(eqn: Any) -> Alignment:
    order = eqn.params["permutation"]
    return Alignment([_numbered(len(order), order)], work=0)


def _broadcast(eqn: Any) -> Alignment:
    shape, axes = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    sizes = eqn.invars[0].aval.shape
    follows = [axis if n == shape[axis] else None for n, axis in zip(sizes, axes, strict=True)]
    return Alignment([follows], free=range(len(shape)), work=0)


def _iota(eqn: Any) -> Alignment:
    return Alignment([], _others(len(eqn.params["shape"]), eqn.params["dimension"]), 0)


def _scatter(eqn: Any) -> Alignment:
    """An axis is independent if each update spans it, or if it is a batch of scatters."""
    (x, indices, updates), numbers = (v.aval for v in eqn.invars), eqn.params["dimension_numbers"]
    spanned = _others(x.ndim, *numbers.inserted_window_dims, *numbers.operand_batching_dims)
    of_updates = {
        u: axis
        for u, axis in zip(numbers.update_window_dims, spanned, strict=True)
        if updates.shape[u] == x.shape[axis] and axis not in numbers.scatter_dims_to_operand_dims
    }
    of_indices = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    scattered = _others(updates.ndim, *numbers.update_window_dims)
    of_updates.update((scattered[i], axis) for i, axis in of_indices.items())
    follows = [
        [axis if axis in of_updates.values() else None for axis in range(x.ndim)],
        [of_indices.get(axis) for axis in range(indices.ndim)],
        [of_updates.get(axis) for axis in range(updates.ndim)],
    ]
    return Alignment(follows)


def _update_slice(eqn: Any) -> Alignment:
    x, update = (v.aval.shape for v in eqn.invars[:2])
    return Alignment(_same(eqn, [a for a, n in enumerate(x) if update[a] != n]))


def _each(names: str, rule: Callable[[Any], Alignment]) -> dict[Any, Callable[[Any], Alignment]]:
    """One rule for those of these primitives that this JAX has."""
    return {p: rule for name in names.split() if (p := getattr(lax, f"{name}_p", None))}


_elementwise = _mixing(lambda **_: ())
_ELEMENTWISE = """
    abs acos acosh acospi add and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div
    eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
    min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient
    sub tan tanh tanpi xor zeta
"""
_REDUCTIONS = """
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
"""

_ALIGNMENTS: dict[Any, Callable[[Any], Alignment]] = {
    **_each(_ELEMENTWISE, _elementwise),
    **_each(_REDUCTIONS, _reduce),
    **_each("cumlogsumexp cummax cummin cumprod cumsum top_k", _mixing(lambda axis, **_: [axis])),
    **_each("scatter scatter_add scatter_max scatter_min scatter_mul scatter_sub", _scatter),
    primitives.add_jaxvals_p: _elementwise,
    primitives.name_p: _elementwise,
    lax.broadcast_in_dim_p: _broadcast,
    lax.conv_general_dilated_p: _convolution,
    lax.dot_general_p: _dot_general,
    lax.dynamic_update_slice_p: _update_slice,
    lax.iota_p: _iota,
    lax.pad_p: _mixing(lambda padding_config: [a for a, p in enumerate(padding_config) if any(p)]),
    lax.sort_p: _mixing(lambda dimension, **_: [dimension]),
    lax.tile_p: _mixing(lambda reps: [a for a, n in enumerate(reps) if n != 1]),
    lax.transpose_p: _transpose,
}
RULES: dict[Any, Callable[..., EquationPlan]] = dict.fromkeys(
    _ALIGNMENTS, lambda eqn, needs, _: along(eqn, needs, *_ALIGNMENTS[eqn.primitive](eqn))
)
