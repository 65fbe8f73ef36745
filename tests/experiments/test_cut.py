"""Where `cut` stops, and what it refuses. tests/generated/cuts.py has the nested programs."""

import dataclasses
import functools

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    clobber,
    compilations,
    count_to,
    fails_at_run_time,
    import_nnx,
    jitted_or_not,
    layers,
    loop,
    refused,
    same,
)
from jax import lax
from jax.experimental import checkify

import jaxharvest as jh

X = np.array([1.0, 2.0], np.float32)


def block(h, w):
    return append(h * w + 1) * 0.5 + h


def mixed(x):
    """Its six rows are a sow, a reversed scan of three, and a Python loop of two."""
    h, ys = lax.scan(lambda h, w: (block(h, w), h), block(x, 2.0), jnp.arange(3.0), reverse=True)
    for w in (0.5, -1.0):
        h = jax.jit(jax.checkpoint(block))(h, w)
    return h, ys


def nested(x):
    def token(h, ws):
        return lax.scan(lambda h, w: (block(block(h, w), -w), h), h, ws)

    return lax.scan(token, x, jnp.arange(6.0).reshape(2, 3) / 4)


def generate(x):
    def token(state):
        return state[0] + 1, loop(lambda h: block(h, 0.5), state[1], 2)

    return lax.while_loop(lambda state: state[0] < 3, token, (0, x))[1]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("f", "step"),
    [
        *((mixed, step) for step in (0, 1, np.int64(3), 4, -1, [-4])),
        *((nested, step) for step in [(0, 0, 0), (1, -2, 1), np.array([-1, -1, -1])]),
        *((generate, step) for step in [(0, 1), (2, -1)]),
    ],
)
def test_it_gives_a_reaps_value_and_a_plants_result(f, step):
    index = tuple(map(int, np.ravel(step)))
    value, resume = jh.cut(f, "h", step=step)(X)
    same(value, jh.reap(f, select=jh.at[index])(X)["h"])
    same(resume(value), f(X))
    same(resume(X - 7), jh.plant(f)({"h": jh.at[index].set(X - 7)}, X))


@jitted_or_not
def test_each_effect_runs_in_one_half(wrap):
    log = []

    def step(h):
        jax.debug.callback(lambda h: log.append(("in", int(h))), h, ordered=True)
        h = append(h + 1)
        jax.debug.callback(lambda h: log.append(("out", int(h))), h, ordered=True)
        return h

    _, resume = wrap(jh.cut(lambda x: loop(step, x, 3), "h", step=1))(jnp.array(0))
    jax.effects_barrier()
    assert log == [("in", 0), ("out", 1), ("in", 1)]
    for new in (10, 20):
        log.clear()
        wrap(resume)(new)
        jax.effects_barrier()
        assert log == [("out", new), ("in", new), ("out", new + 1)]


def test_a_pytree_site_under_scopes():
    def inner(x):
        state = jh.sow({"x": x, "n": (jnp.array(3), None), "key": jax.random.key(0)}, "state")
        return state["x"] * state["n"][0] + jax.random.normal(state["key"])

    def f(x):
        return jh.nest(inner, scope="b")(jh.nest(inner, scope="a")(x))

    for name in ("b/state", "b", "b/*"):
        value, resume = jh.cut(f, name)(X)
        same(value["x"], inner(X))
    new = {"x": 2, "n": (True, None), "key": jax.random.key(1)}
    same(resume(new), jh.plant(f)({"b/state": new}, X))
    with refused("'*/state' matches 2 sites", "'a/state' (", "test_cut.py", "'b/state'"):
        jh.cut(f, "*/state")(X)


def test_a_python_or_numpy_site_is_cut_even_after_a_trace_left_it_alone():
    f = jax.jit(lambda x: x * jh.sow(2.0, "gain") + jh.sow(x, "other"))
    jh.plant(f)({"other": 0.0}, X)
    value, resume = jh.cut(f, "gain")(X)
    same((value, resume(5)), (2.0, 6 * X))


