"""A sweep's `select`, function values and `change`, by each method, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, import_nnx, jitted_or_not, loop, normal, refused, same
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sweep_models import OTHER, WS, X, scanned, unrolled, with_scopes

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)
methods = pytest.mark.parametrize("method", ["exact", "gradient", "integrated"])


def by_hand(method, axes, index=..., value=OTHER, change=True, x=X):
    """In float64, with central differences and Simpson's rule."""

    def run(ways):
        h = np.float64(x)
        for i, (w, way) in enumerate(zip(np.float64(WS), ways, strict=True)):
            h = np.tanh(h @ w)
            h = h + way * ((value(h) if callable(value) else values[i]) - h)
        return np.sin(h).sum()

    def mask_of(elements):
        return np.isin(numbers, elements).astype(float)

    def slope(at, mask):
        return (run(at + 1e-5 * mask) - run(at - 1e-5 * mask)) / 2e-5

    def share(mask, layer):
        weights = np.array([1, *[4, 2] * 19, 4, 1]) / 120
        line = layer * mask_of(part)
        return weights @ [slope(t * line, layer * mask) for t in np.linspace(0, 1, 41)]

    numbers, none = np.arange(24).reshape(3, 2, 4), np.zeros((3, 2, 4))
    values = None if callable(value) else np.broadcast_to(np.float64(value), none.shape)
    part = np.moveaxis(np.asarray(numbers[index]), axes, range(len(axes)))
    want = np.zeros(part.shape[: len(axes)])
    for i in np.ndindex(want.shape):
        mask = mask_of(part[i])
        if method == "integrated":
            layers = np.eye(3)[mask.any((1, 2)), :, None, None]
            want[i] = sum(share(mask, layer) for layer in layers)
        else:
            want[i] = run(mask) - run(none) if method == "exact" else slope(none, mask)
    return want if change else want + run(none)


SELECTIONS = {
    "layer": (1, (1,)),
    "last position": (np.s_[:, -1], (1, 0)),
    "one element": (np.s_[-1, 0, 2], ()),
    "steps": (np.s_[::-2, :, 1:9:2], (0, -1)),
    "later layers": (np.s_[1:], (2,)),
    "ellipsis": (np.s_[..., -2], (0,)),
    "repeated layers": (np.s_[[2, 0, -1]], (0, 1)),
    "repeats in a slice": (np.s_[:, :, [3, 1, 3]], (0,)),
    "pairs": (np.s_[[0, 2, 2], :, np.array([1, 3, 0])], (0,)),
    "block in front": (np.s_[1, :, [3, 0, 1]], (0, 1)),
    "overlaps": (np.s_[:, 0, [[0, 1], [1, 2], [2, 2]]], (1, 0)),
    "grid": (np.ix_([2, 1], [1], [0, 3]), (2, 0)),
    "mask": (np.s_[:, np.asarray(X > 0)], (0, 1)),
    "everything": (..., ()),
}


@pytest.mark.slow
@methods
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_is_laid_out_as_in_numpy(name, method):
    index, axes = SELECTIONS[name]
    sweep = jh.sweep(scanned, "h", axes=axes, select=jh.at[index], value=OTHER, method=method)
    same(sweep(WS, X), by_hand(method, axes, index, change=False), 2e-5)


@pytest.mark.slow
@methods
def test_traced_indices(method):
    def sweep(layers, unit, axes=(0, 1)):
        options = {"select": {"h": jh.at[layers, :, unit]}, "method": method, "change": True}
        return jh.sweep(scanned, "h", axes=axes, value=OTHER, **options)(WS, X)

    layers, jitted = np.array([[2, -1], [0, 1], [0, 3]]), jax.jit(jax.vmap(sweep, (0, None)))
    want = [by_hand(method, (0, 1), np.s_[each, :, -2]) for each in layers[:2]]
    same(jitted(layers, -2), [*want, np.full((2, 2), np.nan)], 2e-5)
    assert np.isnan(jitted(layers, 4)).all()
    got = jax.jit(lambda layers: sweep(layers, 1, 1))(layers[0])
    same(got, by_hand(method, (1,), np.s_[[2], :, 1]), 2e-5)


@pytest.mark.slow
@methods
@jitted_or_not
@pytest.mark.parametrize(
    "f",
    [
        unrolled,
        jax.checkpoint(scanned),
        jh.tap(with_scopes, {"h": "layer*"}),
        jh.tap(with_scopes, {"h": jh.view("layer*", lambda h: 2 * h)}),
    ],
    ids=["unrolled", "remat", "tapped", "viewed"],
)
def test_all_options_together(f, wrap, method):
    mean, index = lambda z: z.mean(0, keepdims=True), np.s_[:2, :, [3, 0]]
    options = {"select": jh.at[index], "value": mean, "change": True, "batch_size": 3}
    got = wrap(jh.sweep(f, "h", axes=(2, 0), method=method, **options))(WS, X)
    same(got, by_hand(method, (2, 0), index, mean), 2e-5)


