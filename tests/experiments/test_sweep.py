"""Sweeps, against a plain Python model that is patched by hand."""

import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    clobber,
    compilations,
    import_nnx,
    jitted_or_not,
    loop,
    normal,
    refused,
    same,
    temporaries,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sweep_models import OTHER, WS, X, scanned, unrolled, with_scopes

import jaxharvest as jh
from jaxharvest._base import progress
from jaxharvest._sweep import runs

pytestmark = pytest.mark.sample(1)
methods = pytest.mark.parametrize("method", ["exact", "gradient"])


def by_hand(axes, value, method, shape=(3, 2, 4)):
    """In NumPy and float64, with a central difference for the gradient."""

    def run(share):
        h = np.float64(X)
        for w, s, v in zip(np.float64(WS), share, np.broadcast_to(value, shape), strict=True):
            h = np.tanh(h @ w)
            h = h + s * (v - h)
        return np.sin(h).sum()

    want = np.zeros([shape[axis] for axis in axes])
    for index in np.ndindex(want.shape):
        mask = np.zeros(shape)
        np.moveaxis(mask, axes, range(len(axes)))[index] = 1
        slope = (run(1e-6 * mask) - run(-1e-6 * mask)) / 2e-6
        want[index] = run(mask) if method == "exact" else run(0 * mask) + slope
    return want


@methods
@pytest.mark.parametrize("axes", [(), (0,), (2,), (0, 2), (2, 0), (-1, 0, 1)])
def test_any_axes_in_any_order(axes, method):
    got = jh.sweep(scanned, "h", axes=axes, value=OTHER, method=method)(WS, X)
    same(got, by_hand(axes, OTHER, method), 1e-5)


@methods
@pytest.mark.parametrize(
    "value", [0.0, 1, np.float64(OTHER[0]), OTHER[:, :1], OTHER[0, 0].tolist()], ids=np.shape
)
def test_the_value_broadcasts_as_a_plant_does(value, method):
    got = jh.sweep(scanned, "h", axes=[0, 1], value=value, method=method)(WS, x=np.asarray(X))
    same(got, by_hand((0, 1), value, method), 1e-5)


@methods
@jitted_or_not
@pytest.mark.parametrize(
    "f",
    [unrolled, jax.jit(scanned), jax.checkpoint(scanned), jh.tap(with_scopes, {"h": "layer*"})],
    ids=["unrolled", "jit", "remat", "tapped"],
)
def test_structure_does_not_matter(f, wrap, method):
    got = wrap(jh.sweep(f, "h", axes=(0, 2), value=OTHER, method=method, batch_size=5))(WS, X)
    same(got, by_hand((0, 2), OTHER, method), 1e-5)


@methods
@pytest.mark.parametrize("kind", ["vmap", "auto", "explicit"])
def test_lane_and_device_axes(kind, method):
    mesh = jax.make_mesh(
        (2,), ("d",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )

    def f(ws, x):
        if kind == "vmap":
            return jax.vmap(scanned, (None, 0))(ws, x).sum()
        local = lambda ws, x: scanned(ws, x[0])[None]  # noqa: E731
        return jax.shard_map(local, in_specs=(P(), P("d")), out_specs=P("d"))(ws, x).sum()

    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("d")))
        value = np.swapaxes(np.asarray(OTHER), 0, 1)
        got = jh.sweep(f, "h", axes=(1, 0), value=value, method=method)(WS, x)
    same(got, by_hand((0, 1), OTHER, method), 1e-5)


@methods
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_site_compiles_each_program_once(kind, method):
    mesh = jax.make_mesh((2,), ("d",), (kind,))
    x = jax.device_put(X, NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh), compilations() as events:
        got = jh.sweep(scanned, "h", axes=(0, 1), method=method, batch_size=2)(WS, x)
    assert len(events) == {"exact": 2, "gradient": 1}[method]
    same(got, by_hand((0, 1), 0.0, method), 1e-5)