def test_a_tapped_site():
    def layer(h, w):
        with jax.named_scope("mlp"):
            update = jnp.sin(h * w)
        return h + update, None

    f = jh.tap(lambda x: lax.scan(layer, x, jnp.arange(3.0))[0], {"updates": "**/mlp"})
    value, resume = jh.cut(f, "updates", step=1)(X)
    same(value, np.sin(X))
    same(resume(0), X + np.sin(2 * X))
    with refused("mpl", "mlp"):
        jh.cut(jh.tap(lambda x: layer(x, x), "mpl"), "mlp")(X)


def test_a_clobbered_site_is_cut_where_it_is_reaped():
    def f(x, reverse):
        step = lambda h, w: (clobber(h + w) * 2, None)  # noqa: E731
        return lax.scan(step, clobber(x), jnp.arange(3.0), reverse=reverse)[0]

    for reverse in (False, True):
        value, resume = jh.cut(f, "h")(X, reverse)
        same((value, resume(X)), (jh.reap(f)(X, reverse)["h"], 2 * X))


def test_the_axes_of_vmaps_come_first():
    xs = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    f = jax.vmap(jax.vmap(layers), in_axes=1)
    value, resume = jh.cut(f, "h", step=1)(xs)
    same(value, xs.transpose(1, 0, 2) + 2)
    same(resume(-value), 1 - value)
    same(resume(X), np.broadcast_to(X + 1, (3, 2, 2)))


def scale(x, w):
    return x * jh.sow(w + 1, "h")


def both_halves(f, edit):
    def total(w):
        value, resume = jh.cut(f, "h")(X, w)
        return jax.tree.leaves(resume(edit(value)))[0].sum()

    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        jax.vmap(scale, (0, None)),
        jax.jit(jax.vmap(jax.jit(scale), (0, None))),
        jax.vmap(jh.tap(lambda x, w: x * jax.named_call(jnp.add, name="h")(w, 1), "h"), (0, None)),
    ],
)
def test_a_site_that_all_lanes_share_has_a_derivative_for_each(f):
    value, resume = jh.cut(f, "h")(X, jnp.array(2.0))
    same((value, resume(value), resume(5.0), resume(X)), ([3, 3], 3 * X, 5 * X, X * X))
    same(jax.grad(lambda v: resume(v).sum())(value), X)
    same(jax.jacfwd(resume)(value), np.diag(X))
    same(jax.grad(both_halves(f, jnp.square))(2.0), 6 * X.sum())


def test_a_shared_site_in_the_carry_of_a_scan():
    def f(x, w):
        return loop(lambda c: (c[0] * (p := append(c[1] + 1)), p), (x, w), 3)[0]

    value, resume = jh.cut(jax.vmap(f, (0, None)), "h", step=1)(jnp.array(X), jnp.ones(()))
    same(jax.jacrev(resume)(value), np.diag(2 * X * 7))  # That of 2 x p (p + 1), at p = 3.


def test_a_site_that_the_lanes_of_two_maps_share():
    xs = np.arange(6.0).reshape(3, 2)
    value, resume = jh.cut(jax.vmap(jax.vmap(scale, (0, None)), (0, None)), "h")(xs, jnp.ones(()))
    same(jax.grad(lambda v: resume(v).sum())(value), xs)


@pytest.mark.slow
def test_a_site_that_all_lanes_must_share_takes_one_value():
    f = jax.vmap(lambda x, w: (x * (h := jh.sow(w + 1, "h")), h), (0, None), (0, None))
    value, resume = jh.cut(f, "h")(X, jnp.array(2.0))
    same((value, resume(value + 0)[0], resume(5.0)[0]), ([3, 3], 3 * X, 5 * X))
    with refused("Site 'h'", "the same on every lane"):
        resume(X)
    assert np.isnan(jax.jit(resume)(X)[0]).all()
    for derivative in (jax.jacrev, jax.jacfwd, lambda f: jax.jacrev(jax.jit(f))):
        with refused("Site 'h'", "no derivative for each lane", "value[0]"):
            derivative(resume)(value)
    same(jax.jacrev(resume)(value[0])[0], X)
    same(jax.grad(jax.jit(both_halves(f, lambda v: v)))(2.0), X.sum())