@methods
def test_a_function_sees_the_patched_run(method):
    got = jh.sweep(scanned, "h", axes=2, value=lambda z: z[:, ::-1] ** 2, method=method)(WS, X)
    same(got, by_hand(method, (2,), value=lambda z: z[:, ::-1] ** 2, change=False), 2e-5)


@methods
def test_a_function_of_the_step(method):
    value = jh.indexed(lambda z, step: OTHER[step])
    got = jh.sweep(scanned, "h", axes=1, value=value, method=method, change=True)(WS, X)
    same(got, by_hand(method, (1,)), 2e-5)


@methods
def test_the_jumps_of_a_function_are_not_the_metrics(method):
    value = lambda z: (2 * z).round() / 2 * (z > z.min())  # noqa: E731
    got = jh.sweep(scanned, "h", axes=(0, 1), value=value, method=method, change=True)(WS, X)
    reaped = np.stack([value(z) for z in jh.reap(scanned)(WS, X)["h"]])
    same(got, by_hand(method, (0, 1), value=reaped), 2e-5)


@methods
def test_a_function_that_fails_only_where_it_is_not_selected(method):
    f = lambda x: loop(lambda h: append(h) - 5, x, 2).sum()  # noqa: E731
    options = {"select": jh.at[0], "value": jnp.sqrt, "method": method, "change": True}
    same(jh.sweep(f, "h", axes=0, **options)(jnp.array([4.0, 1.0])), [-2, 0], 1e-5)


@pytest.mark.slow
@methods
@pytest.mark.parametrize("kind", ["vmap", "auto", "explicit", "explicit vmap"])
def test_lanes(kind, method):
    def f(ws, x):
        if "vmap" in kind:
            return jax.vmap(scanned, (None, 0), axis_name="d" * (kind == "vmap") or None)(
                ws, x
            ).sum()
        local = lambda ws, x: scanned(ws, x[0])[None]  # noqa: E731
        return jax.shard_map(local, in_specs=(P(), P("d")), out_specs=P("d"))(ws, x).sum()

    def sweep(x, value):
        options = {"select": jh.at[[1, 1], 1:], "value": value, "method": method, "change": True}
        return jh.sweep(f, "h", axes=(1, 0, 2), **options)(WS, x)

    if kind == "vmap":
        got, value = sweep(X, lambda z: lax.pmean(z, "d")), lambda z: z.mean(0)
    else:
        types = (AxisType.Explicit if "explicit" in kind else AxisType.Auto,)
        with jax.set_mesh(jax.make_mesh((2,), ("d",), types)):
            got = sweep(jax.device_put(X, P("d")), value := lambda z: -z)
    same(got, by_hand(method, (0, 1, 2), np.s_[1:, [1, 1]], value), 2e-5)


@methods
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_site_and_result(kind, method):
    f = lambda x: loop(lambda h: 2 * append(h), x, 2).sum(1)  # noqa: E731
    options = {"select": jh.at[:, ::-1], "value": lambda z: 3 * z, "method": method, "change": True}
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        got = jh.sweep(f, "h", axes=(0, 1), **options)(jax.device_put(X, P("d")))
    same(got, np.stack([8 * np.diag(X.sum(1))[::-1]] * 2), 1e-5)


@methods
def test_pytree_sites_and_results(method):
    def f(x, n):
        site = jh.sow({"k": x, "v": 2 * x[:, 0], "n": n}, "kv")
        return {"rows": site["k"].sum(1) + site["v"], "total": (site["n"] * site["v"]).sum()}

    x, n = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 10])
    options = {"axes": 0, "select": jh.at[::-1], "method": method, "change": True}
    got = jh.sweep(f, "kv", value=lambda s: s | {"k": 0.0, "v": s["k"][:, 1]}, **options)(x, n)
    same(got, {"rows": [[0, -9], [-3, 0]], "total": [-20, 0]}, 1e-5)
    got = jh.sweep(f, "kv", value={"k": 0, "v": 0, "n": 1}, **options)(x, n)["total"]
    same(got, [-60 if method == "exact" else np.nan, -2], 1e-5)


def test_a_function_of_integers():
    f = lambda x, n: jnp.dot(*jh.sow((x, n), "h"))  # noqa: E731
    x, n, value = jnp.array([1.0, 2.0]), jnp.array([3, 4]), lambda h: (h[0], h[1] + 1)
    same(jh.sweep(f, "h", axes=0, value=value)(x, n), [12, 13])
    with refused("'h'", "computes new ones", 'method="exact"'):
        jh.sweep(f, "h", axes=0, value=value, method="gradient")(x, n)


