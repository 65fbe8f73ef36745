"""The laws that have a density."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats
from jax.scipy.special import betaln, erf, gammaln, log_ndtr, xlogy

from ..digits.offsets import Offset, quiet_exp
from .large import LARGE, beyond, binomial_term, large_poisson_term, multinomial_term
from .law import Law, Measure, positive

_FAR = 1e15  # Squares overflow not far beyond.
_TINY = -40.0  # The logarithm of a value whose square, which a second derivative has, underflows.
_LOG_2, _LOG_PI = math.log(2), math.log(math.pi)


def _log1p_square(x: Any) -> Any:
    """`log(1 + x**2)`. JAX's densities of Student and Cauchy overflow here, far in their tails."""
    is_far = jnp.abs(x) > _FAR
    return jnp.log1p(x * jnp.where(is_far, jnp.sign(x), x)) * (1 + is_far)


def _student(x: Any, df: Any) -> Any:
    """For a large `df` the two terms of the constant would cancel, so a series takes over."""
    small, large = jnp.where(df < 40, df, 1) / 2, 1 / jnp.where(df < 40, 40, df)
    exact = gammaln(small + 0.5) - gammaln(small) - jnp.log(small) / 2
    series = large * (-1 / 4 + large**2 * (1 / 24 + large**2 * (-1 / 20 + large**2 * 17 / 112)))
    constant = jnp.where(df < 40, exact, series) - (_LOG_2 + _LOG_PI) / 2
    return constant - (df + 1) / 2 * _log1p_square(x * lax.rsqrt(df))


def _at_zero(least: float) -> Callable[..., Any]:
    """The `vanishes` of a density that is zero at 0 if its first parameter is above `least`."""
    return lambda x, a, *_: (x == 0) & (a > least)


def _is_zero(x: Any, *_: Any) -> Any:
    return x == 0


def _on_half_line(logpdf: Any, names: str = "", vanishes: Any = _is_zero, power: Any = None) -> Law:
    return Law(
        logpdf,
        tuple(names.split()),
        (0, None),
        vanishes,
        usable=positive if names else None,
        of_log=power and _power_law(logpdf, power),
    )


def _gamma(x: Any, a: Any) -> Any:
    is_flat = (x == 0) & (a == 1)  # JAX's density has no gradient there.
    large = lambda x, a: large_poisson_term(a, x) + jnp.log(a) - jnp.log(x)  # noqa: E731
    return jnp.where(is_flat, -x, beyond(a, stats.gamma.logpdf, large, x + is_flat, a))


def _beta(x: Any, a: Any, b: Any) -> Any:
    def large(x: Any, a: Any, b: Any) -> Any:
        return binomial_term(a, b, x) + jnp.log(a / (a + b) * b) - jnp.log(x) - jnp.log1p(-x)

    at_zero, at_one = (x == 0) & (a == 1), (x == 1) & (b == 1)
    usual = beyond(a + b, stats.beta.logpdf, large, jnp.where(at_zero | at_one, 0.5, x), a, b)
    edge = jnp.where(at_zero, jnp.log(b) - (b - 1) * x, jnp.log(a) - (a - 1) * (1 - x))
    return jnp.where(at_zero | at_one, edge, usual)


def _power_law(logpdf: Callable[..., Any], power: Callable[..., Any]) -> Callable[..., Any]:
    """From the logarithm of x, a density that near 0 is proportional to `x ** power`."""

    def of_log(log_x: Any, *parameters: Any) -> Any:
        is_far = jnp.isinf(quiet_exp(log_x))
        near = jnp.where((log_x < _TINY) | is_far, _TINY, log_x)
        terms = logpdf(jnp.exp(near), *parameters) + _times(power(*parameters), log_x - near)
        return jnp.where(is_far, -jnp.inf, terms)

    return of_log


def _times(power: Any, log: Any) -> Any:
    """The logarithm of a power, also of 0 to the power of 0."""
    return power * jnp.where((power == 0) & jnp.isinf(log), 0, log)


