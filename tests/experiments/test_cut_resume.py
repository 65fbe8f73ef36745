"""The `resume` that `cut` returns, as a pytree and under transformations."""

import copy
import functools
import gc
import subprocess
import sys
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    compilations,
    compiled,
    jitted_or_not,
    layers,
    loop,
    normal,
    refused,
    same,
    temporaries,
)
from jax import lax

import jaxharvest as jh

PARAMS = {"embed": normal(5, 3), "layers": normal(4, 3, 3, seed=1) / 2, "unembed": normal(3, 2)}
TOKENS, V = jnp.array([4, 0]), normal(2, 3, seed=2)


def model(params, tokens):
    def layer(h, w):
        return append(h + append(jax.nn.relu(h @ w), "mlp"), "resid"), None

    h, _ = lax.scan(layer, params["embed"][tokens], params["layers"])
    return jh.sow(jnp.tanh(h), "last", tag="other") @ params["unembed"]


def planted(params, v, f=model):
    return jh.plant(f)({"mlp": jh.at[1].set(v)}, params, TOKENS)


def call(resume, v):
    return resume(v)


cut = jh.cut(model, "mlp", step=1)


@pytest.mark.parametrize(
    "f",
    [
        functools.partial(model, PARAMS),
        lambda tokens: jax.jit(model)(PARAMS, tokens),
        jax.jit(functools.partial(model, PARAMS)),
    ],
)
def test_it_holds_the_weights_that_it_needs_by_reference(f):
    names = {id(x): name for name, x in PARAMS.items()}

    def held(name, step):
        leaves = jax.tree.leaves(jh.cut(f, name, step=step)(TOKENS)[1])
        return sorted(names.get(id(x), str(x.shape)) for x in leaves)

    assert held("mlp", 1) == ["(2, 3)", "layers", "unembed"]
    assert held("resid", -1) == ["unembed"]


@pytest.mark.slow
def test_neither_half_copies_the_stacked_weights_or_does_the_others_work():
    def f(ws, x):
        return lax.scan(lambda h, w: (append(jnp.tanh(h @ w)), None), x, ws)[0]

    ws, x = jnp.zeros((32, 64, 64)), jnp.zeros(64)
    first = jh.cut(f, "h", step=12)
    value, resume = first(ws, x)
    for half, args, steps in [(lambda *a: first(*a)[0], (ws, x), 13), (call, (resume, value), 19)]:
        assert temporaries(half, *args) < ws.nbytes / 8
        assert products(jax.make_jaxpr(half)(*args).jaxpr) == steps


