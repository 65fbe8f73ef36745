"""Evaluates a jaxpr with an estimate of the rounding error of each element: running error analysis.

An *error* here is `SPREAD` standard deviations, with the roundings taken as independent and
uniform, so errors add in squares. Interval arithmetic would give a proof, but its bounds grow
exponentially with the depth of a network, and would soon excuse any mismatch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir

from ... import _jax
from ..._interpreter import is_inexact
from ..._jax import Jaxpr
from ..._program import (
    Cond,
    Scan,
    SealedCall,
    ShardMap,
    While,
    all_equations,
    bind,
    called_jaxpr,
    has_custom_rule,
    higher_order,
    inner_jaxprs,
    scan_operands,
)
from ..graph.primitives import COPIES, FACTORISATIONS, PRODUCTS
from .precision import operand_roundoff, own_roundoff, roundoff

# A value, and its error: an array of the same shape, or None if the value is exact.
Pair = tuple[Any, Any]

# Even in the worst case, up to 8 roundings stay within this many standard deviations.
SPREAD = 5
# The error of one rounding, as a multiple of the largest that it can be.
_ONE = SPREAD / math.sqrt(3)
_PROBES = 8

# The identity, which tells `evaluate` something about its operand. See `rounding.py`.
mark_p = Primitive("rounding_mark")
mark_p.def_impl(lambda x, **_: x)
mark_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(mark_p, lambda _, x, **__: [x])
batching.defvectorized(mark_p)
ad.defjvp(mark_p, lambda tangent, *_, **__: tangent)


def evaluate(jaxpr: Jaxpr, args: Sequence[Pair], products: bool) -> list[Pair]:
    """Runs a jaxpr on values with errors. If `products`, matrix products round their operands."""
    jaxpr, consts = _jax.parts(jaxpr)
    env = dict(zip(jaxpr.constvars, ((x, None) for x in consts), strict=True))
    env.update(zip(jaxpr.invars, args, strict=True))
    wanted = _wanted(jaxpr)

    def read(atoms: Sequence[Any]) -> list[Pair]:
        return [(atom.val, None) if type(atom) is Literal else env[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            if _reads_errors(eqn) or not wanted.isdisjoint(eqn.outvars):
                outs = _equation(eqn, read(eqn.invars), products)
            else:
                outs = [(x, None) for x in _apply(eqn, [x for x, _ in read(eqn.invars)])]
        env.update(zip(eqn.outvars, outs, strict=True))
    return read(jaxpr.outvars)


def error_of(pair: Pair) -> Any:
    x, error = pair
    return _zeros(x) if error is None else error


def coarsest(eqns: Sequence[Any], dtype: Any = np.float64) -> Any:
    """The largest relative error of one rounding in these equations, or to this type."""
    types, products = {dtype}, {}
    for eqn in all_equations(eqns):
        types.update(v.aval.dtype for v in eqn.outvars if is_inexact(v.aval))
        if "precision" in eqn.params:
            products[eqn.params["precision"], eqn.invars[0].aval.dtype] = eqn.params
    own = (operand_roundoff(params, dtype) for (_, dtype), params in products.items())
    return functools.reduce(jnp.maximum, [max(map(roundoff, types)), *own])


def has_products(eqns: Sequence[Any]) -> bool:
    """Whether these equations multiply matrices, which may round more than their types say."""
    return any("precision" in eqn.params for eqn in all_equations(eqns))


def _reads_errors(eqn: Any) -> bool:
    if eqn.primitive is mark_p:
        return eqn.params["kind"] == "snap"
    bodies = () if isinstance(higher_order(eqn.primitive), While) else inner_jaxprs(eqn)
    return any(_reads_errors(inner) for body in bodies for inner in _jax.parts(body)[0].eqns)


def _wanted(jaxpr: Jaxpr) -> set[Any]:
    """The variables whose errors matter."""

    def inexact(atoms: Sequence[Any]) -> set[Any]:
        return {v for v in atoms if type(v) is not Literal and is_inexact(v.aval)}

    wanted = inexact(jaxpr.outvars)
    for eqn in reversed(jaxpr.eqns):
        stops = eqn.primitive is mark_p and eqn.params["kind"] == "exact"
        if _reads_errors(eqn) or not (stops or wanted.isdisjoint(eqn.outvars)):
            wanted |= inexact(eqn.invars)
    return wanted


def _apply(eqn: Any, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
    return bind(eqn.primitive, {**eqn.params, **changes}, list(args))


def _size(x: Any) -> Any:
    size = jnp.abs(x)
    return size.astype(np.float64 if size.dtype == np.float64 else np.float32)


def _zeros(x: Any) -> Any:
    return jnp.zeros_like(_size(x)) if is_inexact(x) else None


@jax.jit
def _combined(x: Any, unit: Any, *errors: Any) -> Any:
    """The root of the sum of squares, safe from overflow. It is 0 if a term is not finite."""
    own = _ONE * unit * _size(x)
    if not errors:
        return own
    scale = sum(errors, own)
    total = scale * jnp.sqrt(sum((part / scale) ** 2 for part in (own, *errors)))
    return jnp.where(total > 0, total, 0).astype(own.dtype)


def _rounded(x: Any, unit: Any, *errors: Any) -> Pair:
    """`x`, with these errors and one rounding of its own."""
    if not is_inexact(x):
        return x, None
    known = [error for error in errors if error is not None]
    if not known and isinstance(unit, float) and not unit:
        return x, None
    return x, _combined(x, unit, *known)


def _unit(eqn: Any) -> float:
    operand = eqn.invars[0].aval.dtype if eqn.invars else None
    return own_roundoff(eqn.primitive.name, eqn.params, eqn.outvars[0].aval.dtype, operand)


def _equation(eqn: Any, args: list[Pair], products: bool) -> Sequence[Pair]:
    name, kind = eqn.primitive.name, type(higher_order(eqn.primitive))
    if kind in _CONTROL and not eqn.params.get("branches_platforms"):
        return _CONTROL[kind](eqn, args, functools.partial(evaluate, products=products))
    if (body := called_jaxpr(eqn)) is not None and not _is_probed_whole(eqn):
        return evaluate(body, args, products)
    if eqn.primitive is _jax.hi_primitive_p:
        return evaluate(_jax.expand_hi_primitive(eqn.primitive, eqn.params), args, products)
    outs = _apply(eqn, [x for x, _ in args])
    if name in PRODUCTS:
        return [_bilinear(eqn, outs[0], args[0], args[1], products)]
    if name in _RULES:
        return [_RULES[name](eqn, outs[0], *args)]
    if name in FACTORISATIONS:
        return _factorised(eqn, outs, args)
    return (_copy if name in COPIES else _probe)(eqn, outs, args)


def _is_probed_whole(eqn: Any) -> bool:
    """A sealed call is not inlined, and errors do not pass through a bisection's comparisons."""
    if not has_custom_rule(eqn.primitive) or _reads_errors(eqn):
        return isinstance(higher_order(eqn.primitive), SealedCall)
    return any(
        isinstance(higher_order(own.primitive), Scan | While) for own in all_equations([eqn])
    )


