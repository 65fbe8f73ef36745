"""The inverses of elementwise primitives, as formulas. `elementwise.py` makes steps of them.

Each log-slope is written in whichever of x and y is unbounded, so that it stays accurate where the
other saturates.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import softplus
from jax.scipy.special import ndtri

from ..facts.bounds import bounds, holds, nonzero
from ..facts.constants import fixed
from ..facts.precision import epsilon
from ..graph.graph import Op, is_float
from ..graph.masks import Mask
from ..graph.rule import ONE_BRANCH, OR_CUSTOM, Obstacle

Formula = Callable[..., Any]


class ScalarInverse(NamedTuple):
    """How to undo `y = f(x, *known)`, which is one-to-one, and continuous on an interval.

    Each formula is elementwise, and takes the known operands last.

    Attributes:
        inverse: x, from y.
        log_slope: log|dy/dx|, from x and y. None means zero.
        image: Whether a y has a preimage. None means always.
        source: Whether f is defined at an x. None means always.
        point: An x, its y and the known operands, at which all is finite. They replace unknown and
            invalid values, to keep NaNs out of gradients. None if any value will do, integers too.
        scale: The slope has the known operand to this power as a further factor.
        usable: Whether the known operands make f injective.
        advice: What to try if they do not.
    """

    inverse: Formula
    log_slope: Formula | None = None
    image: Formula | None = None
    source: Formula | None = None
    point: tuple[Any, ...] | None = (0.0, 0.0)
    scale: int = 0
    usable: Formula | None = None
    advice: str = ""


# Picks an inverse, given an operation, its unknown operand's index and the elements to solve for.
Chooser = Callable[[Op, int, Mask], ScalarInverse | Obstacle]

LN2, PI = math.log(2), math.pi
_LOG_ERF = math.log(2 / math.sqrt(PI))
_LOG_NORMAL = -math.log(2 * PI) / 2


def log_abs(x: Any) -> Any:
    return jnp.log(jnp.abs(x))


def _log_cosh(x: Any) -> Any:
    return jnp.logaddexp(x, -x) - LN2  # With `abs`, the second derivative at 0 would be wrong.


def _log_sinh(x: Any) -> Any:
    return jnp.abs(x) + jnp.log(-jnp.expm1(-2 * jnp.abs(x))) - LN2


def _log_logistic_slope(x: Any) -> Any:
    return -softplus(x) - softplus(-x)


def _logit(y: Any) -> Any:
    return jnp.log(y) - jnp.log1p(-y)


def _above(low: float) -> Formula:
    return lambda x, *_: x > low


def _at_least(low: float) -> Formula:
    return lambda x, *_: x >= low


def _inside(low: float, high: float) -> Formula:
    return lambda x, *_: (x > low) & (x < high)


def _within(low: float, high: float) -> Formula:
    return lambda x, *_: (x >= low) & (x <= high)


def _both_ways(f: ScalarInverse, forward: Formula) -> tuple[ScalarInverse, ScalarInverse]:
    """The entries of a function and of its inverse. `forward` is the function itself."""
    log_slope: Any = f.log_slope
    point = f.point and f.point[::-1]
    return f, ScalarInverse(forward, lambda x, y: -log_slope(y, x), f.source, f.image, point)


UNARY: dict[str, ScalarInverse] = {
    "neg": ScalarInverse(jnp.negative, point=None),
    "not": ScalarInverse(jnp.invert, point=None),
    "sqrt": ScalarInverse(
        jnp.square, lambda x, y: -jnp.log(2 * y), _at_least(0), _at_least(0), (1.0, 1.0)
    ),
    "rsqrt": ScalarInverse(
        lambda y: y**-2, lambda x, y: 3 * jnp.log(y) - LN2, _above(0), _above(0), (1.0, 1.0)
    ),
    "cbrt": ScalarInverse(
        lambda y: y**3, lambda x, y: -2 * log_abs(y) - math.log(3), point=(1.0, 1.0)
    ),
    "atan": ScalarInverse(
        jnp.tan, lambda x, y: -2 * jnp.log(_hypot(1, x)), _inside(-PI / 2, PI / 2)
    ),
    "asin": ScalarInverse(
        jnp.sin, lambda x, y: -log_abs(jnp.cos(y)), _within(-PI / 2, PI / 2), _within(-1, 1)
    ),
    "acos": ScalarInverse(
        jnp.cos, lambda x, y: -log_abs(jnp.sin(y)), _within(0, PI), _within(-1, 1), (0.0, PI / 2)
    ),
    "acosh": ScalarInverse(
        jnp.cosh, lambda x, y: -_log_sinh(y), _at_least(0), _at_least(1), (math.cosh(1), 1.0)
    ),
    "erfc": ScalarInverse(
        lambda y: -ndtri(y / 2) / math.sqrt(2),
        lambda x, y: _LOG_ERF - x**2,
        _inside(0, 2),
        point=(0.0, 1.0),
    ),
}
UNARY["exp"], UNARY["log"] = _both_ways(
    ScalarInverse(jnp.log, lambda x, y: x, _above(0), point=(0.0, 1.0)), jnp.exp
)
UNARY["exp2"], UNARY["log2"] = _both_ways(
    ScalarInverse(jnp.log2, lambda x, y: LN2 * x + math.log(LN2), _above(0), point=(0.0, 1.0)),
    jnp.exp2,
)
UNARY["expm1"], UNARY["log1p"] = _both_ways(
    ScalarInverse(jnp.log1p, lambda x, y: x, _above(-1)), jnp.expm1
)
UNARY["tanh"], UNARY["atanh"] = _both_ways(
    ScalarInverse(jnp.arctanh, lambda x, y: -2 * _log_cosh(x), _inside(-1, 1)), jnp.tanh
)
UNARY["sinh"], UNARY["asinh"] = _both_ways(
    ScalarInverse(jnp.arcsinh, lambda x, y: _log_cosh(x)), jnp.sinh
)
UNARY["logistic"], UNARY["logit"] = _both_ways(
    ScalarInverse(_logit, lambda x, y: _log_logistic_slope(x), _inside(0, 1), point=(0.0, 0.5)),
    lax.logistic,
)
UNARY["erf"], UNARY["erf_inv"] = _both_ways(
    ScalarInverse(lax.erf_inv, lambda x, y: _LOG_ERF - x**2, _inside(-1, 1)), lax.erf
)
UNARY["ndtr"], UNARY["ndtri"] = _both_ways(
    ScalarInverse(ndtri, lambda x, y: _LOG_NORMAL - x**2 / 2, _inside(0, 1), point=(0.0, 0.5)),
    lambda y: lax.erfc(-y / math.sqrt(2)) / 2,
)


def _hypot(a: Any, b: Any) -> Any:
    """Neither overflows nor, as `jnp.hypot` does, has a wrong second derivative at 0."""
    scale = lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    return scale * jnp.sqrt((a / scale) ** 2 + (b / scale) ** 2)


# Functions of two operands, one of which is known


def _nonzero(op: Op, index: int, mask: Mask) -> Formula | None:
    """The guard on a factor, unless its bounds make that needless."""
    return None if holds(nonzero(op.ins[index]), mask) else lambda k: k != 0


def _exact(*inverses: Formula) -> Chooser:
    """An operation with a slope of 1 or -1, from its inverse in each operand."""
    return lambda op, i, mask: ScalarInverse(inverses[i], point=None)


def _mul(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
    if is_float(op.out):
        usable = _nonzero(op, 1 - i, mask)
        return ScalarInverse(lambda y, k: y / k, point=(1.0, 1.0, 1.0), scale=1, usable=usable)
    factor = fixed(op.ins[1 - i])
    if factor is not None and holds(np.abs(factor) == 1, mask):
        return ScalarInverse(lambda y, k: y * k, point=None)
    return not_onto(op)


def not_onto(op: Op) -> Obstacle:
    reason = "not every result has an integer preimage, and an integer cannot be NaN to say so"
    return Obstacle(op, False, reason, "Pass floats, or example arguments that are floats.")


def _div(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
    if not is_float(op.out):
        return Obstacle(op, True, "it rounds", "Pass floats.")
    usable, point = _nonzero(op, 1 - i, mask), (1.0, 1.0, 1.0)
    if i == 0:
        return ScalarInverse(lambda y, k: y * k, point=point, scale=-1, usable=usable)
    nonzero = lambda x, k: x != 0  # noqa: E731
    return ScalarInverse(
        lambda y, k: k / y, lambda x, y, k: -2 * log_abs(x), nonzero, nonzero, point, 1, usable
    )


def _logaddexp(unit: float) -> Chooser:
    """In the base whose natural logarithm is `unit`."""
    return lambda op, i, mask: ScalarInverse(
        lambda y, k: y + jnp.log(-jnp.expm1(unit * (k - y))) / unit,
        lambda x, y, k: -softplus(unit * (k - x)),
        lambda y, k: y > k,
        point=(0.0, LN2 / unit, 0.0),
    )


def _atan2(op: Op, i: int, mask: Mask) -> ScalarInverse:
    def log_slope(x: Any, y: Any, k: Any) -> Any:
        return -2 * jnp.log(_hypot(x, k))

    def image(y: Any, k: Any) -> Any:
        return (jnp.abs(y) <= PI) & (jnp.sign(k) * (jnp.sin if i else jnp.cos)(y) > 0)

    def inverse(y: Any, k: Any) -> Any:
        return k * jnp.cos(y) / jnp.sin(y) if i else k * jnp.tan(y)

    return ScalarInverse(
        inverse, log_slope, image, None, (1.0, PI / 4, 1.0), 1, _nonzero(op, 1 - i, mask)
    )


# Functions that are injective only if bounds keep their operand on one branch


def _folds(op: Op, where: str) -> Obstacle:
    return Obstacle(op, True, f"its operand may lie on both sides of {where}", ONE_BRANCH)


def _sign(op: Op, mask: Mask) -> np.ndarray | None:
    """The sign of the first operand, if its bounds fix that."""
    low, high, _ = bounds(op.ins[0])
    return (
        np.where(low >= 0, 1, -1).astype(np.int8) if holds((low >= 0) | (high <= 0), mask) else None
    )


def _even(half: ScalarInverse) -> Chooser:
    """An even function, from its half on the right."""

    def choose(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
        if (sign := _sign(op, mask)) is None:
            return _folds(op, "0")
        return half._replace(inverse=lambda y: sign * half.inverse(y))

    return choose


def _root(n: int) -> ScalarInverse:
    """x ** n, for positive x if n is even."""

    def root(y: Any) -> Any:
        y = 1 / y if n < 0 else y
        named = {1: lambda y: y, 2: jnp.sqrt, 3: jnp.cbrt}
        return named.get(abs(n), lambda y: jnp.sign(y) * jnp.abs(y) ** (1 / abs(n)))(y)

    def log_slope(x: Any, y: Any) -> Any:
        return math.log(abs(n)) + (n - 1) * log_abs(x)

    nonzero = (lambda x: x != 0) if n < 0 else None
    image = nonzero if n % 2 else _above(0) if n < 0 else _at_least(0)
    return ScalarInverse(root, None if n == 1 else log_slope, image, nonzero, (1.0, 1.0))


def _integer_pow(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
    n = op.params["y"]
    if n == 0:
        return Obstacle(op, True, "its result is always 1", "Check the exponent.")
    return _root(n) if n % 2 else _even(_root(n))(op, i, mask)


def _exponential(op: Op, mask: Mask) -> ScalarInverse | Obstacle:
    base = fixed(op.ins[0])
    if base is not None and not holds((base > 0) & (base != 1), mask):
        reason = "its base is 1, 0 or negative"
        return Obstacle(op, True, reason, "Use a positive base other than 1.")
    return ScalarInverse(
        lambda y, k: jnp.log(y) / jnp.log(k),
        lambda x, y, k: x * jnp.log(k) + log_abs(jnp.log(k)),
        _above(0),
        point=(0.0, 1.0, 2.0),
        usable=None if base is not None else lambda k: (k > 0) & (k != 1),
    )


def _pow(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
    """A negative base has a power only if the exponent is an integer."""
    if i:
        return _exponential(op, mask)
    low, high, _ = bounds(op.ins[0])
    signed = (low >= 0) | (high <= 0)
    sign = np.where((low < 0) & signed, -1, 1).astype(np.int8)
    if (exponent := fixed(op.ins[1])) is not None:
        if not holds(exponent != 0, mask):
            return Obstacle(op, True, "its result is always 1", "Check the exponent.")
        if not holds(signed | (exponent % 2 != 0), mask):
            return _folds(op, "0")

    def inverse(y: Any, k: Any) -> Any:
        return jnp.where(k % 2 == 0, sign, jnp.where(y < 0, -1, 1)) * jnp.abs(y) ** (1 / k)

    def log_slope(x: Any, y: Any, k: Any) -> Any:
        return (k - 1) * log_abs(jnp.where((x == 0) & (k == 1), 1, x))

    return ScalarInverse(
        inverse,
        log_slope,
        lambda y, k: ((y >= 0) | (k % 2 == 1)) & ((y != 0) | (k > 0)),
        lambda x, k: ((x >= 0) | (k % 1 == 0)) & ((x != 0) | (k > 0)),
        (1.0, 1.0, 1.0),
        scale=1,
        usable=None if exponent is not None else lambda k: (k != 0) & (signed | (k % 2 != 0)),
        advice=""
        if np.all(signed)
        else "For an even exponent, pass `domain=(0, None)` or the like.",
    )


def _periodic(phase: float, branch: Callable[[np.ndarray], ScalarInverse]) -> Chooser:
    """Branch n covers the half turn that starts at `(n + phase) * pi`."""

    def choose(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
        low, high, _ = bounds(op.ins[0])
        low, high = low / PI - phase, high / PI - phase
        with np.errstate(invalid="ignore"):
            n = np.nan_to_num(np.floor((low + high) / 2), posinf=0, neginf=0)
        # Bounds such as pi / 2 are themselves rounded.
        slack = 2 * epsilon(op.out.dtype) * (np.abs(n) + 1)
        if not holds((low >= n - slack) & (high <= n + 1 + slack), mask):
            return _folds(op, "a pole" if op.name == "tan" else "a turning point")
        return branch(n)

    return choose


def _like(y: Any, value: np.ndarray) -> Any:
    return jnp.asarray(value, y.dtype)


def _sin(n: np.ndarray) -> ScalarInverse:
    inverse = lambda y: _like(y, n * PI) + _like(y, (-1) ** n) * jnp.arcsin(y)  # noqa: E731
    return ScalarInverse(inverse, lambda x, y: log_abs(jnp.cos(x)), _within(-1, 1))


def _cos(n: np.ndarray) -> ScalarInverse:
    def inverse(y: Any) -> Any:  # From the nearer maximum, where small angles are accurate.
        return _like(y, (n + n % 2) * PI) + _like(y, (-1) ** n) * jnp.arccos(y)

    return ScalarInverse(
        inverse, lambda x, y: log_abs(jnp.sin(x)), _within(-1, 1), None, (PI / 2, 0.0)
    )


def _tan(n: np.ndarray) -> ScalarInverse:
    return ScalarInverse(
        lambda y: _like(y, n * PI) + jnp.arctan(y), lambda x, y: 2 * jnp.log(_hypot(1, y))
    )


def _limited(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
    """`max`, `min` and `clamp` are the identity, if their limits are never passed."""
    known = [var for j, var in enumerate(op.ins) if j != i]
    sides = {"max": [1], "min": [-1], "clamp": [1, -1]}[op.name]
    own = bounds(op.ins[i])
    for side, limit in zip(sides, map(bounds, known), strict=True):
        clear = own.low >= limit.high if side > 0 else own.high <= limit.low
        if not holds(clear, mask) or (op.name == "clamp" and i != 1):
            remedy = (
                "Pass a constant `domain=(low, high)` that keeps clear of the limit" + OR_CUSTOM
            )
            return Obstacle(op, True, "it maps every value past its limit to the limit", remedy)

    def image(y: Any, *limits: Any) -> Any:
        checks = [y >= k if side > 0 else y <= k for side, k in zip(sides, limits, strict=True)]
        return checks[0] & checks[-1]

    return ScalarInverse(lambda y, *_: y, None, image, point=(0.0,) * (2 + len(known)))


def _rotation(op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
    """`(x << a) | (x >> b)`."""
    a, b, bits = *map(fixed, op.ins[1:]), jnp.iinfo(op.out.dtype).bits
    if i or a is None or b is None or not holds((a >= 0) & (b >= 0) & (a + b == bits), mask):
        return Obstacle(op, False, f"its two shifts are not constants that add up to {bits}")

    def inverse(y: Any, a: Any, b: Any) -> Any:
        return lax.shift_right_logical(y, jnp.asarray(a, y.dtype)) | (y << b)

    return ScalarInverse(inverse, point=None)


def of_complex(op: Op, i: int) -> ScalarInverse | Obstacle:
    """A complex slope counts twice. Each `log_slope` here is given absolute values."""
    nonzero = lambda z, *_: z != 0  # noqa: E731
    ones = (1.0, 1.0, 1.0)
    match op.name, i:
        case ("mul", _) | ("div", 0):
            power, undo = (2, operator.truediv) if op.name == "mul" else (-2, operator.mul)
            return ScalarInverse(
                undo, lambda x, y, k: power * jnp.log(k), point=ones, usable=nonzero
            )
        case "div", 1:
            log_slope = lambda x, y, k: 2 * jnp.log(k) - 4 * jnp.log(x)  # noqa: E731
            return ScalarInverse(lambda y, k: k / y, log_slope, nonzero, nonzero, ones, 0, nonzero)
        case "integer_pow", 0 if op.params["y"] == -1:
            return ScalarInverse(
                jnp.reciprocal, lambda x, y: -4 * jnp.log(x), nonzero, nonzero, ones[1:]
            )
        case "log", 0:
            image = lambda y: jnp.abs(y.imag) <= PI  # noqa: E731
            return ScalarInverse(jnp.exp, lambda x, y: -2 * jnp.log(x), image, nonzero, (1.0, 0.0))
        case "sqrt", 0:
            image = lambda y: (y.real > 0) | ((y.real == 0) & (y.imag >= 0))  # noqa: E731
            return ScalarInverse(
                jnp.square, lambda x, y: -2 * jnp.log(2 * y), image, None, ones[1:]
            )
    repeats = op.name in _REPEATING or (op.name == "integer_pow" and op.params["y"] != 1)
    reason = "it takes a value several times on" if repeats else "no rule inverts it on"
    return Obstacle(op, repeats, f"{reason} the complex plane")


_REPEATING = ("exp", "exp2", "expm1", "square", "abs", "sin", "cos", "tan", "sinh", "cosh", "tanh")

CHOOSERS: dict[str, Chooser] = {
    **dict.fromkeys(["add", "add_any"], _exact(operator.sub, operator.sub)),
    "sub": _exact(operator.add, lambda y, k: k - y),
    "xor": _exact(jnp.bitwise_xor, jnp.bitwise_xor),
    "rotation": _rotation,
    "mul": _mul,
    "div": _div,
    "logaddexp": _logaddexp(1.0),
    "logaddexp2": _logaddexp(LN2),
    "atan2": _atan2,
    "pow": _pow,
    "integer_pow": _integer_pow,
    "square": _even(_root(2)),
    "abs": _even(ScalarInverse(lambda y: y, None, _at_least(0), point=(1.0, 1.0))),
    "cosh": _even(
        ScalarInverse(
            jnp.arccosh, lambda x, y: _log_sinh(x), _at_least(1), None, (1.0, math.cosh(1))
        )
    ),
    "sin": _periodic(-0.5, _sin),
    "cos": _periodic(0.0, _cos),
    "tan": _periodic(-0.5, _tan),
    **dict.fromkeys(["max", "min", "clamp"], _limited),
}
