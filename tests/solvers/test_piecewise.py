"""Functions that branch on their own input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import operations, refused, same
from jacobians import around, check, check_derivatives, each, matrix, points, table
from jax import lax, nn
from jax.experimental import checkify

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X = points(8, low=-3, high=3)
EVEN = np.arange(8) % 2 == 0


def leaky_tanh(x):
    slope = float(np.cosh(1.5) ** -2)
    line = slope * x + jnp.sign(x) * float(np.tanh(1.5) - 1.5 * slope)
    return jnp.where(jnp.abs(x) >= 1.5, line, jnp.tanh(x))


def three_ways(x):
    index = (x > -1).astype(int) + (x > 1)
    return lax.switch(index, [lambda x: 2 * x + 1, lambda x: x, lambda x: x**2], x)


# With their joins.
CONTINUOUS = {
    "leaky_relu": (nn.leaky_relu, [0]),
    "elu": (nn.elu, [0]),
    "selu": (nn.selu, [0]),
    "celu": (lambda x: nn.celu(x, 2.0), [0]),
    "softsign": (nn.soft_sign, [0]),
    "symlog": (lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)), [0]),
    "maximum": (lambda x: jnp.maximum(x, x / 3 + 0.7), [1.05]),
    "hinges": (lambda x: nn.relu(x - 0.3) - nn.relu(-x - 1.1) + x / 7, [0.3, -1.1]),
    "abs and a line": (lambda x: jnp.abs(x - 0.7) - 2 * x, [0.7]),
    "leaky clamp": (lambda x: lax.clamp(-1.0, x, 2.0) + x / 10, [-1, 2]),
    "leaky tanh": (leaky_tanh, [-1.5, 1.5]),
    "squared test": (lambda x: jnp.where(jnp.exp(x) > 2, 2 * x - float(np.log(2)), x), [np.log(2)]),
    "searched piece": (lambda x: jnp.where(x > 0, x + jnp.expm1(x), x), [0]),
    "cond": (jnp.vectorize(lambda x: lax.cond(x < 0.0, jnp.tanh, lambda x: 3 * x, x)), [0]),
    "switch": (jnp.vectorize(three_ways), [-1, 1]),
}
OTHERS = {
    "signed power": lambda x: jnp.sign(x) * jnp.abs(x) ** 1.7,
    "signed root": lambda x: jnp.sign(x) * jnp.sqrt(jnp.abs(x)),
    "signed square": lambda x: x * jnp.abs(x),
    "wide clip": lambda x: jnp.clip(x, -4, 4),
    "relu of a shift": lambda x: nn.relu(x + 4),
    "jump": lambda x: x + jnp.sign(x),
    "swapped halves": lambda x: jnp.where(x > 0, -jnp.exp(x), jnp.exp(x)),
    "ratio": lambda x: (2 * x + 1) / (x - 5),
    "piecewise": lambda x: jnp.piecewise(x, [x < 0, x > 1], [jnp.arctan, jnp.exp, jnp.sinh]),
    "select": lambda x: jnp.select([x < -1, x < 1], [x - 1, 2 * x], x + 1),
    "two conditions": lambda x: jnp.where((x > -1) & ~(x > 1), 2 * x, x + jnp.sign(x)),
    "slope for each": lambda x: nn.leaky_relu(x, np.linspace(0.1, 2, 8)),
    "masked": lambda x: jnp.where(EVEN, x, nn.leaky_relu(x, jnp.exp(jnp.sin(x @ EVEN)))),
    "network": lambda x: nn.elu(matrix(8, 8) @ nn.leaky_relu(matrix(8, 8, seed=1) @ x, 0.2)),
    "half-spaces": lambda x: lax.cond(x.sum() > 0, lambda: 2 * x, lambda: x / 3),
    "planar": lambda x: x + nn.leaky_relu(x @ points(8) - 0.3, 0.2) * points(8),
}


@pytest.mark.parametrize(**table({k: f for k, (f, _) in CONTINUOUS.items()} | OTHERS))
def test_inverts(case):
    check(case, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(**table(CONTINUOUS))
@pytest.mark.slow
def test_on_and_around_the_joins(case, dtype):
    f, joins = case
    x, eps = around(joins, dtype), np.finfo(dtype).eps
    with jax.enable_x64():
        sides = [x.astype(float) + step for step in (-64 * eps, 64 * eps)]
        slopes = np.log(np.abs([jax.vmap(jax.grad(f))(side) for side in sides]))
    with jax.enable_x64(dtype == np.float64):
        found, ildj = each(f, jax.jit(f)(x))
    np.testing.assert_allclose(found, x, 0, 64 * eps)
    # On a join it is the slope of one side, and never a mean.
    assert np.abs(slopes + ildj).min(0).max() < 1e3 * eps


def test_a_cond_on_a_scalar_input():
    for x in (-0.4, 0.8):
        check(lambda x: lax.cond(x > 0, jnp.sinh, jnp.tanh, x), np.float64(x))


def bent(x, at, slope):
    return jnp.where(x > at, x - at, slope * jnp.expm1(x - at))


@pytest.mark.slow
def test_traced_joins_and_slopes_have_derivatives():
    check_derivatives(bent, X, dict(at=points(8, seed=1), slope=np.float64(0.4)))


@pytest.mark.slow
def test_branches_of_a_whole_array_have_derivatives():
    check_derivatives(lambda x, w: x + nn.leaky_relu(x @ w, 0.2) * w, X[:3], dict(w=points(3)))


# Each with values that have one preimage, those preimages, and values that have none or several.
PARTLY = {
    "relu": (nn.relu, [1e-30, 2], [1e-30, 2], [0, -1]),
    "clip": (lambda x: jnp.clip(x, -1, 1), [-0.99, 0], [-0.99, 0], [-1, 1, 2]),
    "hard_sigmoid": (nn.hard_sigmoid, [0.5, 0.75], [0, 1.5], [0, 1]),
    "dead zone": (lambda x: jnp.sign(x) * nn.relu(jnp.abs(x) - 1), [-1, 2], [-2, 3], [0]),
    "elu": (nn.elu, [0], [0], [-1, -2]),
    "softsign": (nn.soft_sign, [0, -0.5], [0, -1], [1, -1, 3]),
    "gap": (lambda x: jnp.where(x >= 0, x + 1, x), [1, -1], [0, -1], [0, 0.5]),
    "lone point": (lambda x: x + jnp.sign(x), [0, 2], [0, 1], [1, -1, 0.5]),
    "overlap": (lambda x: jnp.where(x > 0, x - 1, x), [-2, 1], [-2, 2], [-0.5, 0]),
    "moved point": (lambda x: jnp.where(x == 0, 5.0, x), [1], [1], [5, 0]),
    "zigzag": (lambda x: x - 2 * jnp.clip(x, -1, 1), [2, -2], [4, -4], [0, 0.5, 1, -1]),
    "half a fold": (lambda x: jnp.where(x > 0, x, -jnp.tanh(x)), [2], [2], [0.5, -1]),
}


@pytest.mark.parametrize(**table(PARTLY))
@pytest.mark.slow
def test_only_a_single_preimage_gives_a_number(case):
    f, ys, xs, invalid = case
    found, ildj = each(f, np.float32([*ys, *invalid]))
    np.testing.assert_allclose(found[: len(xs)], xs, 1e-6)
    assert np.isfinite(ildj[: len(xs)]).all()
    assert np.isnan([found[len(xs) :], ildj[len(xs) :]]).all()


@pytest.mark.parametrize(**table(PARTLY))
def test_a_density_has_zero_gradients_where_it_is_zero(case):
    f, ys, _, invalid = case
    inverse = jh.inverse_and_ildj(f, on_invalid="-inf")
    total = jax.jit(jax.vmap(jax.value_and_grad(lambda y: 3 * inverse(y)[0] + inverse(y)[1])))
    values, slopes = total(np.float32([ys[-1], *invalid]))
    assert np.isfinite(values[0])
    assert np.isfinite(slopes[0])
    assert slopes[0] != 0
    assert (values[1:] == -np.inf).all()
    assert not slopes[1:].any()


@pytest.mark.slow
def test_going_forwards_an_input_with_a_rival_has_no_log_det():
    forwards = jax.jit(jh.call_and_ldj(PARTLY["zigzag"][0], event_ndims=0))
    same(forwards(np.float32([0.5, 2, 4]))[1], [np.nan, np.nan, 0])
    same(jh.call_and_ldj(nn.relu, event_ndims=0)(np.float32([-1, 0, 1]))[1], [np.nan, np.nan, 0])
    same(jh.call_and_ldj(nn.elu)(-200.0), (-1, -200))


def test_a_traced_slope_may_fold_or_flatten():
    inverse = jax.jit(lambda y, slope: jh.inverse(nn.leaky_relu)(y, negative_slope=slope))
    got = [inverse(y, slope) for y, slope in [(-1.0, 0.5), (1.0, -0.5), (-1.0, -0.5), (0.0, 0.0)]]
    same(np.array(got), [-2, np.nan, np.nan, np.nan])


def test_branches_of_a_whole_array_that_overlap_give_no_number():
    inverse = jax.jit(jh.inverse(lambda x: lax.cond(x.sum() > 0, jnp.negative, lambda x: x, x)))
    assert np.isnan([inverse(np.float32([-1, -2])), inverse(np.float32([1, 2]))]).all()


@pytest.mark.slow
def test_a_branch_for_each_row_is_refused_with_a_remedy_that_works():
    f, x = OTHERS["half-spaces"], np.float32([[1, 2], [-3, 1]])
    y = jax.vmap(f)(x)
    with pytest.raises(jh.NonInvertibleError, match=r"each row takes a branch.*`event_ndims`"):
        jh.inverse(jax.vmap(f))(y)
    same(jh.inverse_and_ildj(f, event_ndims=1)(y), (x, -2 * np.log([2, 1 / 3])))
    same(jax.vmap(jh.inverse(f))(y), x)


@pytest.mark.slow
def test_a_domain_removes_a_rival():
    same(jh.inverse(PARTLY["zigzag"][0], domain=(-1, 1))(np.float32([0.5, 1])), [-0.5, -1])
    same(jh.inverse(lambda x: jnp.where(x > 0, x, -2 * x), domain=(None, 0))(4.0), -2)


def test_checkify_says_what_is_wrong():
    inverse = jax.jit(checkify.checkify(jh.inverse(nn.relu)))
    assert inverse(1.0)[0].get() is None
    assert "Several inputs give the same result at `max`" in inverse(0.0)[0].get()
    assert "outside the range of `max`" in inverse(-1.0)[0].get()


def hinges(x, t):
    return x + sum(nn.relu(x - knot) for knot in t)


@pytest.mark.slow
def test_refusals_say_which_part_fails():
    with refused("could not prove", "one of its pieces cannot be inverted", "`sin`", "monotone"):
        jh.inverse(lambda x: jnp.where(x > 0, x, jnp.sin(x)))(1.0)
    with refused("the comparison in `gt`", "cannot be inverted"):
        jh.inverse(lambda x: jnp.where(jnp.sin(x) > 0, x, 2 * x))(1.0)
    with refused("operand of `gt`", "may have a pole", "domain="):
        jh.inverse(lambda x: jnp.where(1 / x > 1, x, 2 * x))(1.0)
    with refused("more than 64 pieces", 'assume="monotone"'):
        jax.jit(jh.inverse(lambda x, t: hinges(x, t) + jnp.sin(x) / 2))(1.0, t=jnp.ones(7))
    for assume in (), "monotone":  # Straight pieces make a spline, which may have any number.
        same(jax.jit(jh.inverse(hinges, assume=assume))(9.0, t=jnp.ones(7)), 2)


def test_pieces_need_no_loop():
    assert "while" not in operations(jh.inverse_and_ildj(nn.selu), X)


@pytest.mark.slow
def test_half_precision_and_terms_for_each_element():
    x, ildj = jh.inverse_and_ildj(nn.elu, reduce_ildj=False)(jnp.bfloat16([-0.5, 2]))
    assert x.dtype == jnp.bfloat16
    same(x, [-np.log(2), 2], 4e-3)
    same(ildj, [np.log(2), 0])