@pytest.mark.parametrize("batch_size", [None, 1, 5, 24, 1000, np.int64(7)])
def test_it_compiles_two_programs_whatever_the_chunks(batch_size, monkeypatch):
    monkeypatch.setattr(runs, "_SECONDS_PER_CALL", 0)
    jax.clear_caches()
    twice = 2 * X

    def run(x, value):
        metric = lambda: scanned(WS, x)  # noqa: E731
        return jh.sweep(metric, "h", axes=(0, 1, 2), value=value, batch_size=batch_size)()

    with compilations() as events:
        run(twice, 1.0)
        got = run(X, 0.5)
    assert len(events) == 2  # What the runs share, and the runs.
    same(got, by_hand((0, 1, 2), 0.5, "exact"), 1e-5)


@pytest.mark.slow
def test_memory_follows_the_batch_size_and_not_the_sweep():
    ws, x = normal(6, 64, 64), normal(128, 64)

    def memory(axes, size):
        return temporaries(jh.sweep(scanned, "h", axes=axes, batch_size=size), ws, x)

    assert memory((0, 2), 3) < 1.2 * memory(0, 3)
    assert memory((0, 2), 48) > 8 * memory((0, 2), 3)


@methods
def test_pytree_sites_and_results(method):
    def f(x):
        site = jh.sow({"k": x, "v": 2 * x[:, 0]}, "kv")
        return {"rows": site["k"].sum(1) + site["v"], "total": site["v"].sum()}

    got = jh.sweep(f, "kv", axes=0, method=method)(jnp.array([[1.0, 2.0], [3.0, 4.0]]))
    same(got, {"rows": [[0, 13], [5, 0]], "total": [6, 2]})


@methods
def test_a_clobbered_site_is_patched_at_every_execution(method):
    def f(x):
        return loop(lambda h: h + clobber(x), jnp.zeros(2), 3).sum()

    same(jh.sweep(f, "h", axes=0, method=method)(jnp.array([1.0, 10.0])), [30, 3])


@methods
def test_infinite_scores_that_stay_as_they_are(method):
    def f(x):
        return jnp.exp(jh.sow(jnp.where(jnp.tri(2, dtype=bool), x, -jnp.inf), "scores")).sum()

    value = jh.reap(f)(jnp.ones((2, 2)))["scores"]
    got = jh.sweep(f, "scores", axes=0, value=value, method=method)(jnp.zeros((2, 2)))
    same(got, [2 + np.e, 1 + 2 * np.e] if method == "exact" else [4, 5])


@pytest.mark.parametrize("masked", [-np.inf, np.nan])
def test_an_element_that_is_not_finite_spoils_only_a_patch_that_changes_it(masked):
    def f(x):
        mask = jnp.tri(2, dtype=bool)
        return jnp.where(mask, jh.sow(jnp.where(mask, x, masked), "scores"), 0).sum()

    x = jnp.array([[1.0, 2.0], [4.0, 8.0]])
    same(jh.sweep(f, "scores", axes=0)(x), [12, 1])
    same(jh.sweep(f, "scores", axes=0, method="gradient")(x), [np.nan, 1])
    still = jh.reap(f)(0 * x)["scores"]
    same(jh.sweep(f, "scores", axes=0, value=still, method="gradient")(x), [12, 1])


def attention(x, masked, scale=1.0, site=lambda scores: jh.sow(scores, "h")):
    scores = site(x + jnp.where(jnp.tri(3, dtype=bool), 0, masked))
    return (jax.nn.softmax(scale * scores) * jnp.array([1.0, 2.0, 5.0])).sum()