# Operations on each element


def _mark(eqn: Any, out: Any, arg: Pair) -> Pair:
    x, error = arg
    match eqn.params["kind"]:
        case "rounded":
            unit, tiny = eqn.params["size"]  # Below `tiny`, a type's numbers are evenly spaced.
            return x, _rounded(jnp.maximum(_size(x), tiny), unit, error)[1]
        case "snap":
            return jnp.where(_size(x) <= error_of(arg), jnp.zeros_like(x), x), error
        case "widest":
            return x, jnp.broadcast_to(error_of(arg).max(0), x.shape)
        case "correction":
            return jnp.zeros_like(x), _combined(x, 1 / _ONE, error_of(arg))
    return x, None


def _sum(eqn: Any, out: Any, *args: Pair) -> Pair:
    return _rounded(out, _unit(eqn), *(error for _, error in args))


def _product(eqn: Any, out: Any, a: Pair, b: Pair) -> Pair:
    terms = (
        error * _size(other) for (_, error), (other, _) in ((a, b), (b, a)) if error is not None
    )
    return _rounded(out, _unit(eqn), *terms)


def _quotient(eqn: Any, out: Any, a: Pair, b: Pair) -> Pair:
    terms = [a[1], None if b[1] is None else b[1] * _size(out)]
    return _rounded(out, _unit(eqn), *(term / _size(b[0]) for term in terms if term is not None))