def test_a_rule_after_a_shared_site_still_gets_the_sum_of_the_lanes():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.minimum(g, 0.5),))
    f = jax.vmap(lambda x, w: x * clip(jh.sow(w, "h")), (0, None))
    same(jax.grad(both_halves(f, lambda v: v))(2.0), 0.5)


def test_a_shared_site_repeats_no_effect_and_takes_the_numbers_of_the_first_call():
    log, gains = [], iter([1.0, 2.0])

    def logged(x, w):
        jax.debug.callback(log.append, h := jh.sow(w, "h"))
        return x * h

    jh.cut(jax.vmap(logged, (0, None)), "h")(X, jnp.ones(()))[1](3.0)
    jax.effects_barrier()
    assert log == [3]
    f = jax.vmap(lambda x: scale(x, jnp.zeros(())) * next(gains))
    same(jh.cut(f, "h")(X)[1](3.0), 3 * X)


def test_branches_that_all_sow_count_as_one_execution():
    def f(x):
        branches = [lambda: jh.sow(x + 1, "h") * x, lambda: jh.sow(-x, "h") + jnp.exp(x)]
        return lax.switch((x > 1.5).astype(int), branches)

    value, resume = jh.cut(jax.vmap(f), "h")(X)
    same((value, resume(X * 10)), ([2, -2], [10, 20 + np.exp(2)]))


def test_the_condition_of_a_while_can_be_cut():
    def f(x):
        return lax.while_loop(lambda x: append(x) < 10, lambda x: 2 * x, x)

    for step, want in enumerate([(3, 3, 12), (6, 6, 12), (12, 12, 24)]):
        value, resume = jh.cut(f, "h", step=step)(jnp.array(3))
        same((value, resume(99), resume(0)), want)


def until(x):
    return lax.while_loop(lambda x: x < 3, lambda x: append(x + 1), x)


def test_a_step_that_is_never_reached_is_an_error_or_nan():
    cut = jh.cut(until, "h", step=1)
    with refused("Site 'h'", "helpers.py", "never reached step=1"):
        cut(jnp.array(2.0))
    value, resume = jax.jit(cut)(2.0)
    assert np.isnan(value)
    assert np.isnan(jax.jit(lambda resume: resume(1.0))(resume))
    with refused("never reached step=1"):
        resume(1.0)
    assert "never reached" in checkify.checkify(cut)(jnp.array(2.0))[0].get()
    with fails_at_run_time("never reached step=1"):
        jax.block_until_ready(jax.jit(cut)(2))
    with refused("never reached it"):
        jh.cut(lambda x: lax.cond(x > 0, clobber, jnp.sin, x), "h")(jnp.array(-1.0))


def test_a_shared_site_that_is_never_reached_has_no_gradient():
    def lane(x, w, p):
        h = lax.cond(p, lambda: clobber(2 * w), lambda: w)
        return x * h, h

    cut = jh.cut(jax.vmap(lane, (0, None, None), (0, None)), "h")
    slope = jax.jit(jax.grad(lambda w, p: cut(X, w, p)[0].sum()))
    same((slope(1.0, True), slope(1.0, False)), (4, np.nan))


def test_lanes_that_stop_sooner_are_nan_and_ignore_the_new_value():
    cut = jh.cut(jax.vmap(until), "h", step=1)
    value, resume = cut(jnp.array([0.0, 2.0]))
    same((value, resume(value), resume(7.0)), ([2, np.nan], [3, 3], [7, 3]))
    with refused("never reached step=1", "no NaN"):
        cut(jnp.array([0, 2]))


def test_arguments_and_results_need_not_be_arrays():
    marker = object()

    def f(x, mode, *, repeats, table):
        """Mine."""
        for _ in range(repeats if mode == "on" else 0):
            x = append(x * table[1])
        return {"z": x, "a": (mode, marker, 0.1, None)}

    cut = jh.cut(f, "h", step=0)
    assert (cut.__name__, cut.__doc__) == ("f", "Mine.")
    _, resume = cut(jnp.array(X), "on", repeats=2, table=[0, 3])
    out = jax.jit(lambda resume: resume)(resume)(1.0)
    assert list(out) == ["z", "a"]
    assert out["a"] == ("on", marker, 0.1, None)
    same(out["z"], [3, 3])


