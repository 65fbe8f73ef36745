"""Which labels reach each element of an operation's results.

A rule takes the search, the equation, its marked operands and its results, and returns a label for
each result. Following single elements is what keeps a NaN that was masked away from being blamed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._interpreter import gathered
from .._program import bind
from .labels import INF, Marked, NanSearch, as_kind, filled, is_float, overall, touched, worst

_Ins = Sequence[Marked]
_Outs = Sequence[Any]
Rule = Callable[[NanSearch, Any, _Ins, _Outs], Sequence[Any]]
_RULES: dict[str, Rule] = {}
# The primitives that only move elements, and so can make no NaN.
MOVERS: set[str] = set()


def spread(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Sequence[Any]:
    if all(x.label is None for x in ins) or not any(search.labels(v.aval) for v in eqn.outvars):
        return [None] * len(outs)
    return _RULES.get(eqn.primitive.name, _any_other)(search, eqn, ins, outs)


def _rule(names: str, moves: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        MOVERS.update(names.split() if moves else ())
        return rule

    return register


def _labels(ins: Sequence[Marked]) -> list[Any]:
    return [filled(x.label, x.value) for x in ins]


def _steering(*indices: Marked) -> Any:
    return touched(overall(*(index.label for index in indices)))


@_rule("""
    abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clz
    complex conj convert_element_type cos cosh digamma div eq_to erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p
    logistic lt lt_to mul ne neg nextafter not polygamma population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta""")
def _elementwise(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    return [worst(*(x.label for x in ins))]


@_rule("and or")
def _logic(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    """A healthy operand that settles the result masks the other, as `where` would."""
    label = worst(*(x.label for x in ins))
    if outs[0].dtype != bool:
        return [label]
    decisive = eqn.primitive is lax.or_p
    left, right = ((x.value == decisive) & (filled(x.label, x.value) == 0) for x in ins)
    return [jnp.where(left | right, np.uint32(0), label)]


@_rule("eq")
def _equal(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    """`x == inf`, as in `nan_to_num`, is as false for a NaN as for a number, so has no label."""
    label = worst(*(x.label for x in ins))
    if not is_float(ins[0].value):
        return [label]
    is_infinite = jnp.isinf(ins[0].value) | jnp.isinf(ins[1].value)
    return [jnp.where(is_infinite & ~outs[0], np.uint32(0), label)]


def _contender(search: NanSearch, x: Marked, extreme: Any) -> Any:
    """An infinity that loses a `max` or a `min`, as masked scores do, passes on no label."""
    if not search.inf or x.label is None or not is_float(extreme):
        return x.label
    return jnp.where(jnp.isinf(x.value) & (x.value != extreme), np.uint32(0), x.label)


@_rule("max min clamp")
def _extreme(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    return [worst(*(_contender(search, x, outs[0]) for x in ins))]


@_rule("select_n", moves=True)
def _select(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    (which, *cases), (out,) = ins, outs
    labels = _labels(cases)
    label = lax.select_n(which.value, *labels)
    if which.label is None:
        return [label]
    # `where(isnan(x).any(), nan, y)`, as in `median`, passes on the NaN that it tests for.
    for i, case in enumerate(cases):
        if case.constant and case.label is not None:
            relays = (which.value.astype(np.int32) == i) & (label >= INF) & (which.label > 0)
            label = jnp.where(relays, as_kind(label >> 30 << 30, which.label), label)
    if is_float(out) and not search.failure:
        return [label]
    masks = (worst(*labels) >= INF) & jnp.isfinite(out)
    return [worst(label, jnp.where(masks, np.uint32(0), touched(which.label)))]


@_rule(
    """copy device_put layout_constraint mesh_cast name optimization_barrier pvary reshard
    sharding_constraint stop_gradient""",
    moves=True,
)
def _identity(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    return [None if x.label is None else gathered(x.label) for x in ins]


@_rule(
    """all_gather all_gather_invariant all_to_all broadcast_in_dim concatenate pad ppermute reshape
    rev slice split squeeze stack tile transpose unstack""",
    moves=True,
)
def _rearrange(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    return bind(eqn.primitive, eqn.params, _labels(ins))


@_rule("gather")  # It fills what is out of range with NaN.
@_rule("dynamic_slice dynamic_update_slice", moves=True)
def _index(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    count = 2 if eqn.primitive is lax.dynamic_update_slice_p else 1
    params = dict(eqn.params, fill_value=0) if eqn.primitive is lax.gather_p else eqn.params
    (label,) = bind(eqn.primitive, params, [*_labels(ins[:count]), *(i.value for i in ins[count:])])
    return [worst(label, _steering(*ins[count:]))]


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    into, indices, updates = ins
    # `.apply` is a `scatter` too, but has a jaxpr that reads the old element.
    sets = eqn.primitive is lax.scatter_p and eqn.params["update_jaxpr"] is None
    scatter = lax.scatter if sets else lax.scatter_max
    old, new = map(gathered, _labels([into, updates]))
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    label = scatter(old, gathered(indices.value), new, numbers, mode=mode)
    return [worst(label, _steering(indices))]


@_rule("""argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    reduce_xor""")
def _reduce(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    axes, label = tuple(eqn.params["axes"]), ins[0].label
    if eqn.primitive.name in ("reduce_max", "reduce_min"):
        label = _contender(search, ins[0], lax.expand_dims(outs[0], axes))
    return [label.max(axes, initial=0)]


@_rule("cumlogsumexp cummax cummin cumprod cumsum")
def _cumulative(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    return [lax.cummax(ins[0].label, eqn.params["axis"], eqn.params["reverse"])]


@_rule("dot_general")
def _dot(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    def kept(label: Any, summed: Sequence[int], batch: Sequence[int]) -> Any:
        free = [axis for axis in range(label.ndim) if axis not in (*summed, *batch)]
        label = gathered(label).transpose(*batch, *free, *summed)
        return label.max(tuple(range(label.ndim - len(summed), label.ndim)), initial=0)

    summed, batch = eqn.params["dimension_numbers"]
    left, right = map(kept, _labels(ins), summed, batch)
    rows, columns = range(len(batch[0]), left.ndim), range(left.ndim, outs[0].ndim)
    return [worst(lax.expand_dims(left, columns), lax.expand_dims(right, rows))]


@_rule("sort", moves=True)
def _sort(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    keys = [x.value for x in ins[: eqn.params["num_keys"]]]
    return lax.sort([*keys, *_labels(ins)], eqn.params["dimension"], True, len(keys))[len(keys) :]


@_rule("top_k", moves=True)
def _top(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    label = jnp.take_along_axis(ins[0].label, outs[1], eqn.params.get("axis", -1), mode="clip")
    return [label, touched(label)]


@_rule("cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd tridiagonal")
def _matrices(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    batch, labels = ins[0].value.ndim - 2, _labels(ins)
    if eqn.primitive.name in ("cholesky", "eigh"):  # They read one triangle.
        labels = [(jnp.tril if eqn.params.get("lower", True) else jnp.triu)(gathered(labels[0]))]
    label = worst(*(x.max(tuple(range(batch, x.ndim)), initial=0) for x in labels))
    return [lax.expand_dims(label, range(batch, out.ndim)) for out in outs]


@_rule("pmax pmin psum psum_invariant")
def _all_reduce(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    axes, groups = eqn.params["axes"], eqn.params.get("axis_index_groups")
    varied = [_jax.vary(label, _jax.named_axes(eqn)) for label in _labels(ins)]
    return [lax.pmax(label, axes, axis_index_groups=groups) for label in varied]


@_rule("reduce_scatter")
def _reduce_scatter(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    names, axis = eqn.params["axis_name"], eqn.params["scatter_dimension"]
    label = _jax.vary(ins[0].label, _jax.named_axes(eqn))
    if eqn.params["tiled"]:
        shape = outs[0].shape
        label = label.reshape(*shape[:axis], eqn.params["axis_size"], *shape[axis:])
    groups = eqn.params["axis_index_groups"]
    return [lax.all_to_all(label, names, axis, 0, axis_index_groups=groups).max(0)]


def _any_other(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs) -> Any:
    """With no rule, it is found by trial. If it cannot run again, any label reaches any result."""
    label = overall(*(x.label for x in ins))
    if axes := _jax.named_axes(eqn):
        label = lax.pmax(_jax.vary(label, axes), tuple(axes))
    is_repeatable = not eqn.effects and not eqn.primitive.name.endswith("callback")
    if not is_repeatable or not any(map(is_float, outs)):
        return [label] * len(outs)
    found = iter(_by_trial(search, eqn, ins, [out for out in outs if is_float(out)], label))
    return [worst(next(found) if is_float(out) else None, touched(label)) for out in outs]


def _by_trial(search: NanSearch, eqn: Any, ins: _Ins, outs: _Outs, highest: Any) -> list[Any]:
    """Runs the operation with ones for its bad elements, and then lets those back in, worst first.

    An element of a result takes the label of the trial in which it first goes bad.
    """
    suspects = [x.label for x in ins if x.label is not None and is_float(x.value)]

    def healed(x: Marked, level: Any) -> Any:
        if x.label is None or not is_float(x.value):
            return x.value
        return jnp.where((x.label >= INF) & (x.label < level), jnp.ones_like(x.value), x.value)

    def trial(state: Any) -> Any:
        level, labels, waiting = state
        tried = bind(eqn.primitive, eqn.params, [healed(x, level) for x in ins])
        hits = [w & search.is_bad(x) for w, x in zip(waiting, filter(is_float, tried), strict=True)]
        blamed = jnp.where(level == nobody, np.uint32(0), level)
        below = overall(0 * level, *(jnp.where(x < level, x, np.uint32(0)) for x in suspects))
        return (
            below,
            [jnp.where(hit, blamed, label) for hit, label in zip(hits, labels, strict=True)],
            [w & ~hit for w, hit in zip(waiting, hits, strict=True)],
        )

    def goes_on(state: Any) -> Any:
        return (state[0] >= INF) & jnp.stack([waiting.any() for waiting in state[2]]).any()

    nobody = np.uint32(2**32 - 1)
    level = jnp.where(highest >= INF, nobody, np.uint32(0))
    labels, waiting = [filled(0 * level, x) for x in outs], [search.is_bad(x) for x in outs]
    start = level, labels, [bad & (level > 0) for bad in waiting]
    return lax.while_loop(goes_on, trial, start)[1]
