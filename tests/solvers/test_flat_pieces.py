"""The value of a flat piece is invalid, however the steps after it round."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import matrix, points
from jax import lax, nn
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

SLOW = pytest.mark.slow
A = matrix(4, 4)
# Each is flat at -1, and has a slope between 0.4 and 0.6.
FLATS = {
    "maximum": lambda x: jnp.maximum(x, 1e-5),
    "minimum": lambda x: jnp.minimum(1 - x, 0.9),
    "clip": lambda x: jnp.clip(x, 0.1, 0.9),
    "relu": lambda x: nn.relu(x) + 0.1,
    "where": lambda x: jnp.where(x > 0.2, x, 0.17),
    "hinges": lambda x: nn.relu(x) / 3 + jnp.exp(jnp.clip(x, 0.1, 0.5)) / 7,
    "hard sigmoid": lambda x: nn.hard_sigmoid(9 * x - 4.5) / 1.1 + 0.03,
    "lone point": lambda x: jnp.where(x == -1, 0.23, x),
    "in a scan": lambda x: lax.map(lambda x: jnp.clip(x, 0.1, 0.9), x),
    "table": lambda x: jnp.interp(x, np.float32([0, 0.3, 1]), np.float32([0.1, 0.3, 0.9])).astype(
        x.dtype
    ),
}


def mixed(x):
    return jnp.asarray(A, x.dtype) @ x


def coupling(x):
    h = jnp.tanh(jnp.asarray(A[:2, :2], x.dtype) @ x[2:])
    return jnp.concatenate([x[2:], x[:2] * jnp.exp(h) + h[::-1]])


cubic = jh.custom_inverse(lambda x: x + x**3)


@cubic.def_inverse_unary
def _bisection(y):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        below = middle + middle**3 < y
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    return lax.fori_loop(0, 60, halve, (0 * y - 2, 0 * y + 2))[1]


LATER = {
    "log": jnp.log,
    "logit": lambda x: jnp.log(x) - jnp.log1p(-x),
    "affine": lambda x: 3 * x + 0.7,
    "there and back": lambda x: (x + 3) * 1.1 - 3.3,
    "tanh": lambda x: jnp.tanh(x + 0.3),
    "softplus": nn.softplus,
    "cube": lambda x: (x**3 * 3 + 0.1) / 7,
    "matrix": mixed,
    "region": lambda x: x + mixed(x) / 3 + 1,
    "cumsum": lambda x: jnp.cumsum(x[::-1] + 0.3),
    "couplings": lambda x: coupling(coupling(coupling(x))),
    "scan": lambda x: lax.fori_loop(0, 3, lambda _, x: coupling(x), x),
    "cond": lambda x: lax.cond(jnp.array(True), jnp.exp, jnp.sinh, x),
    "search": lambda x: x + jnp.exp(x) - 1,
    "pieces": lambda x: nn.elu(x - 0.7),
    "autoregression": lambda x: x + jnp.tanh(jnp.asarray(np.tril(A, -1), x.dtype) @ x),
    "contraction": lambda x: x + jnp.sin(mixed(x)) / 4,
    "bisection": lambda x: jnp.log(cubic(x) + 1),
}
TYPES = [jnp.float32, jnp.float64, jnp.bfloat16]


def cases():
    """Each later step in each type, with the flat functions in turn."""
    pairs = itertools.product(LATER, TYPES)
    for i, ((later, dtype), flat) in enumerate(zip(pairs, itertools.cycle(FLATS))):
        yield pytest.param(flat, later, dtype, marks=SLOW if i not in (2, 7, 21) else ())


@pytest.mark.sample(1)
@pytest.mark.parametrize(("flat", "later", "dtype"), list(cases()))
@pytest.mark.slow
def test_a_flat_value_is_invalid_and_others_are_not(flat, later, dtype):
    def f(x):
        return LATER[later](FLATS[flat](x))

    x = points(256, 4, low=0.4, high=0.6)
    x[np.arange(128), np.arange(128) % 4] = -1
    assume = ["contractive"] * (later == "contraction") + ["monotone"] * (flat == "table")
    with jax.enable_x64(dtype == jnp.float64):
        x = jnp.asarray(x, dtype)
        y = jax.jit(jax.vmap(f))(x)
        inverse = jax.jit(jh.inverse_and_ildj(f, event_ndims=1, assume=assume))
        found, ildj = (np.float64(own) for own in inverse(y))
    assert np.isnan(found[:128]).all()
    assert np.isnan(ildj[:128]).all()
    assert np.isfinite(ildj[128:]).all()
    same(found[128:], np.float64(x[128:]), 64 * float(jnp.finfo(dtype).eps))


def floored_log(x, floor=1e-5):
    return jnp.log(jnp.maximum(x, floor))


def test_without_jit_and_close_to_the_edge():
    inverse = jh.inverse_and_ildj(floored_log)
    assert np.isnan(inverse(floored_log(-1.0))).all()
    np.testing.assert_allclose(inverse(floored_log(1.0001e-5))[0], 1.0001e-5, 2e-6)


@pytest.mark.slow
def test_values_of_any_size_stay_valid():
    x = np.float32([1e-30, 1e30])
    np.testing.assert_allclose(jh.inverse(lambda x: 3 * nn.relu(x))(3 * x), x, 1e-6)


@pytest.mark.parametrize(
    ("f", "dtype", "valid"),
    [
        (lambda x: nn.sigmoid(nn.relu(x)), jnp.float32, 15),
        pytest.param(lambda x: jnp.tanh(jnp.clip(x, -7, 7)), jnp.float32, 5, marks=SLOW),
        pytest.param(lambda x: jnp.maximum(x, 1e-3) * 3e-3, jnp.float16, 2e-3, marks=SLOW),
    ],
)
def test_later_steps_that_saturate_or_underflow(f, dtype, valid):
    found = jax.jit(jh.inverse(f, event_ndims=0))(f(dtype([valid, -20])))
    np.testing.assert_allclose(np.float32(found), [valid, np.nan], 0.02)


@pytest.mark.slow
def test_traced_levels_and_their_gradients():
    floors = np.float32(points(200, low=1e-3, high=2))
    inverse = jh.inverse_and_ildj(floored_log, on_invalid="-inf")
    total = jax.value_and_grad(lambda y, floor: sum(inverse(y, floor=floor)), (0, 1))
    both = jax.jit(jax.vmap(total))
    values, slopes = both(floored_log(-1.0, floors), floors)
    assert (values == -np.inf).all()
    assert not np.any(slopes)
    same(both(floored_log(3.0, floors), floors)[1], (4 + 0 * floors, 0 * floors))


def test_checkify_says_why():
    error, _ = jax.jit(checkify.checkify(jh.inverse(floored_log)))(floored_log(-1.0))
    assert f"Several inputs give the same result at `max` at {__file__}" in error.get()


@SLOW
def test_a_deep_flow_does_not_widen_the_margin():
    def f(x):
        layers = lambda _, x: coupling(jnp.asarray(np.linalg.qr(A)[0], x.dtype) @ x)  # noqa: E731
        return lax.fori_loop(0, 12, layers, jnp.clip(x, 0, 1))

    x = np.float32(points(64, 4, low=0.1, high=0.9))
    x[:, 0] = np.repeat([-1, 1e-2], 32)
    found = jax.jit(jh.inverse(f, event_ndims=1))(jax.vmap(f)(x))
    assert np.isnan(found[:32]).all()
    same(found[32:], x[32:], 1e-3)


@SLOW
def test_sites_run_once():
    f = lambda x: jnp.log(jh.sow(jnp.maximum(x, 1e-5), "floored"))  # noqa: E731
    same(jh.reap(jh.inverse(f))(0.0), {"floored": 1})
    same(jh.plant(jh.inverse(f))({"floored": 2.0}, 0.0), 2)


@SLOW
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    def mapped(f):
        return jax.shard_map(f, in_specs=P("d"), out_specs=P("d"))

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        x, flat = (jax.device_put(np.float32([own, 2]), P("d")) for own in (1, -1))
        inverse = jh.inverse(floored_log)
        for g in (inverse, mapped(inverse), jh.inverse(mapped(floored_log))):
            same(jax.jit(g)(floored_log(x)), np.asarray(x))
            assert np.isnan(np.asarray(jax.jit(g)(floored_log(flat)))[0])


def scaled_floor(x):
    """A coupling whose conditioner has a site."""
    scale = jh.sow(jnp.tanh(x[0]), "scale")
    return jnp.stack([x[0], jnp.log(jnp.maximum(x[1], 0.1) * jnp.exp(scale))])


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
@pytest.mark.slow
def test_it_is_the_edited_function_whose_flat_values_are_invalid(wrap):
    def round_trip(scale, x, edited=True):
        f, plants = wrap(scaled_floor), {"scale": scale}
        y = jh.plant(f)(plants, x) if edited else f(x)
        return jh.plant(jh.inverse(f))(plants, y)[1]

    scales = np.float32(points(64, low=-2, high=0))
    each = jax.jit(jax.vmap(round_trip, (0, None, None)), static_argnums=2)
    assert np.isnan(each(scales, jnp.array([0.5, -1]), True)).all()
    # What is flat without the plant is an ordinary value with it.
    same(each(scales, jnp.array([0.5, -1]), False), 0.1 * np.exp(np.tanh(0.5) - scales), 1e-5)


@SLOW
def test_a_plant_may_move_a_value_off_a_flat_piece():
    f = lambda x: jnp.log(jh.sow(jnp.maximum(x, 1e-5), "floored"))  # noqa: E731
    same(jh.plant(jh.inverse(f))({"floored": 2.0}, f(-1.0)), 2)


@SLOW
def test_a_site_in_a_loop_with_a_flat_piece_refuses_plants():
    def f(x):
        return lax.map(lambda x: jnp.log(jh.sow(jnp.maximum(x, 0.1), "h", mode="append")), x)

    same(jh.reap(jh.inverse(f))(jnp.zeros(2)), {"h": np.ones(2)})
    with refused("'h'", "inside"):
        jh.plant(jh.inverse(f))({"h": lambda h: 2 * h}, jnp.zeros(2))


@SLOW
def test_a_plant_that_amplifies_rounding_widens_the_margin():
    def f(x):
        shift = jh.sow(1e-3 * x[0], "shift")
        return jnp.stack([jnp.exp(x[0] / 3) + 9, jnp.maximum(x[1], 0.1) + shift])

    def round_trip(x):
        plants = {"shift": lambda shift: 1e3 * shift}
        return jh.plant(jh.inverse(f))(plants, jh.plant(f)(plants, x))

    x = np.float32(points(128, 2, low=0.2, high=0.3))
    x[:64, 1] = -1
    found = jax.jit(jax.vmap(round_trip))(x)
    assert np.isnan(found[:64]).all()
    same(found[64:], x[64:], 1e-4)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_a_steep_plant_that_keeps_the_size_of_a_value_widens_the_margin(wrap):
    def f(x):
        shift = wrap(lambda a: jh.sow(a, "shift"))(x[0])
        return jnp.stack([jnp.exp(x[0] / 3), jnp.maximum(x[1], 0.1) + shift])

    def round_trip(x):
        plants = {"shift": lambda shift: 1 + jnp.sin(1e3 * shift) / 2}
        return jh.plant(jh.inverse(f))(plants, jh.plant(f)(plants, x))

    x = np.float32(points(128, 2, low=0.2, high=0.3))
    x[:64, 1] = -1
    found = jax.jit(jax.vmap(round_trip))(x)
    assert np.isnan(found[:64]).all()
    np.testing.assert_allclose(found[64:], x[64:], atol=1e-3)


REPLACING = {
    "nan_to_num": lambda x: jnp.nan_to_num(jnp.log(x), nan=-3.0, neginf=-2.0),
    "isfinite": lambda x: jnp.where(jnp.isfinite(jnp.log(x)), jnp.log(x), 0),
    "isnan, and a step that rounds": lambda x: jnp.where(jnp.isnan(y := jnp.sqrt(x)), 1, y) / 3 + 1,
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", REPLACING)
def test_what_replaces_an_undefined_value_is_a_flat_piece(name):
    f, xs = REPLACING[name], jnp.array([-1.0, 0.5, 2.0])
    found = jax.jit(jh.inverse(f, event_ndims=0))(f(xs))
    same(found, [np.nan, 0.5, 2], 1e-5)
    same(jnp.isnan(jh.call_and_ldj(f, event_ndims=0)(xs)[1]), [True, False, False])


def test_a_test_for_nan_that_never_holds_makes_no_flat_piece():
    same(jh.inverse(lambda x: jnp.nan_to_num(2 * x))(0.0), 0.0)