def first_order(f, x, value):
    """For each row of `x`."""
    return f(x) + (jax.grad(f)(x) * (value - x)).reshape(len(x), -1).sum(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("masked", "scale"),
    [(-1e9, 1), (-1e4, 1), (-1e3, 1), (-100, 1), (-50, 1), (-10, 20), (1e9, -1), (-3e38, 1)],
)
def test_a_masked_score_spoils_only_the_estimate_of_a_patch_that_unmasks_it(masked, scale):
    x = normal(3, 3) / 10
    scores, other = (jh.reap(attention)(x, masked)["h"] for x in (x, -x))
    by_hand = lambda scores: attention(x, masked, scale, lambda _: scores)  # noqa: E731
    value = other.at[1, 2].set(0.0)  # The first row changes too, but stays masked.
    sweep = lambda value: jh.sweep(attention, "h", axes=0, value=value, method="gradient")  # noqa: E731
    same(
        sweep(value)(x, masked, scale), first_order(by_hand, scores, other).at[1].set(np.nan), 1e-5
    )
    same(sweep(other)(x, masked, scale), first_order(by_hand, scores, other), 1e-5)


@pytest.mark.slow
@jitted_or_not
def test_masked_scores_in_a_loop_and_for_each_result(wrap):
    def f(xs):
        return lax.map(lambda x: attention(x, -1e3, site=append), xs)

    got = wrap(jh.sweep(f, "h", axes=(0, 1), method="gradient", batch_size=2))(normal(2, 3, 3))
    same(np.isnan(got), np.eye(2, dtype=bool)[:, None] & np.array([[True], [True], [False]]))


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("masked", [-1e9, -1e4])
@pytest.mark.parametrize(
    "best",
    [
        jnp.max,
        lambda h: h[h.argmax()],
        lambda h: -jnp.min(-h),
        lambda h: lax.top_k(h, 1)[0][0],
        lambda h: jnp.sort(h)[-1],
        lambda h: lax.cummax(h)[-1],
        lambda h: jnp.maximum(jnp.maximum(h[0], h[3]), jnp.maximum(h[1], h[2])),
        lambda h: jnp.where(h > h[::-1], h, h[::-1])[:2].sum() - 1,
    ],
)
def test_a_patch_that_unmasks_the_winner_of_a_selection(best, masked):
    x, value = jnp.array([masked, masked, 2.0, 1.0]), jnp.array([5.0, 0.0, 3.0, 1.0])
    sweep = jh.sweep(lambda x: best(jh.sow(x, "h")), "h", axes=0, value=value, method="gradient")
    same(sweep(x), [np.nan, 2, 3, 2])


@pytest.mark.slow
@pytest.mark.parametrize("sow", [append, clobber])
def test_a_selection_that_is_masked_in_an_early_step(sow):
    f = lambda xs: lax.map(lambda x: sow(x).max(), xs).sum()  # noqa: E731
    xs = jnp.array([[-1e9, -1.0], [-3.0, 2.0]], jnp.bfloat16)
    same(np.isnan(jh.sweep(f, "h", axes=-1, method="gradient")(xs)), [True, False])


@pytest.mark.slow
def test_scores_before_their_mask_have_an_estimate():
    x = 30 * normal(3, 3) * (1 - np.tri(3)) + normal(3, 3, seed=1)
    f = lambda x: attention(jh.sow(x, "h"), -1e3, site=lambda scores: scores)  # noqa: E731
    same(jh.sweep(f, "h", axes=0, method="gradient")(x), first_order(f, x, 0), 1e-5)