def test_a_later_write_to_a_numpy_argument_changes_nothing():
    w = np.ones(64, np.float32)
    _, resume = jh.cut(lambda w: jh.sow(jnp.zeros(()), "h") + w, "h")(w)
    w[:] = 5
    same(resume(1.0), np.full(64, 2))


def test_wide_types_inside_the_function():
    def f(x):
        with jax.enable_x64():
            return (jh.sow(x.astype(np.float64) + 1e-12, "h") - 1).astype(np.float32)

    value, resume = jh.cut(f, "h")(jnp.array(1.0))
    assert value.dtype == np.float64
    np.testing.assert_allclose(resume(value), 1e-12, rtol=1e-3)


@pytest.mark.slow
def test_an_equinox_model():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    cut, x = jh.cut(jh.tap(jh.add_scopes(model)), "layers/0"), jnp.array(X)
    cut(x)
    with compilations() as events:
        value, resume = cut(x)
    assert not events
    same(
        (value, cloudpickle.loads(cloudpickle.dumps(resume))(value)), (model.layers[0](x), model(x))
    )
    assert {*map(id, jax.tree.leaves(resume))} == {*map(id, jax.tree.leaves(model.layers[1]))}


def test_a_model_that_updates_itself_is_refused_and_left_as_it_was():
    nnx = import_nnx()
    norm, xs = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.stack([X, 3 * X])
    cut = jh.cut(lambda x: norm(jh.sow(x, "h")), "h")
    with refused("updates a model", "evaluation mode"):
        cut(xs)
    same(norm.mean[...], [0, 0])
    norm.eval()
    value, resume = cut(xs)
    same(resume(2 * value), norm(2 * xs))


def test_a_model_whose_state_only_passes_through_a_transformation():
    nnx = import_nnx()
    model, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.array(X)

    def f(model, x):
        return model(jh.sow(model(x), "h"))

    def looped(model, x):
        step = nnx.scan(
            nnx.jit(lambda m, h: m(h)), in_axes=(None, nnx.Carry), out_axes=nnx.Carry, length=1
        )
        return step(model, jh.sow(model(x), "h"))

    for g in (
        nnx.jit(f),
        nnx.remat(nnx.jit(f)),
        looped,
        lambda m, x: nnx.cond(x[0] > 0, f, f, m, x),
        lambda m, x: nnx.vmap(nnx.jit(f), in_axes=(None, 0))(m, x[None])[0],
        lambda m, x: f(*nnx.fori_loop(0, (x[0] > 0) + 1, lambda _, c: c, (m, x))),
    ):
        same(jh.cut(g, "h")(model, x)[1](-x), model(-x))
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    with refused("updates a model"):
        jh.cut(nnx.jit(f), "h")(norm, jnp.stack([x, -x]))


def test_a_container_may_be_written_with_what_it_held():
    def cut(write):
        def f(state, x):
            state["a"], state["b"] = write(state["a"], state["b"])
            return clobber(x) * state["a"]

        return jh.cut(f, "h")({"a": jnp.array(X), "b": jnp.ones(2)}, X)

    def twice(step):
        return lambda *ab: lax.scan(lambda ab, _: (step(*ab), None), ab, length=3)[0]

    keep, swap = jax.jit(lambda a, b: (a, b)), jax.jit(lambda a, b: (b, a))
    for write in (keep, twice(keep), lambda *ab: lax.cond(X[0] > 0, keep, keep, *ab)):
        same(cut(write)[1](2.0), 2 * X)
    for write in (swap, twice(swap), lambda *ab: lax.cond(X[0] > 0, swap, keep, *ab)):
        with refused("writes an array into a container"):
            cut(write)