def _curve(eqn: Any, out: Any, *args: Pair) -> Pair:
    """Moves each operand by its error, both ways, and takes the larger change.

    A derivative would miss kinks, and the steepness next to the edge of the function's domain.
    """
    wide, changes = [_widened(x) for x, _ in args], []
    (centre,) = _apply(eqn, wide)
    for i, (_, error) in enumerate(args):
        if error is not None:
            up, down = (
                _size(_apply(eqn, [*wide[:i], wide[i] + step, *wide[i + 1 :]])[0] - centre)
                for step in (error, -error)
            )
            crosses = ~jnp.isfinite(up + down)  # One way left the domain, so the other serves.
            changes.append(jnp.where(crosses, 4 * jnp.fmin(up, down), jnp.maximum(up, down)))
    return _rounded(out, _unit(eqn), *changes)


def _widened(x: Any) -> Any:
    dtype = jax.typeof(x).dtype
    return jnp.asarray(x, np.float32) if is_inexact(x) and dtype.itemsize < 4 else x


# Operations that move or mix elements


def _copy(eqn: Any, outs: Sequence[Any], args: list[Pair]) -> list[Pair]:
    if all(error is None for _, error in args):
        return [(x, None) for x in outs]
    if eqn.params.get("update_jaxpr") is not None:  # `x.at[i].apply(f)`
        return _probe(eqn, outs, args)
    errors = [error_of(arg) if is_inexact(arg[0]) else arg[0] for arg in args]
    moved = _apply(eqn, errors, **({"fill_value": 0} if "fill_value" in eqn.params else {}))
    return [(x, e if is_inexact(x) else None) for x, e in zip(outs, moved, strict=True)]


def _in_squares(f: Callable[..., Any], *sizes: Any) -> Any:
    """`sqrt(f(*squares))` for a function that is linear in each, safe from overflow."""
    largest = [jnp.where(jnp.isfinite(x), x, 0).max(initial=0) for x in sizes]
    scales = [jnp.where(x > 0, x, 1) for x in largest]
    squares = [
        jnp.nan_to_num(jnp.minimum(x / s, 2) ** 2) for x, s in zip(sizes, scales, strict=True)
    ]
    return functools.reduce(jnp.multiply, scales, jnp.sqrt(jnp.abs(f(*squares))))


def _growth(count: float) -> float:
    """The partial sums of many terms are each rounded."""
    return max(1, math.sqrt(count) / 2)


def _total(eqn: Any, out: Any, arg: Pair) -> Pair:
    x, shape = arg[0], jnp.shape(arg[0])
    axes = eqn.params.get("axes", [eqn.params.get("axis")])
    unit = _unit(eqn) * _growth(math.prod(shape[axis] for axis in axes))
    terms = _rounded(x, unit, arg[1])[1]
    return _rounded(out, unit, _in_squares(lambda x: _apply(eqn, [x])[0], terms))


def _scattered(eqn: Any, out: Any, a: Pair, indices: Pair, b: Pair) -> Pair:
    """Errors add in size here, since few updates meet in one place."""
    if not is_inexact(out):
        return out, None
    dtype = eqn.invars[0].aval.dtype
    (error,) = _apply(eqn, [error_of(a).astype(dtype), indices[0], error_of(b).astype(dtype)])
    return _rounded(out, _unit(eqn), error)


def _bilinear(eqn: Any, out: Any, a: Pair, b: Pair, products: bool) -> Pair:
    dtype, shape, numbers = _size(out).dtype, jnp.shape(b[0]), eqn.params["dimension_numbers"]
    if eqn.primitive.name == "dot_general":
        count = math.prod(shape[axis] for axis in numbers[0][1])
    else:
        count = math.prod(shape[axis] for axis in numbers.rhs_spec[1:])
    summing = roundoff(dtype) * _growth(count)  # Half precision is summed in single.
    operands = operand_roundoff(eqn.params, eqn.invars[0].aval.dtype) if products else 0.0
    sizes = [_size(x).astype(dtype) for x, _ in (a, b)]
    errors = [
        _rounded(x, summing + operands, e)[1] for x, (_, e) in zip(sizes, (a, b), strict=True)
    ]

    def product(*args: Any) -> Any:
        return _apply(eqn, args, precision=None, preferred_element_type=dtype)[0]

    terms = _in_squares(product, errors[0], sizes[1]), _in_squares(product, sizes[0], errors[1])
    return _rounded(out, max(_unit(eqn), summing), *terms)


