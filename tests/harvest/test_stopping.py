"""A reap with `select` stops after the last execution that it needs, and changes nothing else.

Each step passes through a pure callback, which JAX may drop, so the log shows what really ran.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, jitted_or_not, loop, normal, operations, same, temporaries
from jax import lax
from jax.experimental import checkify, io_callback, sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X = np.float32(0.0)
LOG = []


def _note(x):
    LOG.append(x.max().item())
    return x


def seen(x):
    """`x`, logged if it is computed. The derivative needs that too."""
    frozen = lax.stop_gradient(x)
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return x * (1 + jax.pure_callback(_note, shape, frozen, vmap_method="expand_dims") - frozen)


def counted(f, *args):
    """The result, and how many values were logged."""
    LOG.clear()
    result = jax.block_until_ready(f(*args))
    jax.effects_barrier()
    return result, len(LOG)


def step(x):
    return append(seen(x + 1))


def ten(x, f=step, **kwargs):
    return loop(f, x, 10, **kwargs)


def outside(f, **options):
    return jax.jit(jh.reap(f, **options))


def inside(f, **options):
    return jh.reap(jax.jit(f), **options)


def both(f, **options):
    return jax.jit(inside(f, **options))


def in_wrapper(f, **options):
    return outside(lambda *args: 2 * jax.jit(f)(*args), **options)


each_jit = pytest.mark.parametrize("reap", [outside, inside, both, in_wrapper])
either_jit = pytest.mark.parametrize("reap", [outside, inside])


def check(reap, f, index, steps):
    got, count = counted(reap(f, select=jh.at[index]), X)
    same(got["h"], np.asarray(jh.reap(f)(X)["h"])[index])
    assert count == steps


@pytest.mark.sample(6)
@each_jit
@pytest.mark.parametrize(
    ("index", "forwards", "backwards"),
    [
        (0, 1, 10),
        (2, 3, 8),
        (-1, 10, 1),
        (-7, 4, 7),
        (slice(1, 4), 4, 9),
        (slice(2, 8, 4), 7, 8),
        (slice(5, 2, -1), 6, 7),
        (slice(6, None), 10, 4),
        (slice(None, -6), 4, 10),
        (np.array([4, 1, 4]), 5, 9),
        (np.arange(10) == 3, 4, 7),
    ],
    ids=str,
)
def test_a_scan_stops_after_the_last_selected_step(reap, index, forwards, backwards):
    check(reap, ten, index, forwards)
    check(reap, functools.partial(ten, reverse=True), index, backwards)


@either_jit
def test_the_last_step_stops_at_the_site(reap):
    check(reap, lambda x: seen(ten(x, lambda x: seen(step(x)))), 2, 5)


@pytest.mark.sample(3)
@either_jit
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("unroll", [1, 2, True])
def test_each_step_reads_its_own_rows(reap, reverse, unroll):
    def f(x):
        def layer(x, w):
            return jnp.sin(append(x * w["a"] + w["b"])), x

        return lax.scan(layer, x, {"a": normal(6), "b": normal(6, seed=1)}, 6, reverse, unroll)

    check(reap, f, 3, 0)


@pytest.mark.sample(4)
@either_jit
@pytest.mark.parametrize(
    ("index", "steps"),
    [((1, 2), 13), (1, 20), ((slice(None), 0), 31), ((np.array([0, 2]), np.array([5, 1])), 26)],
    ids=str,
)
def test_nested_scans_stop_at_each_level(reap, index, steps):
    check(reap, lambda x: loop(ten, x, 4), index, steps)


@pytest.mark.sample(4)
@either_jit
@pytest.mark.parametrize(
    ("index", "steps"), [(0, 1), (3, 4), (10, 11), (11, 12), (13, 14), (22, 23)]
)
def test_executions_before_between_and_after_loops(reap, index, steps):
    check(reap, lambda x: step(ten(step(ten(step(x))))), index, steps)


WRAPPERS = {
    "checkpoint": lambda x: jax.checkpoint(ten)(x),
    "checkpointed step": lambda x: ten(x, jax.checkpoint(step)),
    "jitted step": lambda x: ten(x, jax.jit(lambda x: seen(jax.jit(step)(x)) * 0 + x + 1)),
    "fori": lambda x: lax.fori_loop(0, 10, lambda _, x: step(x), x),
}


@pytest.mark.sample(3)
@either_jit
@pytest.mark.parametrize("name", WRAPPERS)
def test_structure_does_not_matter(reap, name):
    check(reap, WRAPPERS[name], 2, 5 if name == "jitted step" else 3)


@either_jit
def test_a_scan_in_a_vmap(reap):
    check(reap, lambda x: jax.vmap(ten)(x + jnp.arange(3.0)), (slice(None), 2), 3)


@either_jit
def test_a_scan_in_a_shard_map(reap):
    def f(x):
        def block(x):
            return ten(x, lambda x: append(x + lax.pmean(x, "d") + 1))

        mesh = jax.make_mesh((4,), "d", axis_types=(jax.sharding.AxisType.Auto,))
        return jax.shard_map(block, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x + jnp.arange(4))

    check(reap, f, (slice(None), 2), 0)


@either_jit
def test_a_tapped_scope(reap):
    f = jh.tap(lambda x: ten(x, jax.named_scope("layer")(lambda x: seen(x + 1))), {"h": "layer"})
    check(reap, f, 2, 3)


ENDLESS = {
    "while": lambda x: lax.while_loop(lambda x: x >= 0, step, x),
    "condition": lambda x: lax.while_loop(lambda x: append(x + 1) > 0, lambda x: seen(x + 1), x),
    "fori": lambda x: lax.fori_loop(0, 2**31 - 1, lambda _, x: step(x), x),
    "traced fori": lambda x: lax.fori_loop(0, 10**9 + x.astype(int), lambda _, x: step(x), x),
}


@either_jit
@pytest.mark.parametrize("name", ENDLESS)
def test_a_loop_that_would_go_on_for_ever(reap, name):
    assert counted(reap(ENDLESS[name], select=jh.at[3]), X) == ({"h": 4}, 4)


@either_jit
def test_a_while_loop_that_ends_too_soon_still_says_so(reap):
    def f(x):
        return lax.while_loop(lambda x: x < 3, step, x)

    got, count = counted(reap(f, select=jh.at[np.array([1, 5])]), X)
    same(got, {"h": [2, np.nan]})
    assert count == 3


@either_jit
def test_a_while_loop_in_a_scan(reap):
    def f(x):
        return ten(x, lambda x: lax.while_loop(lambda y: y < x + 5, step, x))

    assert counted(reap(f, select=jh.at[1, 2]), X) == ({"h": 8}, 8)


def two_sites(x):
    return ten(jh.sow(x, "first"), lambda x: append(seen(step(x)), "g"))


@pytest.mark.sample(3)
@either_jit
@pytest.mark.parametrize(
    ("select", "steps"),
    [({"h": 4, "g": 1}, 9), ({"h": 1, "g": 4}, 10), ({"h": 3, "g": 3}, 8), ({"h": 1}, 20)],
    ids=str,
)
def test_the_latest_site_decides(reap, select, steps):
    want = jh.reap(two_sites)(X)
    want.update((name, want[name][i]) for name, i in select.items())
    got, count = counted(reap(two_sites, select={k: jh.at[i] for k, i in select.items()}), X)
    same(got, want)
    assert count == steps


@either_jit
def test_a_later_site_needs_the_rest_unless_it_is_left_out(reap):
    def f(x):
        return jh.sow(ten(x), "out")

    select = {"h": jh.at[2]}
    assert counted(reap(f, select=select), X) == ({"h": 3, "out": 10}, 10)
    assert counted(reap(f, select=select, blocklist="out"), X) == ({"h": 3}, 3)


def test_a_result_needs_the_rest_only_if_it_is_used():
    f = jh.call_and_reap(ten, select=jh.at[2])
    assert counted(jax.jit(f), X) == ((10, {"h": 3}), 10)
    assert counted(jh.call_and_reap(jax.jit(ten), select=jh.at[2]), X) == ((10, {"h": 3}), 10)
    assert counted(jax.jit(lambda x: f(x)[1]), X) == ({"h": 3}, 3)
    assert operations(f, X)["while"] == 1


def test_python_may_read_the_results_of_a_function_that_is_not_jitted():
    totals = []
    assert jh.reap(lambda x: totals.append(float(ten(x))), select=jh.at[2])(X) == {"h": 3}
    assert totals == [10]


def test_a_result_that_leaves_by_a_side_door_needs_the_rest():
    def f(x):
        totals = []
        return jh.reap(lambda x: totals.append(ten(x)), select=jh.at[2])(x), totals

    assert counted(jax.jit(f), X) == (({"h": 3}, [10]), 10)


@pytest.mark.parametrize(
    ("plant", "want"),
    [
        (lambda h: 2 * h, 14),
        (jh.at[1].set(7.0), 8),
        (jh.at[8].add(7.0), 3),
        (np.arange(10.0), None),
    ],
)
def test_with_plants_and_reduce(plant, want):
    def f(x):
        return ten(x, lambda x: append(step(x), "g"))

    harvest = jh.harvest(f, select=jh.at[2], reduce=jnp.negative)
    reaps, count = counted(jax.jit(lambda x: harvest({"h": plant}, x)[1]), X)
    assert reaps["g"] == -(want or 2)
    assert count == (3 if want else 0)


def printed(x):
    jax.debug.callback(_note, x)
    return x


def written(x):
    return io_callback(_note, jax.typeof(x), x, ordered=True)


@pytest.mark.sample(6)
@each_jit
@pytest.mark.parametrize("effect", [printed, written])
@pytest.mark.parametrize("place", ["before", "in", "after"])
def test_each_effect_runs_as_often_as_before(reap, effect, place):
    def f(x):
        before, within, after = (effect if p == place else abs for p in ("before", "in", "after"))
        return after(ten(before(x), lambda x: within(append(x + 1))))

    assert counted(reap(f, select=jh.at[2]), X)[0] == {"h": 3}
    assert sorted(LOG) == {"before": [0], "in": list(range(1, 11)), "after": [10]}[place]


@each_jit
def test_an_effect_before_the_loop_does_not_need_it(reap):
    check(reap, lambda x: ten(printed(x)), 2, 4)


@either_jit
def test_an_effect_in_reduce_runs_at_every_step(reap):
    f = functools.partial(ten, f=lambda x: append(x + 1))
    assert counted(reap(f, select=jh.at[2], reduce=printed), X) == ({"h": 3}, 10)


@either_jit
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_ref_gets_every_write(reap, is_argument):
    total = jax.new_ref(X)

    def f(x, ref=total):
        def adding(x):
            ref[...] += 1
            return append(x + 1)

        ten(x, adding)

    assert reap(f, select=jh.at[2])(X, *[total] * is_argument) == {"h": 3}
    assert total[...] == 10


@either_jit
def test_checks_in_later_steps_still_fail(reap):
    def f(x):
        return ten(x, lambda x: (checkify.check(x < 7, "too large"), append(x + 1))[1])

    error, reaps = checkify.checkify(reap(f, select=jh.at[2]))(X)
    assert "too large" in error.get()
    assert reaps == {"h": 3}
    root = functools.partial(ten, f=lambda x: append(x + 1 + 0 * jnp.sqrt(6 - x)))
    error, _ = checkify.checkify(reap(root, select=jh.at[2]), checkify.nan_checks)(X)
    assert "nan" in error.get()


@either_jit
def test_an_outer_harvest_sees_every_step_once(reap):
    def f(x):
        return ten(x, lambda x: jh.sow(step(x), "other", tag="outer", mode="append"))

    got, count = counted(jh.call_and_reap(reap(f, select=jh.at[2]), tag="outer"), X)
    same(got, ({"h": 3}, {"other": np.arange(1, 11)}))
    assert count == 10


@either_jit
def test_an_outer_tap_sees_every_step_once(reap):
    f = functools.partial(ten, f=lambda x: append(jax.named_scope("layer")(lambda x: x + 1)(x)))
    tapped = jh.tap(reap(f, select=jh.at[2]), {"layer": "layer"})
    same(jax.jit(jh.call_and_reap(tapped))(X), ({"h": 3}, {"layer": np.arange(1, 11)}))


@either_jit
def test_a_variable_gets_every_update(reap):
    def counting(x):
        jh.state.assign("count", jh.state.variable("count", int) + 1)
        return append(x + 1)

    run = jh.state.pure(reap(functools.partial(ten, f=counting), select=jh.at[2]))
    same(run({"count": 0}, None, X), ({"h": 3}, {"count": 10}))


JITTED = jax.jit(lambda scale, x: ten(scale * x))


def _drops_the_result(x):
    """Has a docstring."""
    JITTED(1, x=x)


def _reads_the_result(x):
    assert JITTED(1, x) == 10


def _cleans_up(x):
    try:
        return JITTED(1, x)
    finally:
        pass_ = x  # noqa: F841


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("f", "steps"),
    [
        (lambda x: JITTED(1, x), 3),
        (_drops_the_result, 3),
        (_reads_the_result, 10),
        (_cleans_up, 10),
        (lambda x: float(JITTED(1, x)), 10),
        (lambda x: [JITTED(1, x)], 10),
    ],
)
def test_a_function_that_only_calls_a_jit_stops_too(f, steps, tmp_path):
    assert counted(jh.reap(f, select=jh.at[2]), X) == ({"h": 3}, steps)
    collect = lambda x: jh.collect(f, [x], tmp_path, select=jh.at[2])[0]  # noqa: E731
    assert counted(collect, X) == ({"h": 3}, steps)


def test_the_name_that_such_a_function_calls_may_change():
    model = JITTED
    read = jh.reap(lambda x: model(1, x), select=jh.at[2])
    assert counted(read, X) == ({"h": 3}, 3)
    model = lambda _, x: _reads_the_result(x)  # noqa: E731
    assert counted(read, X) == ({"h": 3}, 10)


def test_one_compilation_serves_every_index():
    traced = jax.jit(lambda i, x: jh.reap(ten, select=jh.at[i])(x))
    jitted = jax.jit(ten)
    for f in (traced, lambda i, x: jh.reap(jitted, select=jh.at[i])(x)):
        f(1, X)
        with compilations() as events:
            assert [counted(f, i, X) for i in (0, 6)] == [({"h": 1}, 1), ({"h": 7}, 7)]
        assert not events
    assert counted(traced, -8, X) == ({"h": 3}, 3)
    assert np.isnan([traced(i, X)["h"] for i in (10, -11, 2**31 - 1, -(2**31))]).all()


def test_lanes_with_different_indices_take_their_steps_together():
    def read(i, ws):
        return jh.reap(lambda: lax.scan(lambda x, w: (step(x) * w, None), X, ws), select=jh.at[i])()

    got, count = counted(jax.jit(jax.vmap(read, (0, None))), jnp.array([3, 0, 1]), jnp.ones(10))
    same(got, {"h": [4, 1, 2]})
    assert count == 4


WS, H = normal(12, 32, 32) / 5, normal(32, seed=1)


def network(ws, h, tanh=jnp.tanh, reverse=False):
    return lax.scan(lambda h, w: (tanh(append(seen(h @ w))), None), h, ws, reverse=reverse)[0]


def by_hand(ws, h):
    return jnp.tanh(jnp.tanh(h @ ws[0]) @ ws[1]) @ ws[2]


def total(f):
    return lambda *args: jnp.sin(jax.tree.leaves(f(*args))[0]).sum()


DERIVATIVES = {
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "jvp": lambda f: lambda *args: jax.jvp(total(f), args, args),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(total(f))),
    "hessian": lambda f: jax.hessian(total(f), 1),
    "grad of vmap": lambda f: jax.grad(total(lambda ws, h: jax.vmap(f, (None, 0))(ws, h[None]))),
    "vmap of grad": lambda f: lambda ws, h: jax.vmap(jax.grad(total(f)), (None, 0))(ws, h[None]),
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.parametrize(
    "compose",
    [
        lambda d, **options: jax.jit(d(jh.reap(network, **options))),
        lambda d, **options: jax.jit(d(inside(network, **options))),
        lambda d, **options: d(outside(network, **options)),
        lambda d, **options: d(inside(network, **options)),
    ],
    ids=["jit", "two jits", "of jit", "of a reap of a jit"],
)
@pytest.mark.slow
def test_a_derivative_stops_too(name, compose):
    got, count = counted(compose(DERIVATIVES[name], select=jh.at[2]), WS, H)
    same(got, DERIVATIVES[name](by_hand)(WS, H), 1e-4)
    assert count <= (6 if name == "checkpoint" else 3)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.slow
def test_a_traced_index_has_a_derivative(reverse):
    def read(ws, i):
        return jh.reap(network, select=jh.at[i])(ws, H, reverse=reverse)

    order = slice(None, None, -1 if reverse else 1)
    got = jax.jit(jax.grad(total(read)))(WS[order], 9 if reverse else 2)
    same(got[order], jax.grad(total(by_hand))(WS, H), 1e-4)


@pytest.mark.slow
def test_a_training_step_runs_each_layer_once():
    def loss(ws):
        out, reaps = jh.call_and_reap(network, select=jh.at[2])(ws, H)
        return out.sum(), reaps["h"]

    got, count = counted(jax.jit(jax.grad(loss, has_aux=True)), WS)
    same(got, (jax.grad(lambda ws: network(ws, H).sum())(WS), by_hand(WS, H)), 1e-4)
    assert count == 12


@either_jit
def test_an_effect_in_a_custom_rule_runs_at_every_step(reap):
    same_value = jax.custom_vjp(lambda x: x)
    same_value.defvjp(lambda x: (printed(x), None), lambda _, ct: (printed(ct),))
    read = reap(functools.partial(ten, f=lambda x: append(same_value(x + 1))), select=jh.at[2])
    assert counted(jax.grad(lambda x: read(x)["h"]), X) == (1, 20)


def test_custom_rules_do_not_matter_where_nothing_is_differentiated():
    tanh = jax.custom_jvp(lambda x: jnp.tanh(x))
    tanh.defjvps(lambda dot, y, _: dot * (1 - y * y))

    def loss(probe, ws):
        return probe @ jh.reap(network, select=jh.at[2])(ws, H, tanh)["h"]

    got, count = counted(jax.jit(jax.grad(loss)), H, WS)
    same(got, by_hand(WS, H), 1e-4)
    assert count == 3


@jitted_or_not
def test_a_linear_loop_can_be_transposed(wrap):
    read = wrap(jh.reap(functools.partial(ten, f=lambda x: 2 * append(x)), select=jh.at[3]))
    assert jax.linear_transpose(lambda x: read(x)["h"], X)(X + 1) == (8,)


@pytest.mark.slow
def test_sparsify():
    def read(m, x):
        return jh.reap(ten, select=jh.at[2])(x, lambda x: append(m @ x))

    same(sparse.sparsify(read)(sparse.BCOO.fromdense(2 * jnp.eye(2)), jnp.ones(2)), {"h": [8, 8]})


def test_a_traced_index_promotes_no_dtype():
    with jax.numpy_dtype_promotion("strict"):
        read = jax.jit(lambda i: jh.reap(ten, select=jh.at[i])(X, lambda x: 2 * append(x + 1)))
        assert read(2) == {"h": 7}


@either_jit
def test_an_outer_handler_sees_every_step_once(reap):
    def counting(f):
        return jh.handle(f, {"exp2": lambda n, x, **_: (jnp.exp2(x), n + 1)})(0, X)[1]

    read = reap(functools.partial(ten, f=lambda x: append(lax.exp2(-x))), select=jh.at[1])
    slope = jax.jit(jax.grad(lambda x: read(x)["h"]))
    slope(X)
    assert counting(read) == counting(slope) == 10


def test_the_weights_are_not_copied():
    def read(ws, h):
        f = functools.partial(lax.scan, lambda h, w: (append(jnp.tanh(h @ w)), None))
        return jh.reap(f, select=jh.at[9])(h, ws)

    assert temporaries(read, WS, H) < 2 * WS[0].nbytes


def test_a_jit_keeps_its_static_and_donated_arguments():
    f = jax.jit(lambda x, n: loop(step, x, n), static_argnums=1, donate_argnums=0)
    assert counted(jh.reap(f, select=jh.at[2]), jnp.zeros(()), 10) == ({"h": 3}, 3)


def test_without_jit_every_step_runs():
    with jax.disable_jit():
        assert counted(inside(ten, select=jh.at[2]), X) == ({"h": 3}, 10)


@pytest.mark.parametrize("outputs", [False, True])
def test_collect(tmp_path, outputs):
    def collect():
        return jh.collect(jax.jit(ten), [X, X + 1], tmp_path, outputs=outputs, select=jh.at[2])[1]

    want = ({"h": 4, "outputs": 11}, 20) if outputs else ({"h": 4}, 6)
    assert counted(collect) == want


# Logs as `seen` does, with a callback that only the compiler can see.
_logged_p = Primitive("logged")
_logged_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_logged_p, mlir.lower_fun(seen, multiple_results=False))


def two_halves(x, log=_logged_p.bind):
    early = jh.sow(log(x + 1), "early")
    return log(jh.sow(ten(early, lambda x: append(log(x + 1), "late")), "last"))


HALVES = jax.jit(two_halves)


def dropping_the_result(x):
    HALVES(x)


@pytest.mark.parametrize("f", [HALVES, lambda x: HALVES(x), dropping_the_result])
@pytest.mark.parametrize("options", [{}, {"reduce": jnp.abs}], ids=["plain", "function"])
@pytest.mark.parametrize(("name", "value", "steps"), [("early", 1, 1), ("last", 11, 11)])
def test_without_select_a_jit_stops_after_the_last_reaped_site(f, options, name, value, steps):
    for _ in range(2):
        assert counted(jh.reap(f, allowlist=name, **options), X) == ({name: value}, steps)
    most = {"most": jh.stats.maximum(name, axes=())}
    assert counted(lambda: jh.accumulate(f, [X], most, **options)) == ({"most": value}, steps)


@pytest.mark.parametrize("options", [{}, {"reduce": jnp.abs}], ids=["plain", "function"])
def test_without_select_a_callback_that_may_be_a_check_still_runs(options):
    f = jax.jit(functools.partial(two_halves, log=seen))
    assert counted(jh.reap(f, allowlist="early", **options), X) == ({"early": 1}, 12)


def test_a_jit_whose_result_is_wanted_runs_whole_after_one_that_stopped(tmp_path):
    for _ in range(2):
        assert counted(jh.reap(HALVES, allowlist="early"), X) == ({"early": 1}, 1)
        assert counted(jh.call_and_reap(HALVES, allowlist="early"), X) == ((11, {"early": 1}), 12)
    store = jh.collect(HALVES, [X], tmp_path, allowlist="early", outputs=True)
    assert store[0] == {"early": 1, "outputs": 11}


@pytest.mark.parametrize("options", [{}, {"reduce": jnp.abs}], ids=["plain", "function"])
def test_effects_after_the_last_site_of_a_jit_still_happen(options):
    printed, total = [], jax.new_ref(0.0)

    @jax.jit
    def f(x):
        y = 2 * jh.sow(x, "h")
        jax.debug.callback(printed.append, y)
        total[...] += y
        return y

    assert [jh.reap(f, **options)(x)["h"] for x in (1.0, 2.0)] == [1, 2]
    jax.effects_barrier()
    assert (printed, total[...]) == ([2, 4], 6)


@pytest.mark.parametrize("options", [{}, {"reduce": jnp.abs}], ids=["plain", "function"])
def test_a_reap_of_a_jit_that_donates_or_places_its_result(options):
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P("d"))
    f = lambda x: (jh.sow(x.sum(), "h") * x, x + 1)  # noqa: E731
    x = jnp.ones(4)
    assert jh.reap(jax.jit(f, out_shardings=split), **options)(x)["h"].devices() == set(
        jax.devices()
    )
    assert jh.reap(jax.jit(f, donate_argnums=0), **options)(x) == {"h": 4}
    assert x.is_deleted()


def test_a_jit_that_is_named_after_the_reap_is_made():
    reap = jh.reap(lambda x: later(x), allowlist="early")
    later = HALVES
    assert counted(reap, X) == ({"early": 1}, 1)
    reap = jh.reap(lambda x: later(x), allowlist="early")
    later = lambda x: HALVES(x) + 1  # noqa: E731
    assert counted(reap, X) == ({"early": 1}, 12)


@pytest.mark.parametrize(
    "options", [{}, {"reduce": jnp.abs}, {"select": jh.at[:]}], ids=["plain", "function", "select"]
)
def test_an_argument_that_only_the_result_reads_still_names_the_devices(options):
    mesh, x = jax.sharding.Mesh(jax.devices(), "d"), jnp.arange(8.0)
    double = jax.shard_map(
        lambda x: 2 * x, mesh=mesh.abstract_mesh, in_specs=P("d"), out_specs=P("d")
    )
    weights = jax.device_put(x, jax.NamedSharding(mesh, P("d")))
    f = jax.jit(lambda weights, x: jh.sow(double(x), "h") * weights)
    same(jh.reap(f, **options)(weights, x), {"h": 2 * x})
    f, device = jax.jit(lambda weights, x: jh.sow(2 * x, "h") * weights), jax.devices()[2]
    assert jh.reap(f, **options)(jax.device_put(x, device), x)["h"].devices() == {device}