def test_variables_and_keys_are_used_by_the_half_that_runs():
    def f(x):
        def step(h):
            jh.state.assign("count", jh.state.variable("count", lambda: 0) + 1)
            return append(h + jax.random.normal(jh.state.next_key()))

        return loop(step, x, 3)

    def whole(x):
        value, resume = jh.cut(f, "h", step=0)(x)
        return jh.state.variable("count", lambda: 0), resume(value)

    run = lambda f: jh.state.pure(f)({"count": 0}, 1, X)  # noqa: E731
    ((count, out), state), want = run(whole), run(f)
    same((count, out, state), (1, *want))
    with refused("outside it"):
        run(jh.cut(f, "h", step=0))[0][1](X)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("f", "step"), [(mixed, 2), (jax.vmap(mixed), 2), (generate, (1, 0)), (jax.vmap(until), 1)]
)
def test_explicit_shardings(f, step):
    mesh = jax.make_mesh((2,), "i", axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        value, resume = jh.cut(f, "h", step=step)(jax.device_put(X - 1, jax.P("i")))
        out = resume(np.asarray(value))
    assert jax.typeof(value).sharding.spec == jax.P("i")
    same(out, f(X - 1))


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize(
    ("f", "step"),
    [(lambda x: append(x) + 1, 0), (mixed, 2), (jax.vmap(layers), 1), (generate, (1, 0))],
)
def test_explicit_shardings_with_no_mesh_set(wrap, f, step):
    mesh = jax.make_mesh((2,), "i", axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))
    _, resume = wrap(jh.cut(f, "h", step=step))(x)
    for new in (0.0, -X, jnp.array(-X)):
        want = jh.cut(f, "h", step=step)(X)[1](new)
        same(resume(new), want)
    same(wrap(lambda resume: resume(-X))(resume), want)
    same(jh.cut(lambda v: resume(jh.sow(v, "v")), "v")(X)[1](-X), want)


@pytest.mark.slow
def test_inside_a_shard_map_and_around_a_jit_that_places_its_results():
    def whole(f, x):
        value, resume = jh.cut(f, "h", step=(1, 0))(x)
        return resume(value)

    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], "i"), jax.P("i")
    mapped = jax.shard_map(lambda x: whole(generate, x), mesh=mesh, in_specs=specs, out_specs=specs)
    same(jax.jit(mapped)(X), generate(X))
    sharding = jax.NamedSharding(mesh, specs)
    assert whole(jax.jit(generate, out_shardings=sharding), X).sharding == sharding