def _factorised(eqn: Any, outs: Sequence[Any], args: list[Pair]) -> list[Pair]:
    """Adds an error that is relative to the largest entry of each matrix or spectrum.

    That is how factorisations round, so a small eigenvalue may have no correct digit.
    """
    batch, unit = eqn.invars[0].aval.ndim - 2, _unit(eqn)

    def own(x: Any) -> Any:
        largest = _size(x).max(tuple(range(batch, x.ndim)), keepdims=True, initial=0)
        return jnp.broadcast_to(_ONE * unit * largest, x.shape)

    pairs = _probe(eqn, outs, args)
    return [(x, None) if e is None else _rounded(x, 0.0, e, own(x)) for x, e in pairs]


def _probe(eqn: Any, outs: Sequence[Any], args: list[Pair]) -> list[Pair]:
    """Any other operation is run again, on operands that are moved by their errors at random."""
    values, changes = [x for x, _ in args], [None] * len(outs)
    if eqn.effects:
        return [(x, None) for x in outs]
    doubted = [i for i, (_, error) in enumerate(args) if error is not None]
    if doubted:
        rng = np.random.default_rng(0)
        signs = {
            i: rng.choice(np.array([-1, 1], np.int8), (_PROBES, *jnp.shape(values[i])))
            for i in doubted
        }

        def change(signs: dict[int, Any]) -> list[Any]:
            moved = list(values)
            for i, sign in signs.items():
                moved[i] = (values[i] + sign * args[i][1]).astype(jax.typeof(values[i]).dtype)
            pairs = zip(_apply(eqn, moved), outs, strict=True)
            return [_size(new - x) if is_inexact(x) else None for new, x in pairs]

        changes = jax.tree.map(lambda x: jnp.nanmax(x, 0), lax.map(change, signs))
    pairs = zip(outs, changes, strict=True)
    return [_rounded(x, 4 * roundoff(x.dtype), e) if is_inexact(x) else (x, None) for x, e in pairs]


# Control flow. Each float gets an error, so that all steps and branches have the same types.


def _filled(pairs: Sequence[Pair]) -> list[Pair]:
    return [(pair[0], error_of(pair)) for pair in pairs]


def _scan(eqn: Any, args: list[Pair], run: Any) -> list[Pair]:
    consts, first, xs = scan_operands(eqn.params, args)

    def step(carry: list[Pair], rows: list[Pair]) -> Any:
        outs = _filled(run(eqn.params["jaxpr"], [*consts, *carry, *rows]))
        return outs[: len(carry)], outs[len(carry) :]

    carry, ys = lax.scan(step, _filled(first), xs, eqn.params["length"], eqn.params["reverse"])
    return [*carry, *ys]


def _cond(eqn: Any, args: list[Pair], run: Any) -> list[Pair]:
    (index, _), *operands = args
    branches = [lambda own=own: _filled(run(own, operands)) for own in eqn.params["branches"]]
    return lax.switch(index, branches)


def _shard_map(eqn: Any, args: list[Pair], run: Any) -> list[Pair]:
    params = eqn.params
    mapped = jax.shard_map(
        lambda *args: _filled(run(params["jaxpr"], args)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return jax.jit(mapped)(*args)


_CONTROL: dict[type, Any] = {Scan: _scan, Cond: _cond, ShardMap: _shard_map}
_CURVES = (
    "max min clamp exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt square integer_pow pow logistic "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma "
    "digamma one_minus_square"
)
_RULES: dict[str, Callable[..., Pair]] = {
    mark_p.name: _mark,
    "mul": _product,
    "div": _quotient,
    "reduce_sum": _total,
    "cumsum": _total,
    "scatter-add": _scattered,
    **dict.fromkeys(["add", "add_any", "sub", "neg", "abs", "convert_element_type"], _sum),
    **dict.fromkeys(["real", "imag", "conj", "complex", "rem", "reduce_precision"], _sum),
    **dict.fromkeys(["sign", "floor", "ceil", "round", "iota"], lambda _, out, *__: (out, None)),
    **dict.fromkeys(_CURVES.split(), _curve),
}
