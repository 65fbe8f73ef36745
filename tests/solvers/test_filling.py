"""Loops that fill an array or sweep over it, which are inverted through their fixed point."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import causal
from helpers import refused, same
from jacobians import check, check_derivatives, points, table
from jax import lax, nn
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

N = 6
Z, W = points(N), points(3, N, N, seed=1) / 2
LOWER = np.tri(N, k=-1, dtype=bool)


def made(x, w, mask=LOWER):
    h = nn.relu(x @ jnp.where(mask | np.eye(len(mask), dtype=bool), w[0], 0).T + 0.3)
    return h @ jnp.where(mask, w[1], 0).T, jnp.tanh(h @ (mask * w[2]).T)


def sweep(x, z, w, mask):
    shift, log_scale = made(x, w, mask)
    return shift + jnp.exp(log_scale) * z


def sampled(z, w, mask=LOWER):
    def fill(i, x):
        shift, log_scale = made(x, w, mask)
        return x.at[..., i].set(shift[..., i] + jnp.exp(log_scale[..., i]) * z[..., i])

    return lax.fori_loop(0, len(mask), fill, jnp.zeros_like(z))


def picked(z, w, mask=LOWER):
    return lax.fori_loop(0, N, lambda i, x: x.at[i].set(sweep(x, z, w, mask)[i]), jnp.zeros(N))


def selected(z, w, mask=LOWER):
    def fill(x, i):
        return jnp.where(jnp.arange(N) == i, sweep(x, z, w, mask), x), None

    return lax.scan(fill, jnp.zeros(N), np.arange(N))[0]


def scanned(z, w, mask=LOWER):
    def fill(x, row):
        shift, log_scale = jnp.stack(made(x, w, mask), -1)[row[0]]
        return x.at[row[0]].set(shift + jnp.exp(log_scale) * row[1]), None

    return lax.scan(fill, jnp.ones(N), (jnp.arange(N), z))[0]


def swept(z, w, mask=LOWER, count=None):
    count = count or len(mask)
    return lax.fori_loop(0, count, lambda _, x: sweep(x, z, w, mask), jnp.zeros_like(z))


def unrolled(z, w, mask=LOWER, count=None, sweep=sweep):
    x = jnp.zeros_like(z)
    for _ in range(count or len(mask)):
        x = sweep(x, z, w, mask)
    return x


def checkpointed(z, w, mask=LOWER):
    return unrolled(z, w, mask, sweep=jax.checkpoint(sweep))


FLOWS = [sampled, picked, selected, scanned, swept, unrolled, checkpointed]


def program(f, *args, **kwargs):
    return jax.jit(jh.inverse_and_ildj(f)).lower(*args, **kwargs).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("flow", FLOWS)
def test_the_density_of_a_sampler_takes_one_pass(flow):
    check(flow, Z, kwargs=dict(w=W))
    text = program(flow, Z, w=W)
    assert text.count("dot_general") == 3
    assert "while" not in text
    assert f"{N}x{N}x{N}" not in text


@pytest.mark.slow
@pytest.mark.parametrize("flow", [sampled, unrolled])
def test_traced_masks_and_batches(flow):
    check(flow, points(2, N), kwargs=dict(w=W, mask=LOWER))


@pytest.mark.slow
def test_derivatives():
    def flow(z, w):
        def fill(i, x):
            h = jnp.tanh((LOWER * w) @ x)
            return x.at[i].set(h[i] + jnp.exp(h[i]) * z[i])

        return lax.fori_loop(0, N, fill, jnp.zeros(N))

    check_derivatives(flow, Z, dict(w=W[0]))


@pytest.mark.slow
def test_a_scan_over_samplers():
    def flow(z, w):
        return lax.scan(lambda z, w: (swept(sampled(z, w[0])[::-1], w[1]), None), z, w)[0]

    check(flow, Z, kwargs=dict(w=points(2, 2, 3, N, N) / 3))


LEAKING = LOWER.copy()
LEAKING[2, 3] = True


@pytest.mark.parametrize(
    ("mask", "traced"), [(LEAKING, False), (LOWER | np.eye(N, dtype=bool), False), (LEAKING, True)]
)
def test_a_network_that_reads_unwritten_elements_sees_them_unwritten(mask, traced):
    if traced:
        check(scanned, Z, kwargs=dict(w=W, mask=mask))
    else:
        check(lambda z, w: picked(z, w, mask), Z, kwargs=dict(w=W))


@pytest.mark.slow
@pytest.mark.parametrize("flow", [swept, unrolled])
def test_too_few_sweeps_are_not_taken_for_the_fixed_point(flow):
    def f(z):
        return flow(z, 2 * np.abs(W[:, :3, :3]), LOWER[:3, :3], count=2)

    check(f, np.abs(Z[:3]))


@pytest.mark.parametrize("flow", [swept, unrolled])
def test_sweeps_that_have_a_cycle_are_refused(flow):
    with refused("could not prove"):
        jh.inverse(lambda z: flow(z, W[:, :3, :3], ~np.eye(3, dtype=bool)))(Z[:3])


@pytest.mark.slow
@pytest.mark.parametrize(("mask", "count"), [(LEAKING, 2 * N), (LOWER, N - 1)])
def test_traced_masks_that_reach_no_fixed_point_give_no_number(mask, count):
    def f(z, mask):
        return swept(z, W, mask, count)

    z = points(2, N)
    error, (x, ildj) = jax.jit(checkify.checkify(jh.inverse_and_ildj(f)))(z, mask=mask)
    assert "do not let its steps reach a fixed point" in error.get()
    assert np.isnan([*x.ravel(), ildj]).all()
    assert np.isnan(jax.jit(jh.call_and_ldj(f))(z, mask=mask)[1])


@pytest.mark.slow
def test_rounds_that_differ_are_not_one_loop():
    def f(z):
        x = jnp.zeros(N)
        for i in range(N):
            x = z + jnp.tanh((LOWER * W[0]) @ x * (2 if i == 3 else 1))
        return x

    check(f, Z)


# Recurrences


def loop(step, first=1, start=lambda e: jnp.zeros_like(e).at[0].set(e[0])):
    return lambda e, a: lax.fori_loop(first, len(e), lambda t, x: step(x, t, e, a), start(e))


def with_state(e, a):
    def step(t, carry):
        x, variance = carry
        variance = 0.1 + a * x[t - 1] ** 2 + variance / 2
        return x.at[t].set(jnp.sqrt(variance) * e[t]), variance

    return lax.fori_loop(0, len(e), step, (jnp.zeros_like(e), 1.0))[0]


def with_hidden_array(e, a):
    def step(t, carry):
        x, h = carry
        h = h.at[t].set(jnp.tanh(a * h[t - 1] + x[t - 1]))
        return x.at[t].set(h[t] + e[t]), h

    return lax.fori_loop(0, len(e), step, (jnp.zeros_like(e),) * 2)[0]


def recorded(e, a):
    def step(t, carry):
        x = a * carry[0] + e[t]
        return x, carry[1].at[t].set(x)

    return lax.fori_loop(0, len(e), step, (0.0, jnp.empty_like(e)))[1]


def padded(e, a):
    def step(t, x):
        return x.at[t + 2].set(a * jnp.sin(lax.dynamic_slice(x, [t], [2])).prod() + e[t])

    return lax.fori_loop(0, len(e), step, jnp.ones(len(e) + 2))[2:]


def backwards(e, a):
    def step(x, t):
        return lax.dynamic_update_index_in_dim(x, a * jnp.sin(x[t + 1]) + x[t], t, 0), None

    return lax.scan(step, e, jnp.arange(len(e) - 1), reverse=True)[0]


def pairs(e, a):
    def step(t, x):
        x = x.at[t, 0].set(a * x[t - 1, 1] + e[2 * t])
        return x.at[t, 1].set(jnp.exp(jnp.sin(x[t, 0])) * e[2 * t + 1])

    return lax.fori_loop(0, len(e) // 2, step, jnp.ones((len(e) // 2, 2))).ravel()


RECURRENCES = {
    "first order": loop(lambda x, t, e, a: x.at[t].set(a * x[t - 1] + e[t])),
    "wraps around": loop(lambda x, t, e, a: x.at[t].set(a * x[t - 2] + e[t]), 0, jnp.ones_like),
    "noise scales": loop(lambda x, t, e, a: x.at[t].set(a + (2 + jnp.cos(x[t - 1])) * e[t])),
    "in place": loop(lambda x, t, e, a: x.at[t].add(a * jnp.sin(x[t - 1])), start=lambda e: e),
    "in place, linear": loop(lambda x, t, e, a: x.at[t].add(a * x[t - 1]), start=lambda e: e),
    "multiplies": loop(lambda x, t, e, a: x.at[t].mul(2 + a * jnp.sin(x[t - 1])), 1, jnp.sinh),
    "from its input": loop(lambda x, t, e, a: x.at[t].set(a * x[t - 1] + e[t]), 1, lambda e: e),
    "reads all": loop(lambda x, t, e, a: x.at[t].set(a * jnp.sin(x.sum()) + e[t])),
    "with a state": with_state,
    "with a hidden array": with_hidden_array,
    "recorded": recorded,
    "padded": padded,
    "backwards": backwards,
    "two writes": pairs,
    "moving average": loop(lambda x, t, e, a: x.at[t].set(a * x[t - 1] + e[t] + e[t - 1] / 3)),
}


@pytest.mark.parametrize(**table(RECURRENCES))
def test_recurrences(case):
    check(case, points(8), kwargs=dict(a=0.6))


def branching(x, t, e, a):
    return x.at[t].set(lax.cond(t > 0, lambda: a * x[t - 1] + e[t], lambda: e[t]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [RECURRENCES["first order"], backwards, with_state, loop(branching, 0, jnp.zeros_like)]
)
def test_the_program_does_not_grow_with_the_length(f):
    assert len({program(f, points(n), a=0.6).count("\n") for n in (3000, 6000)}) == 1
    e = jnp.asarray(points(6000) / 2)
    same(jax.jit(lambda e: jh.inverse(f)(f(e, 0.6), a=0.6))(e), e, 1e-5)


@pytest.mark.slow
def test_a_loop_whose_steps_are_independent_has_a_term_for_each_element():
    f = loop(lambda x, t, e, a: x.at[t].set(jnp.exp(e[::-1][t])), 0, jnp.zeros_like)
    y, terms = jax.jit(jh.call_and_ldj(f, reduce_ildj=False))(Z, a=0)
    same((terms, jax.jit(jh.ildj(f, reduce_ildj=False))(y, a=0)), (Z, -Z))


@pytest.mark.slow
def test_rows_of_a_path():
    def path(noise, start):
        def step(t, x):
            return x.at[t + 1].set(x[t] + jnp.tanh(W[0] @ x[t]) + (np.eye(N) + W[1] / 4) @ noise[t])

        return lax.fori_loop(0, 4, step, jnp.zeros((5, N)).at[0].set(start))

    check(
        path,
        points(4, N),
        kwargs=dict(start=Z),
        expected=4 * np.linalg.slogdet(np.eye(N) + W[1] / 4)[1],
    )


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda x, t, e, a: x.at[t].set(x[t - 1] + e[t] ** 2), ["not injective", "`integer_pow`"]),
        (lambda x, t, e, a: x.at[t].set(x[t - 1] + e[t // 2]), ["unresolved"]),
        (lambda x, t, e, a: x.at[t // 2].set(x[t - 1] + e[t]), ["too long to write out"]),
    ],
)
def test_long_loops_that_lose_information_are_refused(step, words):
    with refused(*words):
        jh.inverse(loop(step))(points(2000), a=0.5)


@pytest.mark.slow
def test_an_invalid_event_has_no_gradient():
    f = loop(lambda x, t, e, a: x.at[t].set(a * x[t - 1] + jnp.exp(e[t])))

    def total(a, y):
        return jax.jit(jh.ildj(f, event_ndims=1, on_invalid="-inf"))(y, a=a)

    y = np.array([[1.0, 2, 3], [1, 0, 3]])
    same(total(0.5, y), np.array([-np.log(3), -np.inf]))
    same(jax.jacrev(total)(0.5, y), np.array([1 / 1.5 + 1, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["filled", "swept", "unrolled"])
def test_sows_run_as_in_the_function_and_refuse_plants(flow):
    def net(x):
        return jh.sow(jnp.tanh((LOWER * W[0]) @ x), "h", mode="append")

    f = {
        "filled": loop(lambda x, t, e, a: x.at[t].set(net(x)[t] + e[t]), 0, jnp.zeros_like),
        "swept": loop(lambda x, t, e, a: net(x) + e, 0, jnp.zeros_like),
        "unrolled": lambda e, a: unrolled(e, W, sweep=lambda x, z, *_: net(x) + z),
    }[flow]
    z = jnp.asarray(Z)
    y, reaps = f(z, 0), jh.reap(f)(z, 0)
    for transformed, value in [(jh.inverse(f), y), (jh.call_and_ldj(f), z)]:
        same(jax.jit(jh.reap(transformed))(value, a=0), reaps, 1e-5)
        with pytest.raises(jh.HarvestError, match="invert"):
            jax.jit(jh.plant(transformed))(reaps, value, a=0)


@pytest.mark.slow
def test_a_sharded_batch():
    f, e = functools.partial(RECURRENCES["first order"], a=0.5), jnp.asarray(points(2, N))
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,))
    y = jax.device_put(jax.vmap(f)(e), NamedSharding(mesh, P("d")))
    inverse = jh.inverse(f, event_ndims=1)
    with jax.set_mesh(mesh):
        same(jax.jit(inverse)(y), e, 1e-5)
        same(jax.jit(jax.shard_map(inverse, in_specs=P("d"), out_specs=P("d")))(y), e, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", causal.PROVED)
def test_generated_families(name):
    f = causal.PROVED[name](np.random.default_rng(0), 8)
    check(f, points(8), kwargs=dict(p=points(16, seed=1)))


@pytest.mark.parametrize("name", causal.LOSSY)
def test_generated_near_misses(name):
    f, x, p = causal.LOSSY[name](np.random.default_rng(0), 8), points(8), points(16, seed=1)
    assert np.linalg.matrix_rank(jax.jit(jax.jacfwd(f))(x, p), 1e-5) < 8
    with pytest.raises(jh.NonInvertibleError):
        jh.inverse(f)(x, p=p)
