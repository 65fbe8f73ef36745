"""Splines invert by their closed form, however they are spelled, and only if they are monotone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import closed_forms
from generated.closed_forms import BINS, EDGE, FINDERS, TAKERS, rational, spline, swapped, tables
from helpers import refused, same
from jacobians import around, check, check_derivatives, each, log_det, points, table
from jax import lax, nn
from jax.experimental import checkify

import jaxharvest as jh

X, P = np.array([-2.7, -1.4, -0.3, 0.2, 0.9, 1.7, 3.1, 0.6]), points(8)
EVEN = np.arange(8) % 2 == 0
XS, YS = np.array([-3.0, -1, 0.5, 1, 4]), np.array([-2.0, -1.5, 1, 2, 2.5])


def every_bin(x, p):
    """Works out each bin's formula, and gives those with a mask of the bin that holds `x`."""
    xs, ys, slopes = tables(p)
    t = (x[:, None] - xs[:-1]) / jnp.diff(xs)
    own = ys[:-1] + rational(jnp.clip(t, 0, 1), jnp.diff(ys), jnp.diff(xs), slopes[:-1], slopes[1:])
    return own, (x[:, None] >= xs[:-1]) & (x[:, None] < xs[1:])


def masked_sum(x, p):
    own, mask = every_bin(x, p)
    return jnp.where(mask.any(-1), (own * mask).sum(-1), x)


def picked_last(x, p):
    own, mask = every_bin(x, p)
    return jnp.where(mask.any(-1), jnp.take_along_axis(own, mask.argmax(-1)[:, None], 1)[:, 0], x)


def blended(x, p):
    inside = (x > -1.999999) & (x < 1.999999)
    return inside * spline(x, *tables(p)) + (1 - inside) * x


def even_bins(x, p):
    ys, place = tables(p)[1], (x + EDGE) / (2 * EDGE) * BINS
    k = jnp.clip(jnp.floor(place).astype(int), 0, BINS - 1)
    return ys[k] + (place - k) * (ys[k + 1] - ys[k])


def scaled(x, p):
    xs, ys, _ = tables(p)
    inside = (x >= -1) & (x <= 1)
    safe = jnp.where(inside, x, 0)
    return jnp.where(inside, jnp.interp((safe + 1) / 2, xs / 4 + 0.5, ys / 2), x)


def no_tails(x, p):
    xs, ys, _ = tables(p)
    k = FINDERS["count"](xs, x / 2)
    return ys[k] + jnp.clip((x / 2 - xs[k]) / jnp.diff(xs)[k], 0, 1) * jnp.diff(ys)[k]


def padded_widths(x, p):
    xs, ys, _ = tables(p)
    k = FINDERS["count"](xs, x)
    return ys[k] + (x - xs[k]) / (jnp.diff(xs)[k] + 1e-6) * jnp.diff(ys)[k]


def coupling(x, p, mask=EVEN):
    raw = jnp.sin(points(8, 8, 8) @ jnp.where(mask, x, 0) + p)
    return jnp.where(mask, x, jax.vmap(lambda x, raw: spline(x, *tables(raw)))(x, raw))


def autoregressive(x, p):
    raw = jnp.sin((points(8, 8, 8) * np.tri(8, k=-1)[:, None]) @ x + p)
    return jax.vmap(lambda x, raw: spline(x, *tables(raw)))(x, raw)


def usual(x, p):
    return spline(x, *tables(p))


def spelled(find, take):
    return lambda x, p: spline(x, *tables(p), FINDERS[find], TAKERS[take])


SPELLINGS = {
    "linear": lambda x, p: closed_forms.linear(x, *tables(p)[:2]),
    **{
        f"{find}, {take}": spelled(find, take)
        for find, take in zip(FINDERS, [*TAKERS, "one-hot"], strict=True)
    },
    "masked sum": masked_sum,
    "picked last": picked_last,
    "blended": blended,
    "even bins": even_bins,
    "scaled": scaled,
    "no tails": no_tails,
    "padded widths": padded_widths,
    "constant table": lambda x, p: jnp.interp(x, XS, YS) + p,
    "falling, extrapolated": lambda x, p: jnp.interp(
        x, tables(p)[0], -tables(p)[1], "extrapolate", "extrapolate"
    ),
    "hinges": lambda x, p: x + nn.relu(x[:, None] - p) @ jnp.exp(p),
    "quadratic piece": lambda x, p: jnp.where(x < p[0], x, x + (x - p[0]) ** 2),
    "coupling": coupling,
    "traced mask": lambda x, p: coupling(x, p, p > 0),
    "autoregressive": autoregressive,
    "layers": lambda x, p: lax.scan(lambda x, p: (usual(x, p)[::-1], None), x, p * XS[:2, None])[0],
}


