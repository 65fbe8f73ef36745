"""Derivatives of a custom inverse that decides, and ties too many unknowns for a cheap Jacobian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, refused, same
from jacobians import points
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

SLOW = pytest.mark.slow
N = 80
X = np.float32(points(N))


def cubic(x):
    return x**3 + 3 * x


def root(d):
    return 2 * jnp.sinh(jnp.arcsinh(d / 2) / 3)


def bisect(d):
    """Its bracket moves with `d`, so its written derivative is 1."""
    x = d
    for step in range(18):
        x = x - jnp.sign(cubic(x) - d) * 4 / 2**step
    return x


def polished(d):
    """Its written first derivative is right, and its second is not."""
    x = lax.stop_gradient(root(d))
    return x - (cubic(x) - d) / (3 * x**2 + 3)


INVERSES = {
    "cases": lambda d: jnp.where(d > 0, root(d), -root(-d)),
    "bisection": bisect,
    "one element searches": lambda d: root(d).at[7].set(bisect(d[7])),
    "slightly off": lambda d: root(d) + (d - lax.stop_gradient(d)) / 200,
    "wild": lambda d: root(d) + 1e30 * (d - lax.stop_gradient(d)),
    "not a number": lambda d: root(d) + jnp.sqrt(d - lax.stop_gradient(d)),
    "polished": polished,
}


def inverse(y, scale, *, f_inv, wrap=True):
    def undo(y):
        return f_inv(jnp.diff(y / scale, prepend=0))

    f = jh.custom_inverse(lambda x: scale * jnp.cumsum(cubic(x)))
    f.def_inverse_unary(undo)
    return jh.inverse(f)(y) if wrap else undo(y)


def both(name):
    exact = functools.partial(inverse, f_inv=root, wrap=False)
    return functools.partial(inverse, f_inv=INVERSES[name]), exact


def gradient(g):
    return jax.grad(lambda *args: jnp.sin(g(*args)).sum(), (0, 1))


Y = np.cumsum(cubic(X))


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", INVERSES)
def test_the_gradient_is_true_whatever_is_written(name):
    same(*(jax.jit(gradient(g))(2 * Y, 2.0) for g in both(name)), 1e-3)


@SLOW
@pytest.mark.parametrize("name", ["cases", "bisection"])
def test_forward_mode_with_rows_of_any_size(name):
    scale = np.float32(10 ** np.linspace(-3, 3, N))
    same(*(jax.jit(jax.jacfwd(g))(scale * Y, scale) * scale for g in both(name)), 1e-3)


@SLOW
def test_second_derivatives():
    def curvature(g):
        return jax.jit(lambda *args: jax.jvp(gradient(g), args, (X, 1.0)))(2 * Y, 2.0)

    same(*map(curvature, both("polished")), 1e-3)


@SLOW
def test_each_lane_on_its_own_and_cotangents_of_any_size():
    def pulled(g):
        _, back = jax.vjp(lambda y: g(y, 1.0), Y)
        return jax.vmap(lambda size: back(size * X)[0])(sizes)

    sizes = np.float32([1e-25, 0, 1e25])
    found, expected = (jax.jit(pulled, static_argnums=0)(g) for g in both("slightly off"))
    same(found[::2] / sizes[::2, None], expected[::2] / sizes[::2, None], 1e-4)
    assert not found[1].any()


@SLOW
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_in_a_shard_map(kind):
    ours, exact = both("slightly off")
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        mapped = jax.shard_map(ours, in_specs=(P("d"), P()), out_specs=P("d"))
        found = jax.jit(gradient(mapped))(jax.device_put(np.tile(Y, 2), P("d")), 1.0)
    by_y, by_scale = gradient(exact)(Y, 1.0)
    same(jax.device_get(found), (np.tile(by_y, 2), 2 * by_scale), 1e-3)


@SLOW
def test_after_a_flat_piece():
    f = jh.custom_inverse(lambda x: jnp.cumsum(cubic(x)))
    f.def_inverse_unary(lambda y: INVERSES["cases"](jnp.diff(y, prepend=0)))
    g = jax.jit(jh.inverse(lambda x: f(jnp.maximum(x, -3))))
    same(g(Y), X, 1e-4)
    assert np.isnan(g(f(jnp.asarray(X).at[40].set(-3)))).all()


@SLOW
def test_a_singular_jacobian_is_loud():
    f = jh.custom_inverse(lambda x: jnp.cumsum(x**3))
    f.def_inverse_unary(lambda y: jnp.cbrt(jnp.abs(jnp.diff(y, prepend=0))))
    slopes = jax.grad(lambda y: jh.inverse(f)(y).sum())
    error, found = jax.jit(checkify.checkify(slopes))(jnp.arange(float(N)))
    assert np.isnan(found).all()
    assert "custom_jvp" in error.get()


@SLOW
def test_a_log_det_that_rounds_beside_a_smooth_inverse():
    def terms(y):
        return -jnp.log(3 * root(jnp.diff(y, prepend=0)) ** 2 + 3).sum()

    f = jh.custom_inverse(lambda x: jnp.cumsum(cubic(x)))
    f.def_inverse_unary(
        lambda y: root(jnp.diff(y, prepend=0)), lambda y: jnp.round(512 * terms(y)) / 512
    )
    same(jax.jit(jax.grad(jh.ildj(f)))(Y), jax.grad(terms)(Y), 1e-4)


@SLOW
def test_many_cases_past_the_size_limit():
    def leaky(x, slope):
        return jnp.where(x > 0, x, slope * x)

    def undo(y, slope):
        for _ in range(17):
            y = leaky(y, 1 / slope)
        return jnp.diff(y, prepend=0)

    def terms(y, slope):
        return jnp.where(y > 0, 0, -17 * jnp.log(slope)).sum()

    def ours(y, slope):
        f = jh.custom_inverse(lambda x, slope: leaky(jnp.cumsum(x), slope**17))
        f.def_inverse_unary(undo, terms)
        x, ildj = jh.inverse_and_ildj(lambda x: f(x, slope=slope))(y)
        return jnp.sin(x).sum() + ildj

    def exact(y, slope):
        return jnp.sin(undo(y, slope)).sum() + terms(y, slope)

    y = np.float32(points(5000))
    same(*(jax.jit(jax.grad(g, (0, 1)))(y, 0.99) for g in (ours, exact)), 1e-4)


@SLOW
def test_a_log_det_past_the_size_limit_that_has_no_plan():
    def slopes(size_of):
        f = jh.custom_inverse(lambda x: x * jnp.linalg.norm(x))
        f.def_inverse_unary(lambda y: y / (y @ y) ** 0.25, lambda y: terms(y, size_of))
        return jax.jit(jax.grad(jh.ildj(f)))(y)

    def terms(y, size_of):
        return -jnp.log(2.0) - y.size / 4 * jnp.log(size_of(y @ y))

    y = np.float32(points(5000))
    same(slopes(jnp.abs), jax.grad(terms)(y, jnp.abs), 1e-5)
    with refused("Cannot differentiate", "5000 unknowns", "custom_jvp"):
        slopes(jnp.round)


@pytest.mark.slow
def test_without_a_square_jacobian_a_wrong_derivative_is_corrected():
    def slopes(error):
        f = jh.custom_inverse(lambda x: jax.nn.softmax(jnp.append(x, 0)))
        f.def_inverse_unary(lambda y: undo(y + error * (y - lax.stop_gradient(y))))
        return jax.grad(lambda y: jh.inverse(f, X[:2])(y).sum())(y)

    def undo(y):
        return jnp.log(y[:-1] / y[-1])

    y = jnp.array([0.2, 0.3, 0.5])
    same(jax.jit(slopes)(0.0), jax.grad(lambda y: undo(y).sum())(y), 1e-5)
    along = np.float32([1, 2, -3])  # It keeps the sum at 1.
    same(jax.jit(slopes)(0.01) @ along, jax.jit(slopes)(0.0) @ along, 1e-5)


@SLOW
def test_without_jit_later_gradients_compile_nothing():
    ours, exact = map(gradient, both("slightly off"))
    y, scales = jnp.asarray(Y), [jnp.float32(1), jnp.float32(2)]
    ours(y, scales[0])
    with compilations() as compiled:
        found = ours(y, scales[1])
    assert not compiled
    same(found, jax.jit(exact)(y, scales[1]), 1e-3)


@SLOW
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "no jit"])
def test_a_function_with_a_rule_for_reverse_mode_only(wrap):
    doubled = jax.custom_vjp(lambda w: 2 * w)
    doubled.defvjp(lambda w: (2 * w, None), lambda _, ct: (2 * ct,))

    def ours(y, scale):
        f = jh.custom_inverse(lambda x: doubled(scale) * jnp.cumsum(cubic(x)))
        f.def_inverse_unary(lambda y: polished(jnp.diff(y / doubled(scale), prepend=0)))
        return jh.inverse(f)(y)

    by_y, by_scale = jax.jit(gradient(both("polished")[1]))(2 * Y, 2.0)
    same(wrap(gradient(ours))(2 * Y, 1.0), (by_y, 2 * by_scale), 1e-3)
