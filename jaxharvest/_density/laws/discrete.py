"""The laws that have a mass function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats
from jax.scipy.special import gammaln

from ..digits.offsets import quiet_exp
from .large import beyond, binomial_term, large_poisson_term, multinomial_term
from .law import Law, Measure, real

_NEGLIGIBLE = -1e30  # A logarithm of zero that keeps gradients finite.

_counting = functools.partial(Law, measure=Measure.COUNT, whole=True)


@jax.custom_jvp
def log_weight(p: Any) -> Any:
    """`log`, with no slope at 0."""
    return jnp.log(p)


log_weight.defjvps(lambda dot, _, p: dot * ((p != 0) / (p + (p == 0))))


def _bernoulli(x: Any, p: Any) -> Any:
    """JAX's mass function has no gradient where `p` is 0 or 1."""
    p = jnp.where(p < 0, 0, jnp.where(p > 1, 1, p))
    return jnp.log(jnp.where(x, p, 1)) + jnp.log1p(-jnp.where(x, 0, p))


def _poisson(k: Any, rate: Any) -> Any:
    mass = beyond(k, stats.poisson.logpmf, large_poisson_term, real(k), rate + (rate == 0))
    return jnp.where(rate == 0, -rate, mass)


def _poisson_of_log(k: Any, log_rate: Any) -> Any:
    def usual(k: Any, log_rate: Any) -> Any:
        return k * jnp.where(k == 0, 0, log_rate) - quiet_exp(log_rate) - gammaln(k + 1)

    size = jnp.where(jnp.abs(log_rate) < 60, k, 0)
    return beyond(
        size, usual, lambda k, log: large_poisson_term(k, jnp.exp(log)), real(k), log_rate
    )


def _geometric(k: Any, p: Any) -> Any:
    return jnp.where(k == 1, jnp.log(p), stats.geom.logpmf(real(k), jnp.where(k == 1, 0.5, p)))


def _binomial(k: Any, n: Any, p: Any) -> Any:
    n, is_sure = jnp.floor(n), (p == 0) | (p == 1)
    large = lambda k, n, p: binomial_term(k, n - k, p)  # noqa: E731
    mass = beyond(n, stats.binom.logpmf, large, real(k), n, jnp.where(is_sure, 0.5, p))
    return jnp.where(is_sure, -n * jnp.where(p == 0, p, 1 - p), mass)


def _multinomial(k: Any, n: Any, p: Any) -> Any:
    """JAX's mass function takes no batch, and no counts in floats."""
    return multinomial_term(real(k), p / p.sum(-1, keepdims=True))


def _picked(k: Any, table: Any) -> Any:
    return jnp.take_along_axis(table, k[..., None], -1, mode="clip")[..., 0]


def _not_a_category(k: Any, table: Any) -> Any:
    return k >= table.shape[-1]


def _integers(k: Any, first: Any, last: Any) -> Any:
    span = lax.bitcast_convert_type(last - first, f"u{k.itemsize}")
    return jnp.broadcast_to(-jnp.log1p(span.astype(float)), k.shape)


def _look_up(rows: Any, table: Any) -> tuple[Any, Any]:
    """For each row, the first of the table's that equals it, and how many do."""
    if table.shape[1] > 1:
        equal = (rows[:, None] == table).all(-1)
        return equal.argmax(1), equal.sum(1)
    order = jnp.argsort(table[:, 0], stable=True)
    first, end = (jnp.searchsorted(table[order, 0], rows[:, 0], side) for side in ("left", "right"))
    return order[jnp.minimum(first, len(table) - 1)], end - first


def _one_by_one(rows: Any, table: Any, logits: Any) -> Any:
    """The mass of drawing these rows in turn from the table, each in proportion to its weight."""
    (ids, copies), (kinds, alike) = _look_up(rows, table), _look_up(table, table)
    order = jnp.argsort(ids, stable=True)
    earlier = jnp.arange(len(ids)) - jnp.searchsorted(ids[order], ids[order])
    left = copies - jnp.zeros_like(earlier).at[order].set(earlier)
    share = 1 - jnp.bincount(ids, length=len(table))[kinds] / alike
    weights = jnp.maximum(logits, _NEGLIGIBLE)
    unused = jnp.where(share > 0, weights + jnp.log(jnp.where(share > 0, share, 1)), _NEGLIGIBLE)
    totals = lax.cumlogsumexp(jnp.append(weights[ids], jax.nn.logsumexp(unused)), reverse=True)
    terms = jnp.log(jnp.maximum(left, 1)) + weights[ids] - totals[:-1]
    mass = jnp.where(((left > 0) & (logits[ids] != -jnp.inf)).all(), terms.sum(), -jnp.inf)
    # Of equal rows with unequal weights, it is unknown which is left.
    return jnp.where((logits == logits[kinds]).all(), mass, jnp.nan)


_in_turn = jnp.vectorize(_one_by_one, signature="(m,d),(n,d),(n)->()")


def _first_rows(kept: np.ndarray, *parameters: Any) -> Any:
    return (WEIGHTED_ROWS, parameters) if kept[-1] == len(kept) - 1 else None