def _loggamma(x: Any, a: Any) -> Any:
    usual = lambda x, a: a * x - quiet_exp(x) - gammaln(a)  # noqa: E731
    large = lambda x, a: large_poisson_term(a, jnp.exp(x)) + jnp.log(a)  # noqa: E731
    return beyond(jnp.where(jnp.abs(x) < -_TINY, a, 0), usual, large, x, a)


def _chisquare(x: Any, df: Any) -> Any:
    return _gamma(x / 2, df / 2) - _LOG_2


def _truncated_normal(x: Any, lower: Any, upper: Any) -> Any:
    # An infinite end would make the gradient NaN. This far beyond the other, it holds no mass.
    low = jnp.maximum(lower, jnp.minimum(upper, 0) - 40)
    high = jnp.minimum(upper, jnp.maximum(lower, 0) + 40)
    # JAX 0.10's own has no gradient far in a tail. The left tail keeps its digits.
    low, high = jnp.where(low > 0, -high, low), jnp.where(low > 0, -low, high)
    is_tail = high < -1
    outer, inner = (
        log_ndtr(jnp.where(is_tail, end, safe)) for end, safe in ((low, -2), (high, -1))
    )
    central = (erf(high / math.sqrt(2)) - erf(low / math.sqrt(2))) / 2
    log_mass = jnp.where(is_tail, inner, 0) + jnp.log(
        jnp.where(is_tail, -jnp.expm1(outer - inner), central)
    )
    return stats.norm.logpdf(x) - log_mass


def _triangular(x: Any, left: Any, mode: Any, right: Any) -> Any:
    rises = (x < mode) | (mode == right)
    height = jnp.where(rises, x - left, right - x) / jnp.where(rises, mode - left, right - mode)
    return jnp.log(2 * height / (right - left))


def _up_the_slope(x: Any, offset: Offset, left: Any, mode: Any, right: Any) -> tuple[Any, Any]:
    """Near an end of a triangle, the density is in proportion to the distance."""
    excess = jnp.zeros_like(x)
    for end, side in ((left, 1), (right, -1)):
        is_near = offset.is_at(end) & (offset.sign == side) & (abs(x - end) < abs(mode - end) / 4)
        half = jnp.where(is_near, abs(mode - end) / 2, 1)
        excess += jnp.where(is_near, jnp.log(half) - offset.log_from(end), 0)
        x = jnp.where(is_near, end + side * half, x)
    return x, excess


def _f(x: Any, m: Any, n: Any) -> Any:
    scale = m / 2 * jnp.log(m / n) - betaln(m / 2, n / 2)
    return scale + xlogy(m / 2 - 1, x) - (m + n) / 2 * jnp.log1p(m / n * x)


def _maxwell(x: Any) -> Any:
    return (_LOG_2 - _LOG_PI) / 2 + 2 * jnp.log(jnp.abs(x)) - x**2 / 2


def _weibull(x: Any, scale: Any, k: Any) -> Any:
    log_x = jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))
    return _weibull_of_log(log_x, scale, k) - jnp.where((x == 0) & (k == 1), x / scale, 0)


def _weibull_of_log(log_x: Any, scale: Any, k: Any) -> Any:
    t, is_zero = log_x - jnp.log(scale), log_x == -jnp.inf
    hazard = jnp.where(is_zero, 0, quiet_exp(k * jnp.where(is_zero, 0, t)))
    return jnp.log(k / scale) + _times(k - 1, t) - hazard


def _wald(x: Any, mean: Any) -> Any:
    return -(_LOG_2 + _LOG_PI + 3 * jnp.log(x) + (x / mean - 1) * (1 / mean - 1 / x)) / 2


def _generalized_normal(x: Any, p: Any) -> Any:
    """At 0 a power below 1 has no finite slope, which must not reach the gradient in `p`."""
    return stats.gennorm.logpdf(jnp.where(x == 0, 1, x), p) + (x == 0)


