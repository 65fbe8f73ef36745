"""Functions of one number that take a search, proved monotone or assumed to be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import check, check_derivatives, each, points, table
from jax import lax, nn
from jax.experimental import checkify
from jax.scipy import special
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X, K = points(6, low=-3, high=3), points(6, seed=1, low=0.2, high=2)
EVEN = np.arange(6) % 2 == 0


def lambert(x):
    return x + jnp.exp(x)


PROVED = {
    "x + exp(x)": lambert,
    "falling": lambda x: jnp.exp(-x) - x**3,
    "touching zero slope": lambda x: x + jnp.sin(x),
    "kepler": lambda x: x - 0.9 * jnp.cos(x),
    "bounded": lambda x: jnp.tanh(x) + special.ndtr(x) + nn.sigmoid(2 * x),
    "softplus": lambda x: nn.softplus(x) + 0.1 * x,
    "product": lambda x: jnp.exp(x) * nn.softplus(x),
    "silu and a line": lambda x: nn.silu(x) + x / 2,
    "defined on a half-line": lambda x: jnp.log(x + 4) + jnp.sqrt(x + 4) + x,
    "defined on an interval": lambda x: jnp.arctanh(x / 4) + x,
    "pole outside its range": lambda x: jnp.exp(x) - 1 / jnp.exp(x),
    "coefficient for each": lambda x: K * x + jnp.tanh(x) * K[::-1],
    "either sign for each": lambda x: (x + jnp.tanh(x) / 2) * (K - 1) + (K - 1) * x**3,
    "mixture": lambda x: (K * nn.sigmoid(x[:, None] * K - points(6))).sum(-1),
    "stop_gradient": lambda x: x + jnp.exp(x) + 0 * lax.stop_gradient(x),
    "coupling": lambda x: jnp.where(EVEN, x, x + jnp.exp(x + jnp.sin(x @ EVEN))),
}
ASSUMED = {
    "algebraic": lambda x: x / jnp.sqrt(1 + x**2),
    "table": lambda x: jnp.interp(x, np.linspace(-4, 4, 6), np.cumsum(K)),
    "special function": lambda x: special.digamma(jnp.exp(x)),
    "steps": lambda x: x + jnp.floor(x),
    "square of a positive": lambda x: (jnp.sqrt(1 + x**2) + x) ** 2,
    "transposed": lambda x: nn.sigmoid(x.reshape(2, 3, 1) - K).mean(-1).T,
    "log of a mixture": lambda x: special.logsumexp(x[:, None] * K, -1),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(PROVED))
def test_proved(case):
    check(case, X)


@pytest.mark.slow
@pytest.mark.parametrize(**table(ASSUMED))
def test_assumed(case):
    check(case, X, assume="monotone")


NOT_MONOTONE = {
    "three roots": lambda x: x + 2 * jnp.sin(x),
    "barely": lambda x: x + 1.0001 * jnp.sin(x),
    "narrow dip": lambda x: x - 1e-3 * jnp.tanh(1e4 * (x - 3.3)),
    "far off": lambda x: x - 1e-12 * x**3,
    "pole": lambda x: x - 1 / x,
    "many poles": lambda x: x + jnp.tan(x),
    "even pole": lambda x: x + x**-2,
    "two intervals": lambda x: x + jnp.log(x**2 - 1),
    "negative base": lambda x: x**2.0 + x,
    "silu": nn.silu,
    "one bad coefficient": lambda x: x + np.float32(K) * jnp.sin(x),
    "rounded": lambda x: x.astype(jnp.bfloat16) + jnp.exp(x),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(NOT_MONOTONE))
def test_what_is_not_monotone_is_not_proved(case):
    with refused("could not prove that", "is injective"):
        jh.inverse(case)(X)


def test_a_refusal_offers_the_assumption():
    with refused("slope may change sign", 'assume="monotone"', "custom_inverse"):
        jh.inverse(ASSUMED["algebraic"])(0.5)
    with refused("no bound on the slope of `digamma`", 'assume="monotone"'):
        jh.inverse(ASSUMED["special function"])(0.5)
    with refused("slope may change sign", 'assume="monotone"'):
        jax.jit(lambda k: jh.inverse(lambda x: x / jnp.sqrt(k + x**2))(0.5))(1.0)


def test_an_assumption_does_not_excuse_what_plainly_folds():
    for f in (jnp.square, jnp.abs, jnp.floor):
        with refused("is not injective"):
            jh.inverse(f, assume="monotone")(1.0)


@pytest.mark.parametrize("assume", ["increasing", ("monotone", 1), True, {"monotone": True}])
def test_unknown_assumptions(assume):
    with refused('`assume` may hold "monotone", "contractive" and "bijective", not'):
        jh.inverse(lambert, assume=assume)


@pytest.mark.slow
def test_assumptions_in_any_container():
    for assume in (["monotone"], {"monotone", "contractive"}):
        same(jh.inverse(ASSUMED["algebraic"], assume=assume)(0.6), 0.75)


@pytest.mark.slow
def test_a_domain_makes_a_proof_possible():
    check(lambda x: x * jnp.exp(x), K, domain=(0, None))
    check(lambda x: x + 2 * jnp.sin(x), X / 2, domain=(-2, 2))
    f = lambda x: x - 1 / x  # noqa: E731
    same(each(f, np.float32([0, 1.5, 2, -1]), domain=(1, 2))[0], [1, 2, np.nan, np.nan])


@pytest.mark.slow
def test_traced_coefficients_are_checked_when_it_runs():
    f = lambda x, k: x + k * jnp.sin(x)  # noqa: E731
    inverse = jax.jit(checkify.checkify(jh.inverse_and_ildj(f)))
    error, result = inverse(f(1.0, -0.5), k=-0.5)
    assert error.get() is None
    same(result, (1, -np.log(1 - 0.5 * np.cos(1))))
    error, result = inverse(3.0, k=2.0)
    assert "do not prove it monotone" in error.get()
    assert np.isnan(result).all()
    assert np.isnan(jax.jit(jh.call_and_ldj(f))(1.0, k=2.0)[1])


@pytest.mark.slow
def test_coefficients_that_make_it_constant():
    inverse = jax.jit(jh.inverse(lambda x, k: k**2 * x + k**2 * jnp.tanh(x)))
    assert np.isnan(inverse(0.0, k=0.0))


def network(x, w, b):
    return x + jnp.tanh(x[:, None] * w + b) @ w


@pytest.mark.slow
def test_derivatives_are_implicit():
    check_derivatives(network, X, dict(w=points(4), b=points(4, seed=2)))
    check_derivatives(lambda x, k: k * x + x**3.0, X, dict(k=K), assume="monotone")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_size_of_value(dtype):
    info = np.finfo(dtype)
    sizes = np.geomspace(info.tiny * 1e3, info.max / 1e3, 300).astype(dtype)
    y = np.concatenate([-sizes, [0], sizes], dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        cubic, exponential = (
            each(f, y)[0].astype(np.longdouble) for f in (lambda x: x + x**3, lambert)
        )
    np.testing.assert_allclose(cubic + cubic**3, y, 8 * info.eps)
    slope = 1 + np.exp(exponential)
    error = np.abs(exponential + np.exp(exponential) - y) / slope
    assert (error <= 4 * info.eps * np.maximum(np.abs(exponential), 1)).all()


OUT_OF_RANGE = {
    "open edges": (lambda x: jnp.tanh(x) + nn.sigmoid(x), [2, -1, 3, -1.5], 0.5),
    "algebraic": (ASSUMED["algebraic"], [1, -1, 1.5], 0),
    "closed edge": (lambda x: x + jnp.sqrt(x), [-1e-3, -5], 2),
    "gap": (ASSUMED["steps"], [1.5, -0.5], 2.5),
    "flat ends": (ASSUMED["table"], [np.float32(K[0]), 99], 2),
    "plateau": (
        lambda x: jnp.interp(x, np.float32([-9, 0, 1, 9]), np.float32([-9, 0, 0, 8])),
        [0],
        2,
    ),
    "not finite": (lambert, [np.inf, np.nan], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(OUT_OF_RANGE))
def test_values_out_of_range(case):
    f, invalid, valid = case
    y = np.float32([valid, *invalid])
    x, ildj = each(f, y, assume="monotone")
    same(f(x[0]), valid)
    assert np.isnan([x[1:], ildj[1:]]).all()
    inverse = jh.inverse_and_ildj(f, assume="monotone", on_invalid="-inf")
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda y: sum(inverse(y)))))(y)
    assert np.isfinite(slopes[0])
    assert (values[1:] == -np.inf).all()
    assert not slopes[1:].any()


@pytest.mark.slow
def test_a_function_that_lives_far_from_the_origin():
    for f, x in [
        (lambda x: jnp.log(x - 1000) + x, 1003.0),
        (lambda x: jnp.log(-x - 50) - x, -50.5),
        (lambda x: nn.sigmoid(x - 300) + nn.sigmoid(2 * x - 601), 299.0),
        (lambda x: 1e-9 * x + jnp.tanh(1e-9 * x), 3e9),
        (lambda x: 1e9 * x + jnp.tanh(1e9 * x), -3e-9),
    ]:
        np.testing.assert_allclose(each(f, f(x), assume="monotone")[0], x, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("assume", [(), "monotone"])
def test_a_function_that_is_defined_between_traced_bounds(assume):
    def f(x, a, b):
        return jnp.log(x - a) - jnp.log(b - x)

    a = np.float32([20, 10, -110, 0, 1e-9])
    b = np.float32([30, 11, -100, 1, 2e-9])
    inverse = jh.inverse_and_ildj(f, assume=assume, reduce_ildj=False)
    x, ildj = jax.jit(inverse)(np.full(5, np.log(3), np.float32), a=a, b=b)
    np.testing.assert_allclose(x, a + 0.75 * (b - a), 1e-6)
    same(ildj, np.log(3 / 16 * (b - a)), 1e-4)


def test_slopes_stay_accurate_where_values_saturate():
    forwards = jh.call_and_ldj(lambda x: jnp.tanh(x) + nn.sigmoid(2 * x))
    same(forwards(30.0), (2, np.log(6) - 60))


@pytest.mark.slow
def test_a_kink_has_the_slope_of_one_side():
    def f(x):
        return (jnp.clip(x[..., None] - np.arange(3), 0, 1) * np.array([1, 2, 8])).sum(-1)

    x, ildj = each(f, np.float32([0, 1, 3, 11]), assume="monotone", domain=(0, 3))
    same((x, np.exp(-ildj)), ([0, 1, 2, 3], [1, 2, 8, 8]))


def test_going_forwards_takes_no_search():
    assert "while" not in str(jax.make_jaxpr(jh.call_and_ldj(lambert))(X))


@pytest.mark.slow
def test_half_precision_and_terms_for_each_element():
    x, ildj = jh.inverse_and_ildj(lambda x: lambert(x)[::-1], reduce_ildj=False)(
        jnp.bfloat16([1, 3])
    )
    assert x.dtype == jnp.bfloat16
    same(x, [0.79206, 0], 4e-3)
    same(ildj, [-np.log(4 - 0.79206), -np.log(2)], 1e-5)


@pytest.mark.slow
def test_sites_on_the_way_run_once():
    f = lambda x: x + jh.sow(jnp.exp(x), "exp")  # noqa: E731
    same(jh.reap(jh.inverse(f))(1 + np.e), {"exp": np.e})


def test_a_rule_that_declines_is_not_bypassed():
    def decline(invals, outvals, out_ildjs):
        raise jh.NonInvertibleError("not today")

    f = jh.custom_inverse(lambert)
    f.def_inverse_and_ildj(decline)
    with refused("declined: not today"):
        jh.inverse(f, assume=("monotone", "contractive"))(X)


@pytest.mark.slow
@pytest.mark.parametrize("f", [lambert, nn.elu, nn.soft_sign])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_input(f, kind):
    mesh, x = jax.make_mesh((2,), ("d",), (kind,)), points(4, 3).astype(np.float32)
    y = jax.device_put(f(x), NamedSharding(mesh, P("d")))
    ildj = -np.log(jnp.vectorize(jax.grad(f))(x)).sum()
    with jax.set_mesh(mesh):
        same(jax.jit(jh.inverse_and_ildj(f))(y), (x, ildj), 1e-5)
        local = jax.shard_map(jh.inverse(f), in_specs=P("d"), out_specs=P("d"))
        same(jax.jit(local)(y), x, 1e-5)