@pytest.mark.slow
@pytest.mark.sample(0)
@pytest.mark.parametrize(**table(SPELLINGS))
def test_any_spelling(case):
    @jax.jit
    def both(x, p):
        return jh.inverse_and_ildj(case)(case(x, p), p=p), (x, -log_det(case, x, p=p))

    with jax.enable_x64():
        same(*both(X, P), 1e-9)


@pytest.mark.slow
def test_a_table_inverts_inside_its_range():
    x, ildj = each(lambda x: jnp.interp(x, XS, YS), np.float32([-1.75, 1, 2.25, -2, 2.5, 3]))
    same(x[:3], np.float32([-2, 0.5, 2.5]))
    same(ildj[::2][:2], np.log(np.float32([4, 6])))
    assert np.isnan([x[3:], ildj[3:]]).all()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_domain_includes_the_ends_of_a_table():
    f, ends = lambda x: jnp.interp(x, XS, YS), np.float32([-3, 4])
    expected = np.log(np.float32([4, 6]))
    same(each(f, f(ends), domain=(-3, 4)), (ends, expected))
    same(jh.call_and_ldj(f, domain=(-3, 4), reduce_ildj=False)(ends)[1], -expected)
    assert np.isnan(jh.call_and_ldj(f, event_ndims=0)(np.float32([-4, 5]))[1]).all()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_derivatives():
    check_derivatives(usual, X[:3], dict(p=P))


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_on_and_around_the_knots(dtype):
    p = jnp.asarray(P, dtype)
    x = jnp.asarray(around(np.float32(tables(p)[0]), np.float32), dtype)
    found, ildj = each(functools.partial(usual, p=p), usual(x, p))
    assert found.dtype == dtype
    assert np.isfinite(ildj).all()
    np.testing.assert_allclose(
        np.float32(found), np.float32(x), 0, 16 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.slow
@pytest.mark.sample(0)
@pytest.mark.parametrize(**table(closed_forms.PROVED))
def test_the_generated_families(case):
    check(case(np.random.default_rng(0), 8), X, kwargs=dict(p=P))


@pytest.mark.slow
@pytest.mark.sample(0)
@pytest.mark.parametrize(**table(closed_forms.LOSSY))
def test_near_misses_give_no_number(case):
    f = case(np.random.default_rng(0), 8)

    def both(x, p):
        inverse = jh.inverse_and_ildj(f, event_ndims=1)
        return inverse(f(x, p)[None], p=p), jh.call_and_ldj(f)(x, p=p)[1]

    try:
        results = jax.jit(both)(np.float32(X), np.float32(P))
    except jh.NonInvertibleError:
        return
    assert all(np.isnan(own).all() for own in jax.tree.leaves(results))


@pytest.mark.slow
@pytest.mark.unoptimised
def test_knots_out_of_order_say_so():
    def f(x, xs, ys):
        return jnp.interp(x, xs, ys)

    inverse = jax.jit(checkify.checkify(jh.inverse(f)))
    for xs, ys in ((swapped(XS), YS), (XS, swapped(YS))):
        error, x = inverse(2.25, xs=xs, ys=ys)
        assert np.isnan(x)
        assert "Put the knots in order" in error.get()
        with refused("could not prove", __file__, "Put its knots in order"):
            jh.inverse(f)(2.25, xs=xs, ys=ys)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_an_invalid_spline_has_zero_gradients():
    def density(ys, y):
        f = lambda x: spline(x, tables(P)[0], ys, tables(P)[2])  # noqa: E731
        return sum(jh.inverse_and_ildj(f, on_invalid="-inf")(y))

    good = tables(P)[1]
    both = jax.vmap(jax.value_and_grad(density, (0, 1)), (0, None))
    values, (slopes, own) = jax.jit(both)(jnp.stack([good, swapped(good), 0 * good]), 0.3)
    assert np.isfinite(values[0])
    assert slopes[0].any()
    assert (values[1:] == -np.inf).all()
    assert not slopes[1:].any()
    assert not own[1:].any()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_lone_point_and_a_pole_are_seen():
    def lone(x, p):
        return jnp.where(x == p[0], 0.0, usual(x, p))

    def pole(x, p):
        xs, ys, slopes = tables(p)
        return spline(x, xs, ys, slopes.at[2].set(-40))

    def hidden(x, p):  # Past the table's end, a NaN picks a piece that falls.
        return jnp.where(jnp.isnan(jnp.take(p[:2], (x > 3) * 2)), -x, usual(x, p))

    for f in (lone, pole, hidden):
        assert np.isnan(jax.jit(jh.inverse(f))(0.0, p=P))


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("ends", [(-5.0, 7.0), (2.25, 2.25)])
def test_a_table_with_ends_of_its_own(ends):
    ys = np.float32([-1.75, 2.375, *ends, -3, 3])
    x, ildj = each(lambda x: jnp.interp(x, XS, YS, *ends), ys)
    same((x[:2], ildj[:2]), (np.float32([-2, 3.25]), np.log(np.float32([4, 6]))))
    assert np.isnan([x[2:], ildj[2:]]).all()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_periodic_table_says_so():
    with refused("could not prove", "periodic", "Leave out the period"):
        jh.inverse(lambda x: jnp.interp(x, XS, YS, period=8.0))(0.0)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_knots_out_of_order_at_an_end():
    inverse = jax.jit(jh.inverse(lambda x, xs: jnp.interp(x, xs, YS)))
    assert np.isnan(inverse(1.5, xs=XS[[1, 0, 2, 3, 4]]))


def circular(x, p, scale=1.0):
    return (scale * usual(x, p) + 3 * p[0]) % (2 * EDGE)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_circular_spline():
    def both(x, p, scale):
        options, y = dict(domain=(-EDGE, EDGE), event_ndims=0), circular(x, p, scale)
        found, ildj = jh.inverse_and_ildj(circular, **options)(y, p=p, scale=scale)
        ldj = jh.call_and_ldj(circular, **options)(x, p=p, scale=scale)[1]
        return found, -ildj, ldj

    x, run = np.float32(np.linspace(-EDGE, EDGE, 32, endpoint=False) + 0.01), jax.jit(both)
    slopes = jax.jit(jax.vmap(jax.grad(circular), (0, None, None)))
    for scale in (1.0, -1.0, 0.5):
        expected = np.log(abs(slopes(x, P, scale)))
        same(run(x, P, scale), (x, expected, expected), 1e-4)
    assert np.isnan(run(x, P, 1.01)).all()
    with refused("more than one period"):
        jh.inverse(functools.partial(circular, p=P, scale=1.01), domain=(-EDGE, EDGE))(1.0)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_derivatives_of_a_circular_spline():
    def loss(p):
        x, ildj = jh.inverse_and_ildj(circular, domain=(-EDGE, EDGE))(circular(at, p), p=p)
        return x + ildj + jnp.log(jax.grad(circular)(at, p))

    at = jnp.float32(0.3)
    same(jax.jit(jax.grad(loss))(P), np.zeros(8), 1e-4)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_lanes_of_vectors(axes):
    def f(x, p):
        return jax.vmap(usual)(x, p)

    def both(x, y, p):
        return jh.inverse_and_ildj(f)(y, p=p), (x, -log_det(f, x, p=p))

    x, p = np.float32(points(2, 3)), np.float32(points(2, 3, 8))
    x, p = (own if axis == 0 else own[0] for own, axis in zip((x, p), axes, strict=True))
    same(*jax.jit(jax.vmap(lambda x, p: both(x, f(x, p), p), axes))(x, p), 1e-4)


def test_a_cubic_spline_is_refused():
    with refused("could not prove", 'assume="monotone"'):
        jh.inverse(lambda x: x**3 + jnp.asarray(XS)[jnp.searchsorted(XS, x)] * x)(1.0)


def test_an_assumption_adds_no_search():
    jaxpr = jax.make_jaxpr(jh.inverse(usual, assume="monotone"))(0.3, p=P)
    assert str(jaxpr).count("while[") == 1


@pytest.mark.slow
@pytest.mark.sample(0)
@pytest.mark.parametrize("i", range(3))
def test_both_sides_of_the_benchmark_agree(i):
    import splines

    with jax.enable_x64():
        params, ys = splines.parameters(np.random.default_rng(0)), 3 * points(4, splines.SIZE)
        ours, by_hand = splines.steps(*list(splines.SPLINES.values())[i])
        same(*(tuple(jax.tree.leaves(step(params, ys))) for step in (ours, by_hand)), 1e-6)