def experts(h):
    weights, chosen = lax.top_k(jax.nn.softmax(h @ WS[0, :, :3]), 2)
    return (weights[:, None] * (h @ WS[chosen] + WS[chosen, 0])).sum()


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "piecewise",
    [
        jax.nn.relu,
        jax.nn.leaky_relu,
        lambda h: jax.nn.logsumexp(jax.nn.relu(h)),
        lambda h: jax.nn.logsumexp(jnp.where(h > 0, h, 0)),
        lambda h: h * (h > 0) + 2.0 * (1 - (h > 0)) * h,
        lambda h: h[h.argmax()],
        lambda h: h[jnp.argsort(h)[-2:]],
        lambda h: lax.cond((top := h.max()) > 0, jnp.sin, jnp.negative, top),
        lambda h: h + lax.stop_gradient(jnp.round(h) - h),
        lambda h: h + lax.stop_gradient(h).argmax(),
        lambda h: loop(lambda h: jnp.where(h > 0, h, h / 2) @ WS[0], h, 2),
        lambda h: experts(h / 1e3),
        jnp.median,
    ],
)
@pytest.mark.slow
def test_a_kink_is_merely_inexact(piecewise):
    f, x = lambda x: piecewise(jh.sow(x, "h")).sum(), jnp.array([-1e3, -100.0, 0.5, 2.0])
    got = jh.sweep(f, "h", axes=0, value=3.0, method="gradient")(x)
    same(got, first_order(f, x, 3.0), 1e-4)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("jumps", "primitive"),
    [
        (lambda h: h.sum() + 10 * h.argmax(), "argmax"),
        (lambda h: h[0] + (h[1] > 0), "gt"),
        (lambda h: h[0] * (h[1] > 0), "gt"),
        (lambda h: (h.sum() + jnp.where(h > 0, 1.0, 0.0).sum()) * h[0], "gt"),
        (lambda h: jnp.where(h > 0, h, 0).sum() + X[0, h.argmin()], "argmin"),
        (lambda h: lax.cond(h[1] > 0, jnp.sin, jnp.cos, h[0]), "gt"),
        (lambda h: loop(jax.jit(lambda h: h + jnp.floor(h)), h, 2).sum(), "floor"),
    ],
)
def test_a_jump_beside_a_slope_has_no_estimate(jumps, primitive):
    with refused("'h'", f"partly through `{primitive}` (at", "test_sweep.py", 'method="exact"'):
        jh.sweep(lambda x: jumps(jh.sow(x, "h")), "h", axes=0, method="gradient")(X[0])


def test_a_large_negative_element_with_a_slope_is_not_taken_for_masked():
    f = lambda x: jh.sow(x, "h").sum()  # noqa: E731
    same(jh.sweep(f, "h", axes=0, method="gradient")(jnp.array([-1e5, 2.0])), [2, -1e5])


def test_a_patch_of_an_integer_has_no_estimate():
    def f(x, n):
        x, n = lax.map(append, (x, n))
        return (x * n).sum()

    x, n = jnp.array([1.0, 2.0]), jnp.array([3, 4])
    sweep = jh.sweep(f, "h", axes=0, value=(0.0, jnp.array([3, 5])), method="gradient")
    same(sweep(x, n), [8, np.nan])
    with refused("'h'", "clobbered", "integers"):
        jh.sweep(lambda: lax.map(clobber, (x, n))[0].sum(), "h", axes=(), method="gradient")()


@pytest.mark.parametrize("flat", [lambda h: 1.0 * h.argmax(), lambda h: lax.stop_gradient(h[0])])
def test_a_metric_without_a_gradient_has_no_estimate(flat):
    def f(x, flat):
        h = jh.sow(x, "h")
        return h.sum(), flat(h)

    x = jnp.array([1.0, 2.0])
    with refused("'h'", "only through steps without a gradient", 'method="exact"'):
        jh.sweep(f, "h", axes=0, method="gradient")(x, flat)
    same(jh.sweep(f, "h", axes=0, method="gradient")(x, lambda h: x[0]), ([2, 1], [1, 1]))


@pytest.mark.slow
@methods
def test_without_jit(method):
    with jax.disable_jit():
        same(jh.sweep(scanned, "h", axes=0, method=method)(WS, X), by_hand((0,), 0.0, method), 1e-5)