def in_shard_map(x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    return jax.shard_map(clobber, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(x)


def sometimes(x):
    return lax.cond(x[0] > 0, append, jnp.sin, x)


def with_rule(x):
    f = jax.custom_jvp(lambda x: clobber(x))
    f.defjvp(lambda xs, dots: (xs[0], dots[0]))
    return f(x)


def with_ref(x):
    ref = jax.new_ref(x)
    return clobber(x) + ref[...]


@dataclasses.dataclass
class Box:
    x: object


@pytest.mark.parametrize(
    ("f", "step", "phrases"),
    [
        (layers, (), ["Site 'h' (sown at", "append axes [3]", "too few"]),
        (layers, 3, ["append axes [3]", "step=3 is out of range"]),
        (layers, -4, ["step=-4 is out of range"]),
        (layers, (0, 0), ["step=(0, 0) has too many"]),
        (nested, (0, 1), ["[2, 3, 2]", "too few"]),
        (generate, (0, 2), ["[?, 2]", "out of range"]),
        (generate, (-1, 0), ["an end that is not known"]),
        (clobber, 0, ["mode is 'clobber'", "no append axes"]),
        (lambda x: jh.sow(jh.sow(x, "h"), "h"), (), ["'strict', but it runs again"]),
        (lambda x: loop(clobber, x, 0), (), ["never runs"]),
        (lambda x: count_to(x[0], clobber), (), ["depends on data", "mode='append'"]),
        (lambda x: append(count_to(x[0])), 1, ["in the `while` at", "as data decides"]),
        (lambda x: append(sometimes(x)), 0, ["in a branch of a `cond`", "as data decides"]),
        (sometimes, 1, ["append axes [?]", "out of range in every branch"]),
        (lambda x: jh.sow(x, "hh"), (), ["'h' in `cut` matches no site", "closest", "'hh'"]),
        (jnp.sin, (), ["No site has the tag 'intermediates'", "jh.tap"]),
        (in_shard_map, (), ["Site 'h'", "inside a `shard_map`"]),
        (with_rule, (), ["Site 'h'", "custom derivative"]),
        (jax.grad(lambda x: clobber(x).sum()), (), ["Site 'h'", "under a derivative inside"]),
        (with_ref, (), ["a `Ref` that it made"]),
        (lambda x: clobber(x) if x[0] > 0 else x, (), ["needs the value of an array"]),
        (lambda x: Box(clobber(x)), (), ["no pytree"]),
        (lambda x: (lambda y: lambda: y)(clobber(x)), (), ["inside a closure"]),
        (lambda x: (clobber(y) for y in x), (), ["lazy `generator`"]),
        (
            lambda x: lax.cond(x[0] > 0, lambda: clobber(x)[0], lambda: clobber(x[0])),
            (),
            ["float32[] in one branch", "float32[2] in another"],
        ),
    ],
)
def test_refusals(f, step, phrases):
    with refused(*phrases) as error:
        jh.cut(f, "h", step=step)(jnp.array(X))
    assert "functools" not in str(error.value)


def test_filters_narrow_the_sites_that_the_name_may_match():
    def f(x):
        return jh.sow(jh.sow(x, "a") + 1, "b")

    for options in (
        {"allowlist": "b"},
        {"blocklist": lambda path: path == "a", "select": None},
        {"allowlist": ["b", "c"], "missing": "ignore"},
    ):
        same(jh.cut(f, "*", **options)(X)[0], X + 1)
    same(jh.cut(jh.tap(f, "nothing"), "a", missing="ignore")(X)[0], X)
    with refused("Site 'a'", "leaves it out"):
        jh.cut(f, "a", blocklist="a")(X)
    with refused("'c' in `allowlist` matches no site"):
        jh.cut(f, "*", allowlist=["b", "c"])(X)
    with refused("'c' in `cut` matches no site", "test_cut.py"):
        jh.cut(f, "c", missing="ignore")(X)
    for option, value in {"select": jh.at[0], "reduce": jnp.sum, "capacity": 3}.items():
        with refused(f"takes no `{option}`", "`resume`"):
            jh.cut(f, "a", **{option: value})


def test_a_write_to_a_container_is_refused_and_undone():
    cache = {}
    with refused("writes an array into a container"):
        jh.cut(lambda cache, x: cache.update(x=clobber(x + 1)), "h")(cache, jnp.array(X))
    assert not cache


LOG = []


class Logging:
    def __call__(self, h):
        LOG.append(h)


def test_a_write_to_a_closure_is_refused_and_undone():
    log, cache, last = [1.0], {"inner": {}}, None

    def assign(h):
        nonlocal last
        last = h

    def assign_global(h):
        global LAST
        LAST = h

    for write in (
        log.append,
        lambda h: cache["inner"].update(h=h),
        assign,
        assign_global,
        Logging(),
    ):
        with refused("writes an array into a container or a closure", "test_cut.py"):
            jh.cut(lambda x, write=write: write(clobber(x + 1)), "h")(jnp.array(X))
    assert (log, cache, last, LOG, "LAST" in globals()) == ([1.0], {"inner": {}}, None, [], False)
    jh.cut(lambda x: log.append(clobber(x).shape), "h")(X)
    assert log == [1.0, X.shape]


def test_bad_arguments():
    cut = functools.partial(jh.cut, layers)
    for step in (1.0, True, "0", None, slice(2), (0, None)):
        with refused("`step` must be an integer"):
            cut("h", step=step)
    with refused("`step` is traced"):
        jax.jit(lambda i: cut("h", step=i))(0)
    with refused("non-empty string"):
        cut(["h"])
    with refused("no option 'steps'", "step"):
        cut("h", steps=0)
    with refused("come in a second call"):
        cut("h", X)