SHUFFLED_ROWS: Law = Law(
    lambda rows, table: _in_turn(rows, table, jnp.zeros(table.shape[-2])),
    ("table",),
    measure=Measure.COUNT,
    event_ndims=2,
    parameter_ndims=(2,),
    marginal=lambda kept, table: (SHUFFLED_ROWS, [table]),
)
WEIGHTED_ROWS = dataclasses.replace(
    SHUFFLED_ROWS,
    log_prob=_in_turn,
    parameters=("table", "logits"),
    parameter_ndims=(2, 1),
    marginal=_first_rows,
)
CATEGORICAL = _counting(
    lambda k, logits: _picked(k, jax.nn.log_softmax(real(logits))),
    ("logits",),
    (0, None),
    _not_a_category,
    lambda *_: 0,
    parameter_ndims=(1,),
)
PROPORTIONAL = dataclasses.replace(
    CATEGORICAL,
    log_prob=lambda k, p: jnp.log(_picked(k, p) / p.sum(-1)),
    parameters=("p",),
    vanishes=lambda k, p: _not_a_category(k, p) | (_picked(k, p) == 0),
    point=lambda k, p: p.argmax(-1),
    usable=lambda p: (p >= 0).all(-1),
)
INTEGERS = _counting(
    _integers, ("first", "last"), ("first", "last"), point=lambda k, first, last: first
)

LAWS: dict[str, Law] = {
    "bernoulli": _counting(
        _bernoulli,
        ("p",),
        vanishes=lambda x, p: jnp.where(x, p <= 0, p >= 1),
        point=lambda x, p: p > 0.5,
    ),
    "rademacher": _counting(
        lambda x: 0 * real(x) - np.log(2), support=(-1, 1), vanishes=lambda x: x == 0
    ),
    "poisson": _counting(
        _poisson,
        ("lam",),
        (0, None),
        lambda k, rate: (rate == 0) & (k > 0),
        lambda *_: 0,
        lambda rate: rate >= 0,
    ),
    "geometric": _counting(
        _geometric,
        ("p",),
        (1, None),
        lambda k, p: (p == 1) & (k > 1),
        usable=lambda p: (p > 0) & (p <= 1),
    ),
    "binomial": _counting(
        _binomial,
        ("n", "p"),
        (0, "n"),
        lambda k, n, p: ((p == 0) & (k > 0)) | ((p == 1) & (k < jnp.floor(n))),
        lambda k, n, p: jnp.where(p == 1, jnp.floor(n), 0),
        lambda n, p: (n >= 0) & (p >= 0) & (p <= 1),
    ),
    "multinomial": _counting(
        _multinomial,
        ("n", "p"),
        (0, None),
        lambda k, n, p: (k.sum(-1) != n) | ((k > 0) & (p == 0)).any(-1),
        lambda k, n, p: n[..., None] * jax.nn.one_hot(p.argmax(-1), p.shape[-1]),
        lambda n, p: (n >= 0) & (n % 1 == 0) & (p >= 0).all(-1),
        event_ndims=1,
        parameter_ndims=(0, 1),
    ),
}

# For a law whose parameter is the result of this function, the same law in terms of the operand.
OF_LINK: dict[Law, tuple[str, Law]] = {
    LAWS["bernoulli"]: (
        "logistic",
        _counting(lambda x, a: jax.nn.log_sigmoid(jnp.where(x, a, -a)), ("logits",)),
    ),
    LAWS["poisson"]: (
        "exp",
        _counting(_poisson_of_log, ("log_rate",), (0, None), point=lambda *_: 0),
    ),
}


def _times(count: Any, lack: Any) -> Any:
    """Either may be infinite. A NaN that is counted also reaches the derivative."""
    lack = jnp.where(count == 0, 0, lack)
    return jnp.where(jnp.isnan(lack), jnp.nan, count) * lack


def _corrected(law: Law, outcomes: Callable[..., Any]) -> Law:
    """The law with two more parameters, which are added to `log(p)` and to `log(1 - p)`.

    They restore the digits that `p` has lost next to 0 or 1. `outcomes` gives the numbers of
    successes and failures.
    """

    def log_prob(k: Any, *parameters: Any) -> Any:
        *own, of_success, of_failure = parameters
        successes, failures = outcomes(real(k), *own)
        extra = _times(successes, of_success) + _times(failures, of_failure)
        return law.log_prob(k, *own) + jnp.sum(extra, range(-law.event_ndims, 0))

    def as_before(f: Any) -> Any:
        return f and (lambda *args: f(*args[:-2]))

    others = {name: as_before(getattr(law, name)) for name in ("vanishes", "point", "usable")}
    names = (*law.parameters, "of_success", "of_failure")
    ndims = (*law.own_ndims, *law.own_ndims[-1:] * 2)
    return dataclasses.replace(
        law, log_prob=log_prob, parameters=names, parameter_ndims=ndims, **others
    )


# In these laws a tiny `p` matters only through `log(p)`. So it is raised to a size that floats
# hold, and the logarithm is corrected.
RAISED: dict[Law, Law] = {
    law: _corrected(law, lambda k, *_: (k, 0)) for law in (LAWS["poisson"], LAWS["multinomial"])
}
CORRECTED: dict[Law, Law] = {
    LAWS["bernoulli"]: _corrected(LAWS["bernoulli"], lambda k, p: (k, 1 - k)),
    LAWS["binomial"]: _corrected(LAWS["binomial"], lambda k, n, p: (k, jnp.floor(n) - k)),
    LAWS["geometric"]: _corrected(LAWS["geometric"], lambda k, p: (1, k - 1)),
}