def _ball(x: Any, p: Any) -> Any:
    d = x.shape[-1]
    return gammaln(1 + d / p) - d * (_LOG_2 + gammaln(1 + 1 / p)) + 0 * x.sum(-1)


def _dirichlet(x: Any, alpha: Any) -> Any:
    """JAX's density takes no batch of parameters, and rejects sums that are off by rounding."""
    x, is_large = x + ((x == 0) & (alpha == 1)), alpha.sum(-1) > LARGE
    usual = (xlogy(alpha - 1, x) - gammaln(alpha)).sum(-1) + gammaln(alpha.sum(-1))
    is_large &= ((x > 0) & (x < 1)).all(-1)
    x = jnp.where(is_large[..., None], x, 0.5)
    large = multinomial_term(alpha, x) + (jnp.log(alpha) - jnp.log(x)).sum(-1)
    return jnp.where(is_large, large - jnp.log(alpha.sum(-1)), usual)


def _off_simplex(x: Any, alpha: Any) -> Any:
    rounding = 4 * math.sqrt(x.shape[-1]) * jnp.finfo(x.dtype).eps
    return (jnp.abs(x.sum(-1) - 1) > rounding) | ((x == 0) & (alpha > 1)).any(-1)


def _some_of_dirichlet(kept: np.ndarray, alpha: Any) -> Any:
    """The marginal of some coordinates. The others act as one, with the sum of their `alpha`."""
    others = np.setdiff1d(np.arange(alpha.shape[-1]), kept)
    alpha = jnp.concatenate([alpha[..., kept], alpha[..., others].sum(-1, keepdims=True)], -1)
    return _OPEN_DIRICHLET, [alpha]


def _completed(x: Any) -> Any:
    return jnp.concatenate([x, jnp.maximum(1 - x.sum(-1, keepdims=True), 0)], -1)


def _open_dirichlet_of_log(log_x: Any, alpha: Any) -> Any:
    near = jnp.where(log_x < _TINY, _TINY, log_x)
    rest = _times(alpha[..., :-1] - 1, log_x - near).sum(-1)
    return _dirichlet(_completed(jnp.exp(near)), alpha) + rest


def _some_of_normal(kept: np.ndarray, mean: Any, cov: Any) -> Any:
    return LAWS["multivariate_normal"], [mean[..., kept], cov[..., kept, :][..., kept]]


def _multivariate_normal(x: Any, mean: Any, cov: Any) -> Any:
    return stats.multivariate_normal.logpdf(x, mean.astype(x.dtype), cov.astype(x.dtype))


def _middle(x: Any, low: Any, *others: Any) -> Any:
    return low / 2 + others[-1] / 2


DIRICHLET = Law(
    _dirichlet,
    ("alpha",),
    (0, 1),
    _off_simplex,
    lambda x, alpha: 1 / alpha.shape[-1],
    lambda alpha: (alpha > 0).all(-1),
    Measure.SIMPLEX,
    event_ndims=1,
    parameter_ndims=(1,),
    marginal=_some_of_dirichlet,
)
_OPEN_DIRICHLET = dataclasses.replace(
    DIRICHLET,
    log_prob=lambda x, alpha: _dirichlet(_completed(x), alpha),
    vanishes=lambda x, alpha: _off_simplex(_completed(x), alpha),
    measure=Measure.VOLUME,
    of_log=_open_dirichlet_of_log,
)
COMPLEX_NORMAL = Law(lambda z: -_LOG_PI - z.real**2 - z.imag**2)