@pytest.mark.slow
@methods
def test_nested_loops(method):
    gains = jnp.arange(1.0, 7.0).reshape(2, 3)
    f = lambda xs: (gains * lax.map(lambda row: lax.map(append, row), xs)).sum()  # noqa: E731
    for index, axes in [(np.s_[:, 1:], (0, 1)), (1, 0), (np.s_[:, [2, 0]], (0, 1))]:
        sweep = jh.sweep(f, "h", axes=axes, select=jh.at[index], method=method, change=True)
        same(sweep(jnp.ones((2, 3))), -np.asarray(gains)[index], 1e-5)


def halvings(x):
    def step(carry):
        return carry[0] // 2, carry[1] + append(carry[0] * jnp.array([1.0, 100.0])).sum()

    return lax.while_loop(lambda carry: carry[0] > 0, step, (x, 0.0))[1]


@pytest.mark.slow
def test_the_rows_of_a_buffer():
    def sweep(index, axes=0, **options):
        return jh.sweep(halvings, "h", axes=axes, select=jh.at[index], change=True, **options)

    same(sweep(np.s_[1:, 0], capacity=4)(4), [-2, -1, 0])
    same(sweep([2, 0], (0, 1), value=lambda z: 2 * z, capacity=4)(4), [[1, 100], [4, 400]])
    same(sweep(np.s_[:, 1], (), value=jh.indexed(lambda z, i: z + i), capacity=1)(4), 3)
    for index in (3, 4, np.s_[3:]):
        with refused("'h'", "never ran"):
            sweep(index, capacity=4)(4)
    assert np.isnan(jax.jit(sweep(3, capacity=4))(4)).all()
    with refused("'h'", "counts back"):
        sweep(-1, capacity=4)(4)
    with refused("'h'", "`while_loop`", 'method="exact"'):
        sweep(0, capacity=4, method="integrated")(4)


@methods
def test_a_buffer_of_branches(method):
    def f(xs):
        return lax.map(lambda x: lax.cond(x[0] > 0, append, jnp.negative, x), xs).sum()

    xs = jnp.array([[1.0, 2.0], [-3.0, 4.0], [5.0, 6.0]])
    options = {"capacity": 3, "method": method, "change": True, "value": lambda z: 2 * z}
    same(jh.sweep(f, "h", axes=1, **options)(xs), [6, 8], 1e-5)
    same(jh.sweep(f, "h", axes=0, select=jh.at[1], **options)(xs), [5, 6], 1e-5)


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("f", [scanned, unrolled])
@pytest.mark.parametrize("batch_size", [None, 1, 5])
def test_a_patch_that_changes_nothing_has_no_effect_at_all(batch_size, f, wrap):
    ws, x = normal(5, 48, 48) / 4, normal(3, 48)
    value = lambda z: z.at[0].multiply(2)  # noqa: E731
    sweep = jh.sweep(f, "h", axes=(0, 1), value=value, change=True, batch_size=batch_size)
    got = np.asarray(wrap(sweep)(ws, x))
    assert got[:, 0].all()
    assert not got[:, 1:].any()


