"""A primitive that is registered once works in every pass. Plain JAX code is the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

import jaxharvest as jh
from jaxharvest import state
from jaxharvest._program import (
    Call,
    EquationAddress,
    Expansion,
    PlainCall,
    Program,
    SealedCall,
    register,
    split,
)


def define(name, run, how=None):
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(lambda *_, body, **__: (body.out_avals, body.effects))
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    if how:
        register(primitive, how)
    return primitive


def run_once(*args, body):
    return jaxpr_as_fun(body)(*args)


def run_repeat(*args, body, times):
    return lax.scan(lambda xs, _: (run_once(*xs, body=body), None), list(args), length=times)[0]


def run_unless(skip, *args, body):
    return lax.cond(skip, lambda: list(args), lambda: run_once(*args, body=body))


CALLS = {
    "call": define("test_call", run_once, Call("body")),
    "plain": define("test_plain", run_once, PlainCall("body")),
    "expansion": define("test_expansion", run_once, Expansion(run_once)),
}
repeat_p = define("test_repeat", run_repeat, Expansion(run_repeat))
unless_p = define("test_unless", run_unless, Expansion(run_unless))
calls = pytest.mark.parametrize("primitive", CALLS.values(), ids=CALLS)
X = jnp.array([1.0, 2.0])


def through(primitive, f, *before, **params):
    return lambda x: primitive.bind(*before, x, body=jax.make_jaxpr(f)(x), **params)[0]


def layer(x):
    with jax.named_scope("log"):
        y = jnp.log(jh.sow(2 * x, "doubled"))
    return y + 1


@pytest.mark.sample(3)
@calls
@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_every_pass_gets_through_a_call(primitive, around):
    f = around(through(primitive, layer))
    np.testing.assert_array_equal(jh.reap(f)(X)["doubled"], [2, 4])
    np.testing.assert_array_equal(jh.plant(f)({"doubled": jnp.ones(2)}, X), [1, 1])
    np.testing.assert_allclose(jh.reap(jh.tap(f))(X)["log"], np.log([2, 4]), 1e-6)
    np.testing.assert_array_equal(jh.plant(jh.tap(f))({"log": 5.0}, X), [6, 6])
    np.testing.assert_allclose(jh.inverse(f)(layer(X)), X, 1e-6)
    np.testing.assert_allclose(jh.call_and_ldj(f)(X)[1], -np.log(X).sum(), 1e-6)
    report = jh.first_nan(f)(-X)
    assert (report.primitive, report.scope) == ("log", "log")


def test_a_call_stays_in_the_program_and_a_plain_one_is_inlined():
    def primitives(kind):
        jaxpr = jax.make_jaxpr(jh.reap(through(CALLS[kind], layer)))(X)
        return {eqn.primitive for eqn in jaxpr.eqns}

    assert CALLS["call"] in primitives("call")
    assert CALLS["plain"] not in primitives("plain")


def test_a_call_in_a_loop_carries_the_state_of_a_handler():
    def step(x):
        return jh.sow(jnp.sin(x), "x", mode="append")

    def f(x):
        return lax.fori_loop(0, 3, lambda _, x: through(CALLS["call"], step)(x), x)

    doubled = jh.handle(f, {"sin": lambda count, x, **_: (2 * x, count + 1)})
    (_, count), reaps = jh.call_and_reap(doubled)(0, X)
    np.testing.assert_array_equal(reaps["x"], [2 * X, 4 * X, 8 * X])
    assert count == 3


def test_every_pass_gets_through_a_loop():
    def step(x):
        with jax.named_scope("step"):
            return jh.sow(jnp.log(x), "x", mode="append")

    f, x = through(repeat_p, step, times=3), jnp.float32(100.0)
    rows = [np.log(x), np.log(np.log(x)), np.log(np.log(np.log(x)))]
    np.testing.assert_allclose(jh.reap(f)(x)["x"], rows, 1e-5)
    np.testing.assert_allclose(jh.reap(jh.tap(f))(x)["step"], rows, 1e-5)
    np.testing.assert_allclose(jh.plant(f)({"x": jh.at[1].set(1.0)}, x), 0, atol=1e-6)
    np.testing.assert_allclose(jh.inverse(f)(rows[-1]), x, 1e-4)
    assert jh.first_nan(f)(jnp.float32(2.0)).steps == (2,)


@pytest.mark.parametrize("skip", [False, True])
def test_a_branch_runs_its_sites_only_if_it_is_taken(skip):
    def branch(x):
        with jax.named_scope("branch"):
            return 3 * x

    tapped = jh.tap(lambda skip, x: through(unless_p, branch, skip)(x))
    out, reaps = jh.call_and_reap(tapped)(jnp.array(skip), X)
    np.testing.assert_array_equal(out, X if skip else 3 * X)
    np.testing.assert_array_equal(reaps["branch"], 0 * X if skip else 3 * X)


def test_a_sealed_call_is_read_but_not_edited():
    f = through(define("test_sealed", run_once, SealedCall("body")), layer)
    np.testing.assert_allclose(jh.inverse(f)(layer(X)), X, 1e-6)
    with pytest.raises(jh.HarvestError, match="inside `test_sealed`, which jaxharvest cannot"):
        jh.reap(f)(X)


def test_registering_lifts_a_refusal_that_was_already_met():
    def scoped(x):
        with jax.named_scope("scope"):
            return 2 * x

    primitive = define("test_late", run_once)
    f = jh.reap(jh.tap(jax.jit(through(primitive, scoped))))
    with pytest.raises(jh.HarvestError, match="inside `test_late`, which `tap` cannot enter"):
        f(X)
    register(primitive, Call("body"))
    np.testing.assert_array_equal(f(X)["scope"], 2 * X)


def scoped_log(x):
    with jax.named_scope("scope"):
        return jnp.log(x)


PASSES = {
    "reap": lambda wrap: jh.reap(wrap(lambda x: jh.sow(x, "x")))(X),
    "tap": lambda wrap: jh.reap(jh.tap(wrap(scoped_log)))(X),
    "state": lambda wrap: state.pure(wrap(lambda x: x * state.variable("v", lambda: 2.0)))(
        {}, 0, X
    ),
    "handle": lambda wrap: jh.handle(wrap(jnp.log), {"log": lambda s, x, **_: (x, s)})(None, X),
    "inverse": lambda wrap: jh.inverse(wrap(jnp.log))(X),
}
passes = pytest.mark.parametrize("run", PASSES.values(), ids=PASSES)
unknown_p = define("test_unknown", run_once)
MISFITS = {
    "no jaxpr of that name": (define("test_misnamed", run_once, Call("jaxpr")), ()),
    "2 operands, and its body takes 1": (define("test_skips", run_unless, Call("body")), (False,)),
    "must return a list": (
        define("test_bare", run_once, Expansion(lambda x, body: run_once(x, body=body)[0])),
        (),
    ),
    r"results \(float32\[2\]\), but its `Expansion` returns \(float32\[2\], float32\[2\]\)": (
        define("test_more", run_once, Expansion(lambda x, body: [*run_once(x, body=body), x])),
        (),
    ),
    r"`Expansion` returns \(float32\[1, 2\]\)": (
        define(
            "test_wider", run_once, Expansion(lambda x, body: [run_once(x, body=body)[0][None]])
        ),
        (),
    ),
}


@passes
def test_a_refusal_leads_to_the_page(run):
    with pytest.raises(jh.HarvestError, match=r"`test_unknown`.* see docs/extending\.md"):
        run(functools.partial(through, unknown_p))


@passes
@pytest.mark.parametrize("message", MISFITS)
def test_an_entry_that_does_not_fit_its_primitive(message, run):
    primitive, before = MISFITS[message]
    with pytest.raises(jh.HarvestError, match=message):
        run(lambda f: through(primitive, f, *before))


def test_an_expansion_needs_no_result_types_outside_a_trace():
    primitive = Primitive("test_untyped")
    primitive.multiple_results = True
    register(primitive, Expansion(run_once))
    np.testing.assert_array_equal(jh.reap(through(primitive, lambda x: jh.sow(x, "x")))(X)["x"], X)


def test_mistakes_in_registering():
    with pytest.raises(jh.HarvestError, match="needs `multiple_results = True`"):
        register(Primitive("test_single"), Call("body"))
    with pytest.raises(jh.HarvestError, match=r"must be registered as a `Call\(param\)`"):
        register(define("test_text", run_once), "body")
    with pytest.raises(jh.HarvestError, match="named `scan` is already registered"):
        register(define("scan", run_once), Call("body"))


@pytest.mark.parametrize("primitive", [CALLS["call"], repeat_p], ids=["call", "loop"])
def test_a_program_splits_inside_a_new_primitive(primitive):
    is_loop = primitive is repeat_p
    f = through(primitive, lambda x: lax.neg(x) + 3, **{"times": 2} if is_loop else {})
    jaxpr = jax.make_jaxpr(f)(X)
    path, at, _ = next(e for e in Program(jaxpr).equations() if e[2].primitive is lax.neg_p)
    path = (path[0], path[1]._replace(step=0)) if is_loop else path
    before, after, inputs, *_ = split(jaxpr, [EquationAddress(path, at)], lambda *_: False)
    value, _, *residuals = jaxpr_as_fun(before)(X)
    (out,) = jaxpr_as_fun(after)(2 * X, *residuals, *[X] * len(inputs))
    np.testing.assert_array_equal(value, -X)
    np.testing.assert_array_equal(out, -2 * X if is_loop else 2 * X + 3)


def test_lanes_keep_their_branches_if_the_batching_rule_maps_the_expansion():
    def batched(args, dims, **params):
        outs = jax.vmap(functools.partial(run_unless, **params), tuple(dims))(*args)
        return outs, [0] * len(outs)

    batching.primitive_batchers[unless_p] = batched
    f = jax.vmap(lambda x: through(unless_p, lambda x: jh.sow(x, "x", mode="clobber"), x > 1)(x))
    np.testing.assert_array_equal(jh.reap(f)(X)["x"], [1, 0])


def test_an_expansion_keeps_the_custom_derivative_that_it_has():
    def run(x, body):
        f = jax.custom_jvp(lambda x: run_once(x, body=body)[0])
        f.defjvps(lambda dot, *_: 7 * dot)
        return [f(x)]

    f = through(define("test_ruled", run, Expansion(run)), layer)
    assert jax.grad(lambda x: jh.call_and_reap(f)(x)[0])(1.0) == 7


@pytest.mark.sample(1)
@calls
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_body_may_use_the_axes_of_a_shard_map(primitive, check_vma):
    def scaled(x):
        with jax.named_scope("scaled"):
            return x * lax.psum(x, "d")

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    specs = dict(in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=check_vma)
    f = jax.jit(jax.shard_map(through(primitive, scaled), mesh=mesh, **specs))
    np.testing.assert_array_equal(jh.reap(jh.tap(f))(X)["scaled"], [[3], [6]])