LAWS: dict[str, Law] = {
    "normal": Law(stats.norm.logpdf, is_even=True),
    "laplace": Law(stats.laplace.logpdf, is_even=True),
    "logistic": Law(stats.logistic.logpdf, is_even=True),
    "gumbel": Law(lambda x: -x - quiet_exp(-x)),
    "cauchy": Law(lambda x: -_LOG_PI - _log1p_square(x), is_even=True, decay=lambda: 2),
    "t": Law(_student, ("df",), usable=positive, is_even=True, decay=lambda df: df + 1),
    "generalized_normal": Law(_generalized_normal, ("p",), usable=positive),
    "loggamma": Law(_loggamma, ("a",), usable=positive),
    "double_sided_maxwell": Law(
        lambda x, loc, scale: _maxwell((x - loc) / scale) - jnp.log(2 * jnp.abs(scale)),
        ("loc", "scale"),
        vanishes=lambda x, loc, scale: x == loc,
        point=lambda x, loc, scale: loc + scale,
        usable=lambda loc, scale: scale != 0,
    ),
    "exponential": _on_half_line(stats.expon.logpdf, vanishes=None),
    "gamma": _on_half_line(_gamma, "a", _at_zero(1), lambda a: a - 1),
    "chisquare": _on_half_line(_chisquare, "df", _at_zero(2), lambda df: df / 2 - 1),
    "f": dataclasses.replace(
        _on_half_line(_f, "dfnum dfden", _at_zero(2), lambda m, n: m / 2 - 1),
        decay=lambda m, n: n / 2 + 1,
    ),
    "maxwell": _on_half_line(_maxwell, power=lambda: 2),
    "rayleigh": _on_half_line(
        lambda x, s: jnp.log(x) - 2 * jnp.log(s) - (x / s) ** 2 / 2, "scale", power=lambda s: 1
    ),
    "wald": _on_half_line(_wald, "mean"),
    "weibull_min": dataclasses.replace(
        _on_half_line(_weibull, "scale concentration", lambda x, _, k: (x == 0) & (k > 1)),
        of_log=_weibull_of_log,
    ),
    "lognormal": dataclasses.replace(
        _on_half_line(lambda x, s: stats.norm.logpdf(jnp.log(x), 0, abs(s)) - jnp.log(x), "sigma"),
        usable=lambda sigma: sigma != 0,
        of_log=lambda log_x, s: stats.norm.logpdf(log_x, 0, abs(s)) - log_x,
    ),
    "pareto": Law(stats.pareto.logpdf, ("b",), (1, None), usable=positive, decay=lambda b: b + 1),
    "beta": Law(
        _beta,
        ("a", "b"),
        (0, 1),
        lambda x, a, b: ((x == 0) & (a > 1)) | ((x == 1) & (b > 1)),
        lambda *_: 0.5,
        positive,
        of_log=_power_law(_beta, lambda a, b: a - 1),
        mirror=lambda a, b: (b, a),
    ),
    "uniform": Law(
        # JAX's own adds the width back to the lower end, and may then miss the upper one.
        lambda x, low, high: 0 * x - jnp.log(high - low),
        ("minval", "maxval"),
        ("minval", "maxval"),
        point=_middle,
        usable=jnp.less,
    ),
    "truncated_normal": Law(
        _truncated_normal,
        ("lower", "upper"),
        ("lower", "upper"),
        point=lambda x, lower, upper: jnp.clip(0.0, lower, upper),
        usable=jnp.less,
    ),
    "triangular": Law(
        _triangular,
        ("left", "mode", "right"),
        ("left", "right"),
        lambda x, left, mode, right: ((x == left) | (x == right)) & (x != mode),
        _middle,
        lambda left, mode, right: (left <= mode) & (mode <= right) & (left < right),
        inwards=_up_the_slope,
    ),
    "ball": Law(
        _ball,
        ("p",),
        (-1, 1),
        lambda x, p: (jnp.abs(x) ** p[..., None]).sum(-1) > 1 + 4 * jnp.finfo(x.dtype).eps,
        lambda *_: 0,
        positive,
        event_ndims=1,
    ),
    "dirichlet": DIRICHLET,
    "multivariate_normal": Law(
        _multivariate_normal,
        ("mean", "cov"),
        event_ndims=1,
        parameter_ndims=(1, 2),
        marginal=_some_of_normal,
    ),
}
# Takes the uniform law's place in a mixture, so that a point where two intervals meet counts once.
HALF_OPEN_UNIFORM = dataclasses.replace(LAWS["uniform"], vanishes=lambda x, low, high: x == high)