@pytest.mark.parametrize("method", ["gradient", "integrated"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_small_estimate_keeps_its_digits(dtype, method):
    f = lambda x: 1e4 + jh.sow(x, "h").sum() / 2**30  # noqa: E731
    got = jh.sweep(f, "h", axes=0, method=method, change=True)(jnp.array([1, 3], dtype))
    assert got.dtype == dtype
    same(got.astype(float) * 2**30, [-1, -3])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_changes_of_counts_truths_and_infinities(batch_size):
    def f(x):
        h = jh.sow(x, "h")
        return h.all(), h.sum().astype(np.uint8), h.sum().astype(np.uint32), jnp.log(h[0] - 1)

    sweep = jh.sweep(f, "h", axes=0, value=jnp.array([2.0, 0]), change=True, batch_size=batch_size)
    same(sweep(jnp.array([1.0, 200.0])), ([0, -1], [1, -200], [1, -200], [np.inf, 0]))
    with refused("`change=True` needs a metric of numbers"):
        jh.sweep(lambda k: jh.sow(k, "k"), "k", axes=(), value=lambda k: k, change=True)(
            jax.random.key(0)
        )


@pytest.mark.slow
@methods
def test_a_sweep_is_an_ordinary_function(method):
    def sweep(x, gain):
        options = {"select": jh.at[1:, :, [0, 0]], "method": method, "change": True}
        return jh.sweep(scanned, "h", axes=0, value=lambda z: gain * z**2, **options)(WS, x)

    def want(x=X, gain=0.5):
        return by_hand(method, (0,), np.s_[1:, :, [0]], lambda z: gain * z**2, x=x)

    same(jax.vmap(sweep, (0, None))(jnp.stack([X, -X]), 0.5), [want(), want(-X)], 2e-5)
    along = (want(np.float64(X) * 1.001) - want(np.float64(X) * 0.999)) / 0.002
    slopes = jax.jit(jax.jacrev(sweep, (0, 1)))(X, 0.5)
    same((slopes[0] * X).sum((1, 2)), along, 1e-4)
    same(slopes[1], (want(gain=0.501) - want(gain=0.499)) / 0.002, 1e-4)
    same(jax.jvp(lambda x: sweep(x, 0.5), (X,), (X,))[1], along, 1e-4)


@methods
def test_a_model_with_state(method):
    nnx = import_nnx()
    dropout, linear = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    f, x = lambda model, x: model(jh.sow(x, "h")), jnp.ones(8)
    options = {"select": jh.at[2:], "value": linear, "method": method, "change": True}
    got = jh.sweep(f, "h", axes=0, **options)(dropout, x)
    same(got, np.diag(dropout(linear(x) - x))[2:], 1e-5)


@methods
def test_python_numbers(method):
    f = lambda x: (3 * jh.sow(x, "h"), 1.0)  # noqa: E731
    options = {"select": jh.at[...], "value": lambda z: z + 1, "method": method, "change": True}
    same(jh.sweep(f, "h", axes=(), **options)(2.0), (3, 0), 1e-5)


@methods
def test_a_clobbered_site(method):
    f = lambda x: loop(lambda h: h + clobber(x), jnp.zeros(3), 3).sum()  # noqa: E731
    options = {"select": jh.at[1:], "value": jnp.negative, "method": method, "change": True}
    same(jh.sweep(f, "h", axes=0, **options)(jnp.array([1.0, 10.0, 100.0])), [-60, -600], 1e-5)


@jitted_or_not
def test_a_selection_does_only_its_own_runs_from_their_layer_on(wrap):
    seen = []

    def metric(ws, x):
        def layer(h, xs):
            note = lambda h, i: (seen.append(int(i)), h)[1]  # noqa: E731
            h = jax.pure_callback(note, jax.ShapeDtypeStruct(h.shape, h.dtype), h, xs[1])
            return append(jnp.tanh(h @ xs[0])), None

        return lax.scan(layer, x, (ws, jnp.arange(3)))[0].sum()

    jax.block_until_ready(wrap(jh.sweep(metric, "h", axes=1, select=jh.at[1, :, :3]))(WS, X))
    assert np.bincount(seen).tolist() == [1, 1, 1 + 3]


@methods
def test_an_empty_selection_that_is_meant(method):
    options = {"select": jh.at[3:], "missing": "ignore", "method": method, "change": True}
    assert jh.sweep(scanned, "h", axes=(0, 1), **options)(WS, X).shape == (0, 2)
    same(jh.sweep(scanned, "h", axes=1, **options)(WS, X), [0, 0])


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"select": jh.at[3]}, ["Site 'h'", "out of range on axis 0", "[3, 2, 4]"]),
        ({"select": jh.at[:, :, [0, -5]]}, ["out of range on axis 2"]),
        ({"select": jh.at[3:]}, ["selects nothing"]),
        ({"select": jh.at[0, 0, 0, 0]}, ["has only 3 axes"]),
        ({"select": jh.at[[True, False]]}, ["a mask of size 2"]),
        ({"select": jh.at[0], "axes": 2}, ["`axes` is [2]", ".at[0]", "[2, 4]"]),
        ({"select": jh.at[:, 0], "value": OTHER[:, 0]}, ["has shape [3, 4]", "[3, 2, 4]"]),
        ({"select": {"g": jh.at[0]}}, ["one entry for 'h'"]),
        ({"select": 0}, ["`select` takes"]),
        ({"value": lambda z: z.T}, ["Site 'h'", "takes float32[2,4] but returns float32[4,2]"]),
        ({"value": lambda z: z * float(z.sum())}, ["has to trace"]),
    ],
)
def test_refusals(changes, phrases):
    with refused(*phrases):
        jh.sweep(scanned, **{"name": "h", "axes": 0, **changes})(WS, X)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradient", "integrated"])
def test_a_function_is_rounded_as_its_site_is(method):
    f = lambda x: (jh.sow(x, "h").astype(np.float32) ** 2).sum()  # noqa: E731
    x, fn = jnp.array([3], jnp.bfloat16), lambda z: z * 1.02
    sweeps = (jh.sweep(f, "h", axes=0, value=v, method=method, change=True) for v in (fn, fn(x)))
    same(*(sweep(x) for sweep in sweeps), 1e-6)