def test_half_precision_terms_are_summed_in_full():
    f = lambda x: jh.sow(x, "h").astype(np.float32).sum()  # noqa: E731
    x = jnp.ones((2, 1001), jnp.bfloat16)
    same(jh.sweep(f, "h", axes=0, method="gradient")(x), [1001, 1001])


@pytest.mark.parametrize("derivative", [jax.grad, lambda f: lambda x: jax.jvp(f, (x,), (x**0,))[1]])
def test_a_gradient_inside_the_metric(derivative):
    def f(x):
        return derivative(jax.jit(lambda x: (jh.sow(x, "h") ** 2).sum()))(x).sum()

    same(jh.sweep(f, "h", axes=0)(jnp.array([1.0, 10.0])), [20, 2])
    with refused("'h'", "takes a derivative through it", 'method="exact"'):
        jh.sweep(f, "h", axes=0, method="gradient")(jnp.array([1.0, 10.0]))


@methods
def test_a_numpy_array_that_an_inner_jit_closes_over_is_never_stale(method):
    weights = np.ones(2, np.float32)
    f = lambda x: jax.jit(lambda x: jh.sow(x, "h") @ weights)(x)  # noqa: E731
    sweep, x = jh.sweep(f, "h", axes=0, method=method), jnp.array([1.0, 2.0])
    same(sweep(x), [2, 1])
    weights *= 10
    same(sweep(x), [20, 10])


def test_nor_is_one_in_a_function_plant():
    gains, f = np.ones(2, np.float32), jax.jit(append)
    plants = {"h": lambda h: jax.jit(lambda h: h * gains)(h)}
    same(jh.plant(f)(plants, jnp.ones(2)), [1, 1])
    gains *= 10
    same(jh.plant(f)(plants, jnp.ones(2)), [10, 10])


@pytest.mark.slow
@methods
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda x: jax.jit(f)(x)])
def test_weights_die_with_their_metric(wrap, method):
    def sweep_twice():
        weights = normal(4, 4)
        metric = wrap(lambda x: jax.nn.relu(loop(lambda h: append(h @ weights), x, 2)).sum())
        jh.sweep(metric, "h", axes=0, method=method)(X)
        with compilations() as events:
            jh.sweep(metric, "h", axes=0, method=method)(X)
        assert not events
        return weakref.ref(weights)

    weights = sweep_twice()
    for _ in range(4):  # Each collection frees the next of a chain of weak caches.
        gc.collect()
    assert weights() is None


def halvings(x):
    def step(carry):
        return carry[0] // 2, carry[1] + append(carry[0] * jnp.array([1.0, 100.0])).sum()

    return lax.while_loop(lambda carry: carry[0] > 0, step, (x, 0.0))[1]


@pytest.mark.slow
def test_the_rows_of_a_buffer():
    same(jh.sweep(halvings, "h", axes=0, capacity=4)(4), [303, 505, 606, 707])
    with refused("'h'", "it has 3 rows", "`capacity=2`"):
        jh.sweep(halvings, "h", axes=0, capacity=2)(4)
    short = jax.jit(jh.sweep(halvings, "h", axes=0, capacity=2))
    same((short(2), short(4)), ([101, 202], [np.nan, np.nan]))
    same(jh.sweep(halvings, "h", axes=1, capacity=2)(4), [700, 7])
    other = jh.reap(halvings, capacity=3)(6)["h"]
    got = jh.sweep(halvings, "h", axes=(0, 1), value=other, capacity=3)(4)
    same(got, [[709, 907], [708, 807], [707, 707]])


@pytest.mark.slow
def test_the_rows_of_a_buffer_in_nested_loops_and_lanes():
    def f(xs):
        return jax.vmap(lambda x: lax.map(halvings, jnp.stack([x, 1])).sum())(xs).sum()

    got = jh.sweep(f, "h", axes=(0, 1), capacity=3)(jnp.array([1, 2]))
    same(got, 101 * (6 - np.array([[1, 1, 0], [2, 1, 1]])))