def products(jaxpr):
    """How many matrix products a jaxpr runs."""
    return sum(
        (eqn.primitive is lax.dot_general_p)
        + eqn.params.get("length", 1)
        * sum(map(products, jax.extend.core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def test_under_jit_an_unused_first_half_is_dropped():
    def from_stored(params, tokens, stored):
        return jh.cut(model, "resid", step=-1)(params, tokens)[1](stored)

    assert "while" not in compiled(from_stored, PARAMS, TOKENS, V).as_text()


def test_a_second_cut_compiles_nothing_and_is_not_stale():
    jitted, other = jax.jit(call), jax.tree.map(jnp.negative, PARAMS)
    for run in (call, jitted):
        run(cut(PARAMS, TOKENS)[1], V)
        with compilations() as events:
            out = run(jh.cut(lambda *a: model(*a), "mlp", step=1)(other, TOKENS)[1], V)
        assert not events
        same(out, planted(other, V))
    for gain in (2.0, 3.0):
        same(jitted(jh.cut(lambda x, g=gain: g * jh.sow(x, "h"), "h")(V)[1], V), gain * V)


def test_a_users_rule_is_never_stale_and_compiles_once_without_a_derivative():
    def rest(gain):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda xs, dots: (xs[0], gain * dots[0]))
        return jh.cut(lambda x: identity(jh.sow(x, "h")), "h")(V[0, 0])[1]

    rest(1.0)(1.0)
    with compilations() as events:
        rest(2.0)(1.0)
    assert not events
    slope = jax.jit(jax.grad(call, 1))
    same([slope(rest(gain), 1.0) for gain in (2.0, 3.0)], [2, 3])


def test_callbacks_and_policies_compile_once_and_are_never_stale():
    logs, jitted, policies = ([], []), jax.jit(call), jax.checkpoint_policies

    def record(log, label, _):
        log.append(label)

    def run(log, label, saved):
        def f(x):
            jax.debug.callback(functools.partial(record, log), label, h := jh.sow(x, "h"))
            named = policies.save_only_these_names(saved)
            policy = policies.save_from_both_policies(named, policies.dots_saveable)
            return jax.checkpoint(jnp.sin, policy=policy)(h)

        with compilations() as events:
            jitted(jh.cut(f, "h")(V)[1], V)
        jax.effects_barrier()
        return bool(events)

    calls = [(0, "a", "x"), (0, "a", "x"), (1, "a", "x"), (1, "b", "x"), (1, "b", "y")]
    assert [run(logs[i], *rest) for i, *rest in calls] == [True, False, True, True, True]
    assert logs == (["a", "a"], ["a", "b", "b"])


def test_a_rule_inside_a_jit_compiles_once():
    double = jax.custom_vjp(lambda x: x)
    double.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    double, slope, x = jax.jit(double), jax.jit(jax.grad(call, 1)), V[0, 0]
    for _ in range(2):
        with compilations() as events:
            out = slope(jh.cut(lambda x: double(jh.sow(x, "h")), "h")(x)[1], x)
    assert not events
    same(out, 2)


def test_each_call_has_results_of_its_own():
    table, jitted = np.zeros(2), jax.jit(lambda resume: resume(V)[0])
    cut = jh.cut(lambda x: (jh.sow(x, "h"), table, {"log": []}, np.ones(2)), "h")
    jitted(resume := cut(V)[1])
    with compilations() as events:
        jitted(cut(V)[1])
    assert not events
    _, array, notes, _ = resume(V)
    array[0], table[1] = 5, 7
    notes["log"].append(1)
    _, array, notes, _ = resume(V)
    assert (array.tolist(), notes) == ([0, 0], {"log": []})
    same(cut(V)[1](V)[1], [0, 7])


def test_its_leaves_must_keep_their_types():
    _, resume = cut(PARAMS, TOKENS)
    for change in (lambda x: x.astype(jnp.bfloat16), lambda x: x[:1], str):
        with refused("Site 'mlp'", "in the place of float32", "cut again"):
            jax.tree.map(change, resume)(V)


def test_it_is_serialized_as_a_function_or_by_its_leaves():
    pytest.importorskip("flatbuffers")
    _, resume = cut(PARAMS, TOKENS)
    leaves, tree = jax.tree.flatten(resume)

    def exported(f, *args):
        return jax.export.deserialize(jax.export.export(jax.jit(f))(*args).serialize()).call(*args)

    with refused("cannot be serialized", "jax.tree.leaves(resume)", "test_cut_resume.py"):
        exported(call, resume, V)
    same(exported(resume, V), planted(PARAMS, V))
    same(exported(lambda xs, v: jax.tree.unflatten(tree, xs)(v), leaves, V), planted(PARAMS, V))


def test_a_long_scan_that_was_cut_within_a_step_says_why_it_cannot_be_stacked():
    def f(x):
        return loop(lambda h: append(layers(h), "token"), x, 200)

    value, resume = jh.cut(f, "h", step=(3, 0))(0.0)
    with refused("Site 'h'", "`jh.cut` has left", "at most 128 steps", "has 200", "(i, -1)"):
        jh.reap(resume)(value)
    same(jh.reap(resume, blocklist="h")(value)["token"], np.arange(12, 601, 3))
    value, resume = jh.cut(f, "h", step=(3, -1))(0.0)
    same(jh.reap(resume)(value)["h"], np.arange(13, 601).reshape(196, 3))


def test_a_backward_rule_under_a_scope():
    double = jax.custom_vjp(lambda x: jh.sow(x, "inside"))
    double.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    f = jh.nest(jax.checkpoint(lambda x: double(jh.sow(x, "h"))), scope="a")
    same(jax.grad(jh.cut(f, "a/h")(V[0, 0])[1])(1.0), 2)


def test_no_cache_keeps_the_arguments_alive():
    params = jax.tree.map(jnp.negative, PARAMS)
    weights = weakref.ref(params["layers"])
    jax.jit(call)(cut(params, TOKENS)[1], V)
    del params
    gc.collect()
    assert weights() is None


def test_a_value_is_cast_and_checked_as_a_plant_is():
    _, resume = cut(PARAMS, TOKENS)
    for v in (0, [1, 2, 3], np.ones((2, 1)), V.astype(jnp.bfloat16)):
        same(resume(v), planted(PARAMS, v))
    with refused("Site 'mlp'", "shape [4, 2, 3]", "[2, 3]", "jax.vmap"):
        resume(jnp.ones((4, 2, 3)))
    with refused("Site 'mlp'", "dtype complex", "cast only upwards"):
        resume(1j)
    with refused("Site 'mlp'", "holds {"):
        resume({"a": V})
    _, resume = jh.cut(lambda n: 1.0 * jh.sow(n, "n"), "n")(jnp.int8(0))
    with refused("integers that int8 cannot"):
        resume(300)
    assert np.isnan(jax.jit(resume)(300))


@pytest.mark.slow
def test_vmap_over_values_and_over_cuts():
    _, resume = cut(PARAMS, TOKENS)
    same(jax.vmap(resume)(jnp.stack([V, -V]))[1], planted(PARAMS, -V))
    batch = jnp.stack([TOKENS, TOKENS - 1])
    values, resumes = jax.vmap(cut, (None, 0))(PARAMS, batch)
    same(jax.vmap(call)(resumes, values), model(PARAMS, batch), 1e-5)
    with refused("came out of a `vmap`"):
        resumes(V)


@pytest.mark.slow
def test_derivatives_flow_through_both_halves():
    def whole(params, v):
        value, resume = cut(params, TOKENS)
        return resume(v * value).sum()

    def want(params, v):
        return jh.plant(model)({"mlp": jh.at[1].multiply(v)}, params, TOKENS).sum()

    same(*(jax.jit(jax.grad(f, (0, 1)))(PARAMS, V) for f in (whole, want)), 1e-5)
    _, resume = cut(PARAMS, TOKENS)
    same(jax.jacfwd(resume)(V), jax.jacfwd(planted, 1)(PARAMS, V), 1e-5)


@pytest.mark.slow
@jitted_or_not
def test_it_has_the_sites_that_follow_the_cut(wrap):
    value, resume = wrap(cut)(PARAMS, TOKENS)
    assert not jax.make_jaxpr(resume)(value).effects
    full = jh.reap(model)(PARAMS, TOKENS)
    same(wrap(jh.reap(resume))(value), {"mlp": full["mlp"][2:], "resid": full["resid"][1:]})
    same(jh.reap(resume, tag="other")(value), {"last": jnp.tanh(full["resid"][-1])})
    same(
        jh.plant(resume)({"mlp": jh.at[0].set(0)}, value),
        jh.plant(model)({"mlp": jh.at[2].set(0)}, PARAMS, TOKENS),
    )


@pytest.mark.slow
def test_the_gradients_of_the_sites_that_follow():
    value, resume = cut(PARAMS, TOKENS)
    grads = jh.reap_grads(lambda v: resume(v).sum())(value)[2]
    same(grads["mlp"], jh.reap_grads(lambda p: model(p, TOKENS).sum())(PARAMS)[2]["mlp"][2:])


def test_tags():
    value, resume = jh.cut(model, "last", tag="other")(PARAMS, TOKENS)
    same(resume(value), model(PARAMS, TOKENS))
    _, resume = jh.cut(model, "mlp", step=1, exclusive=True)(PARAMS, TOKENS)
    with refused("No site has the tag 'other'"):
        jh.reap(resume, tag="other")(V)


def joined(f, name, step):
    return lambda *args: call(*jh.cut(f, name, step=step)(*args)[::-1])


def test_a_harvest_around_both_halves_sees_each_execution_once():
    plants = {"mlp": jh.indexed(lambda h, layer: h * layer)}
    got, want = (jh.harvest(f)(plants, PARAMS, TOKENS) for f in (joined(model, "mlp", 1), model))
    same(got, want)


def tokens_and_layers(x):
    return loop(lambda h: append(layers(h), "token"), x, 3)


@pytest.mark.slow
def test_the_rows_of_a_loop_that_was_cut():
    whole = jh.reap(joined(tokens_and_layers, "token", 1))(0.0)
    same(whole, jh.reap(tokens_and_layers)(0.0))
    # A step that is cut short cannot be stacked with the others, so all rows are on one axis.
    value, resume = jh.cut(tokens_and_layers, "h", step=(1, 0))(0.0)
    same(jh.reap(resume)(value), {"h": [5, 6, 7, 8, 9], "token": [6, 9]})
    same(jh.reap(joined(tokens_and_layers, "h", (1, 0)))(0.0)["h"], np.arange(1, 10))

    def backwards(x):
        step = lambda h, w: (append(append(h + w), "later"), h)  # noqa: E731
        return lax.scan(step, x, jnp.arange(4.0), reverse=True)

    value, resume = jh.cut(backwards, "h", step=2)(0.0)
    same(jh.call_and_reap(resume)(value), (backwards(0.0), {"h": [6, 6], "later": [5, 6, 6]}))


@pytest.mark.slow
def test_unrolling_for_a_harvest_changes_no_result_or_derivative():
    def f(x):
        def token(carry, w):
            key, noise = jax.random.split(carry[0])
            h = jax.checkpoint(layers)(carry[1] * w) + jax.random.normal(noise)
            return (key, h), (noise, 1.0, h)

        start = jax.random.key(0), x
        keys, ones, hs = lax.scan(token, start, jnp.arange(1.0, 4.0), reverse=True)[1]
        return hs @ ones, (jax.random.key_data(keys), hs)

    def run(g):
        return jax.jit(lambda x: jh.plant(jax.grad(g, has_aux=True))({"h": jnp.sin}, x))(0.5)

    same(run(joined(f, "h", (1, 1))), run(f), 1e-5)


@pytest.mark.slow
def test_the_rows_of_a_while_that_was_cut():
    def f(x):
        return lax.while_loop(lambda x: x < 9, lambda x: append(layers(x), "token"), x)

    value, resume = jh.cut(f, "h", step=(1, 0))(jnp.array(0))
    rest = jh.reap(resume, capacity={"h": 5, "token": 2})(value)
    same((rest["h"].values, rest["token"].values), ([5, 6, 7, 8, 9], [6, 9]))
    same(rest["h"].steps, [[0, 0], [0, 1], [1, 0], [1, 1], [1, 2]])
    same(jh.reap(joined(f, "h", (1, 0)), capacity=9)(value * 0)["h"].values, np.arange(1, 10))
    same(jh.cut(resume, "h", step=(1, 1))(value)[0], 8)


def test_it_can_be_cut_again():
    _, resume = cut(PARAMS, TOKENS)
    value, rest = jh.cut(resume, "resid", step=1)(V)
    plants = {"mlp": jh.at[1].set(V)}
    same(value, jh.harvest(model)(plants, PARAMS, TOKENS)[1]["resid"][2])
    same(rest(-V), jh.plant(model)({**plants, "resid": jh.at[2].set(-V)}, PARAMS, TOKENS))
    assert any(x is PARAMS["layers"] for x in jax.tree.leaves(rest))


@pytest.mark.slow
def test_a_while_can_be_cut_at_one_step_after_another():
    def f(x):
        return lax.while_loop(lambda x: x < 50, lambda x: append(append(x + 1), "later") * 2, x)

    value, resume = jh.cut(f, "h", step=0)(jnp.array(0))
    same(jh.cut(resume, "later", step=1)(value)[0], 3)
    for want in (3, 7):
        value, resume = jh.cut(resume, "h", step=0)(value)
        same((value, resume(value)), (want, f(0)))


@pytest.mark.slow
def test_a_sweep_of_the_rest():
    value, resume = cut(PARAMS, TOKENS)
    got = jh.sweep(lambda v: resume(v).sum(), "mlp", axes=0, progress=False)(value)
    want = jh.sweep(lambda p: model(p, TOKENS).sum(), "mlp", axes=0, progress=False)(PARAMS)
    same(got, want[2:], 1e-5)


@pytest.mark.slow
def test_export_with_a_symbolic_batch():
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.int32)
    exported = jax.export.export(jax.jit(joined(model, "mlp", 1)))(PARAMS, tokens)
    same(exported.call(PARAMS, TOKENS), model(PARAMS, TOKENS))


@pytest.mark.slow
def test_copies_and_pickles():
    _, resume = cloudpickle.loads(cloudpickle.dumps(cut))(PARAMS, TOKENS)
    want = jax.grad(lambda v: planted(PARAMS, v).sum())(V)
    for other in (copy.deepcopy(resume), cloudpickle.loads(cloudpickle.dumps(resume))):
        same(jax.grad(lambda v, other=other: other(v).sum())(V), want, 1e-5)
        same(jh.reap(other)(V), jh.reap(resume)(V))


@pytest.mark.slow
def test_a_pickle_runs_in_another_process():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.minimum(g, 0.5),))
    _, resume = jh.cut(lambda x: 4 * clip(jax.nn.relu(layers(x))), "h", step=0)(0.0)
    code = (
        "import jax, pickle, sys; r = pickle.load(sys.stdin.buffer); print(r(1), jax.grad(r)(1.))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], input=cloudpickle.dumps(resume), capture_output=True
    )
    assert done.stdout.split() == [b"12.0", b"0.5"], done.stderr


def test_the_gradients_of_a_cut_that_is_never_reached():
    def f(x):
        return 3 * lax.cond(x > 5, lambda: jh.sow(2 * x, "h", mode="clobber"), lambda: x)

    before = jax.jit(jax.grad(lambda x: jh.cut(f, "h")(x)[0]))
    after = jax.jit(lambda x: jax.grad(jh.cut(f, "h")(x)[1])(x))
    same((before(6.0), after(6.0)), (2, 3))
    same((before(1.0), after(1.0)), (np.nan, np.nan))
