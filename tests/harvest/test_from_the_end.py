"""Indices that count from the end of an append axis, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, count_to, jitted_or_not, normal, refused, same
from jax import lax

import jaxharvest as jh


def unrolled(xs):
    return jnp.stack([append(x) for x in xs])


def scanned(xs):
    return lax.map(append, xs)


def scan_then_sow(xs):
    return jnp.concatenate([scanned(xs[:2]), unrolled(xs[2:])])


def jitted_layers(xs):
    return jnp.stack([jax.jit(append)(x) for x in xs])


@jax.custom_jvp
def with_rule(x):
    return append(x)


with_rule.defjvp(lambda xs, dots: (with_rule(*xs), *dots))


def wrapped_layers(xs):
    return jnp.stack([with_rule(xs[0]), jax.checkpoint(append)(xs[1]), *unrolled(xs[2:])])


def scopes(xs):
    return jnp.stack([jax.named_call(lambda x: x * 1, name=f"l{i}")(x) for i, x in enumerate(xs)])


MODELS = [unrolled, scanned, scan_then_sow, jitted_layers, wrapped_layers]
MODELS.append(jh.tap(scopes, {"h": "l*"}))
CALLS = {
    "eager": lambda run, at, xs: run(at, xs),
    "closed over": lambda run, at, xs: jax.jit(lambda xs: run(at, xs))(xs),
    "traced": lambda run, at, xs: jax.jit(run)(at, xs),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("f", MODELS, ids=lambda f: f.__name__)
@pytest.mark.parametrize("index", [np.s_[-1], np.s_[[-3, 2], [0, -1]], np.s_[-2::-2]], ids=str)
def test_an_index_counts_from_the_end(index, f, call):
    xs = normal(4, 2)
    want = np.array(xs)
    want[index] += 5

    def run(at, xs):
        return jh.plant(f)({"h": at.add(5.0)}, xs), jh.reap(f, select={"h": at})(xs)["h"]

    same(CALLS[call](run, jh.at[index], xs), (want, np.asarray(xs)[index]))


@jitted_or_not
def test_the_function_and_its_effects_run_once(wrap):
    calls, printed = [], []

    def f(xs):
        calls.append(None)
        jax.debug.callback(printed.append, xs[0])
        ys = unrolled(xs)
        jax.debug.callback(printed.append, ys[-1])
        return ys, "text"

    run = jh.harvest(f, select=jh.at[-2])
    same(wrap(lambda xs: run({"h": jh.at[-1].set(7.0)}, xs)[1])(jnp.arange(3.0)), {"h": 1})
    jax.effects_barrier()
    assert (len(calls), sorted(printed)) == (1, [0, 7])


def test_a_numpy_buffer_is_read_when_it_is_used():
    def f(x):
        buffer = np.zeros(2, np.float32)
        for gain in (2, 3, 5):
            buffer[:] = gain
            x = append(x) * buffer + jax.nn.relu(buffer) - jnp.asarray(buffer)
            x = lax.fori_loop(0, 1, lambda _, x: x + buffer, x) - gain
        return x

    same(jh.plant(f)({"h": jh.at[-1].add(1.0)}, jnp.ones(2)), [35, 35])


def test_one_program_serves_indices_from_both_ends():
    plant, xs = jax.jit(jh.plant(unrolled)), jnp.ones(3)
    plant({"h": jh.at[0].set(0.0)}, xs)
    with compilations() as events:
        outs = np.array([plant({"h": jh.at[i].set(0.0)}, xs) for i in range(-3, 3)])
    assert not events
    same(outs, 1 - np.tile(np.eye(3), (2, 1)))


@pytest.mark.sample(1)
@jitted_or_not
def test_under_vmap_and_derivatives(wrap):
    xs = normal(3)
    edits = jax.vmap(lambda i: jh.at[i].multiply(3.0))(jnp.array([-1, 0]))
    gains = np.array([[1, 1, 3], [3, 1, 1]])
    same(wrap(jax.vmap(jh.plant(unrolled), (0, None)))({"h": edits}, xs), gains * xs)
    edit, loss = {"h": jh.at[-1].multiply(3.0)}, lambda xs: jnp.sum(unrolled(xs) ** 2)
    want = 2 * gains[0] ** 2 * xs
    same(wrap(jax.grad(jh.plant(loss), 1))(edit, xs), want)
    same(wrap(jh.plant(jax.grad(loss)))(edit, xs), want)
    _, reaps, grads = wrap(jh.reap_grads(loss, select=jh.at[-2:]))(xs)
    same((reaps, grads), ({"h": xs[-2:]}, {"h": 2 * xs[-2:]}))


def test_inside_other_harvests_and_scopes():
    def f(xs):
        return jh.nest(lambda xs: jnp.sin(jh.sow(unrolled(xs), "all")), scope="s")(xs)

    reaps = jh.reap(jh.plant(f))({"s/h": jh.at[-1].set(0.0)}, jnp.ones(2))
    same(reaps, {"s": {"h": [1, 0], "all": [1, 0]}})


def test_an_inner_axis_of_a_while_loop_has_a_known_length():
    def f(n):
        return count_to(n, lambda i: scanned(jnp.stack([0 * i, i])).sum())

    same(jh.plant(f)({"h": jh.at[1, -1].add(10)}, 5), 12)


def test_an_index_of_the_values_own_axes_leaves_python_control_flow_alone():
    def f(xs):
        return 1 if unrolled(xs).sum() > 2 else 0

    assert jh.plant(f)({"h": jh.at[:, -1].set(0.0)}, jnp.ones((2, 2))) == 0
    with refused("Site 'h'", "counts from the end", "needs the value of an array"):
        jh.plant(f)({"h": jh.at[-1].set(0.0)}, jnp.ones((2, 2)))


def test_a_result_that_is_no_pytree_is_refused():
    box = dataclasses.make_dataclass("Box", ["value"])
    with refused("Site 'h'", "counts from the end", "no pytree"):
        jh.plant(lambda xs: box(unrolled(xs)))({"h": jh.at[-1].set(0.0)}, jnp.ones(2))


@pytest.mark.sample(1)
@jitted_or_not
@pytest.mark.parametrize("f", [count_to, lambda n: count_to(append(n))])
def test_an_axis_that_depends_on_data_has_no_end(wrap, f):
    for at in (jh.at[-1], jh.at[-2:]):
        with refused("Site 'h'", "counts back", "depends on data"):
            wrap(lambda n, at=at: jh.plant(f)({"h": at.set(0.0)}, n))(3.0)
    for mode in (None, "drop"):
        assert np.isnan(jax.jit(jh.plant(f))({"h": jh.at[-1].add(1.0, mode=mode)}, 3.0))


def test_with_a_symbolic_length():
    (n,) = jax.export.symbolic_shape("n")
    run = jax.jit(lambda i, xs: jh.plant(scanned)({"h": jh.at[i].set(0.0)}, xs))
    exported = jax.export.export(run)(0, jax.ShapeDtypeStruct((n,), np.float32))
    call = jax.export.deserialize(exported.serialize()).call
    same((call(-1, jnp.ones(3)), call(3, jnp.ones(3))), ([1, 1, 0], [np.nan] * 3))