def test_integers_keys_and_empty_axes():
    f = lambda x: jh.sow(x, "n").sum()  # noqa: E731
    same(jh.sweep(f, "n", axes=0)(jnp.arange(3)), [3, 2, 1])
    same(jh.sweep(f, "n", axes=0)(jnp.ones(2, bool)), [1, 1])
    assert jh.sweep(f, "n", axes=(1, 0))(jnp.ones((0, 2))).shape == (2, 0)
    keys, other = jax.random.split(jax.random.key(0)), jax.random.key(1)
    got = jh.sweep(lambda k: jh.sow(k, "k"), "k", axes=0, value=other)(keys)
    assert (got == other).tolist() == [[True, False], [False, True]]


@pytest.mark.slow
@methods
def test_a_sweep_is_an_ordinary_function(method):
    f = jh.sweep(lambda x: jh.sow(x, "h").sum() * x[0], "h", axes=0, method=method)
    plain = lambda x: (x.sum() - x) * x[0]  # noqa: E731
    same(jax.vmap(f)(X), jax.vmap(plain)(X), 1e-5)
    x = X[0].at[1].set(0)  # Equal to the value, where the estimate still has a slope.
    same(jax.jacrev(f)(x), jax.jacrev(plain)(x), 1e-5)
    assert jh.sweep(scanned, "h", axes=0).__name__ == "scanned"
    with jax.checking_leaks():
        same(f(X[1]), plain(X[1]), 1e-5)


@methods
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_strict_flags_and_a_split_axis_beside_another(dtype, method):
    f = lambda x: jh.sow(x, "h").real.astype(np.float32).sum()  # noqa: E731
    mesh, x = jax.make_mesh((2,), ("d",)), np.arange(4).reshape(2, 2)
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jh.sweep(f, "h", axes=(0, 1), method=method)(jax.device_put(x.astype(dtype), P("d")))
    same(got, 6 - x)


@methods
def test_a_fresh_checkpoint_policy_does_not_compile_again(method):
    def f(x):
        policy = jax.checkpoint_policies.save_only_these_names("a")
        return jax.checkpoint(lambda x: scanned(WS, x), policy=policy)(x)

    jh.sweep(f, "h", axes=0, method=method)(X)
    with compilations() as events:
        jh.sweep(f, "h", axes=0, method=method)(X)
    assert not events


@methods
@jitted_or_not
def test_refs(wrap, method):
    def f(x, ref):
        ref[...] += jh.sow(x, "h")
        return ref[...].sum()

    own = wrap(lambda x: f(x, jax.new_ref(jnp.ones(2))))
    same(jh.sweep(own, "h", axes=0, method=method)(jnp.array([1.0, 2.0])), [4, 3])
    outer = jax.new_ref(jnp.ones(2))
    counted = wrap(lambda x: (jax.ref.addupdate(outer, 0, 1.0), jh.sow(x, "h").sum())[1])
    with refused("writes to a `Ref` that it did not make"):
        jh.sweep(counted, "h", axes=0, method=method)(jnp.ones(2))
    same(outer[...], [1, 1])


def test_scopes_tags_and_outer_plants():
    def f(x):
        return jh.nest(lambda x: jh.sow(x, "h", tag="t"), scope="s")(x).sum() * clobber(1.0, "gain")

    swept = jh.sweep(f, "s/h", axes=0, tag="t")
    same(jh.plant(swept)({"gain": 2.0}, jnp.array([1.0, 3.0])), [6, 2])


def test_a_model_with_state_starts_each_run_afresh():
    nnx = import_nnx()
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    f = lambda x: dropout(jh.sow(x, "h"))  # noqa: E731
    got = jh.sweep(f, "h", axes=0)(jnp.ones(16))
    same(got, f(jnp.ones(16)) * (1 - np.eye(16)))


@pytest.mark.parametrize(
    ("setting", "patience", "shown"), [(True, 99, 1), (None, 99, 0), (None, 0, 1), (False, 0, 0)]
)
def test_the_progress_bar(setting, patience, shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    jh.sweep(scanned, "h", axes=(0, 2), batch_size=5, progress=setting)(WS, X)
    assert ("12/12" in capsys.readouterr().err) == shown


def test_without_tqdm(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    jh.sweep(scanned, "h", axes=0, progress=False)(WS, X)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxharvest\[experiments\]'"):
        jh.sweep(scanned, "h", axes=0, progress=True)(WS, X)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with pytest.warns(UserWarning, match="needs tqdm"):
        same(jh.sweep(scanned, "h", axes=0)(WS, X), by_hand((0,), 0.0, "exact"), 1e-5)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"name": "g"}, ["'g'", "matches no site", "closest names are 'h'"]),
        ({"name": "g", "missing": "ignore"}, ["nothing to sweep"]),
        ({"blocklist": "h"}, ["leaves it out"]),
        ({"allowlist": "g", "missing": "ignore"}, ["nothing to sweep"]),
        ({"name": ["h"]}, ["the path of one site"]),
        ({"axes": 3}, ["Site 'h'", "helpers.py", "`axes` is [3]", "[3, 2, 4]"]),
        ({"axes": (0, -3)}, ["different axes"]),
        ({"axes": "layer"}, ["an int or several"]),
        ({"value": np.ones(3)}, ["`value` of its sweep has shape [3]", "[2, 4]", "[3, 2, 4]"]),
        ({"value": 1j}, ["`value` of its sweep has dtype complex"]),
        ({"value": jh.at[0].set(0)}, ["`value` of its sweep must be arrays"]),
        ({"value": {"h": OTHER}}, ["`value` is a dict", "`reaps['h']`"]),
        ({"method": "grad"}, ["'exact', 'gradient' or 'integrated'"]),
        ({"batch_size": 0}, ["`batch_size` must be a positive integer"]),
        ({"progress": "yes"}, ["`progress` must be"]),
        ({"reduce": jnp.sum}, ["takes no `reduce`"]),
        ({"change": "yes"}, ["`change` must be True or False"]),
        ({"steps": 0}, ["`steps` must be a positive integer"]),
        ({"batchsize": 2}, ["no option 'batchsize'", "batch_size"]),
    ],
)
def test_refused_arguments(changes, phrases):
    with refused(*phrases):
        jh.sweep(scanned, **{"name": "h", "axes": 0, **changes})(WS, X)


def test_a_wrong_name_is_not_told_to_be_ignored():
    with refused("matches no site") as caught:
        jh.sweep(scanned, "g", axes=0)(WS, X)
    assert "ignore" not in str(caught.value)


def test_refused_programs():
    def sweep(f, name="h", **options):
        return jh.sweep(f, name, axes=0, **options)(X)

    with refused("'*' matches 2: 'a', 'b'"):
        sweep(lambda x: jh.sow(jh.sow(x, "a"), "b"), "*")
    with refused("must agree", "[2, 4] and [4]"):
        sweep(lambda x: jh.sow((x, x[0]), "h"))
    with refused("has to trace its metric"):
        sweep(lambda x: float(jh.sow(x, "h").sum()))
    with refused("must return arrays, not 'text'"):
        sweep(lambda x: (jh.sow(x, "h"), "text"))
    with refused("real floats", "int32"):
        sweep(lambda x: jh.sow(x, "h").argmax(), method="gradient")
    with refused("holds no floats"):
        sweep(lambda x: jh.sow(x > 0, "h") * x, method="gradient", value=False)
    with refused("executions differ", "split=True"):
        sweep(lambda x: append(append(x)[0]))
    with refused("`capacity=n` to sweep"):
        sweep(lambda x: halvings(4))
    with refused("`while_loop`", 'method="exact"'):
        sweep(lambda x: halvings(4), method="gradient", capacity=3)
