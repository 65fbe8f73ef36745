"""`jh.view`, against the same edits written by hand."""

import functools

import cloudpickle
import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fails_at_run_time
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

LAYERS, WIDTH = 3, 6
_RANDOM = np.random.default_rng(0)
WS = jnp.asarray(_RANDOM.normal(size=(LAYERS, WIDTH, WIDTH)) / 3, jnp.float32)
X = jnp.asarray(_RANDOM.normal(size=(2, 4, WIDTH)), jnp.float32)
BASIS = jnp.asarray(np.eye(WIDTH) + _RANDOM.normal(size=(WIDTH, WIDTH)) / 4, jnp.float32)
ROTATION = jnp.asarray(np.linalg.qr(BASIS)[0])

# Each function, and its inverse as someone would write it.
VIEWS = {
    "reshape": (
        lambda h: h.reshape(*h.shape[:-1], 2, 3),
        lambda y: y.reshape(*y.shape[:-2], WIDTH),
    ),
    "basis": (lambda h: h @ BASIS, lambda y: y @ jnp.linalg.inv(BASIS)),
    "transpose": (lambda h: h.T, lambda y: y.T),
    "einops": (
        lambda h: einops.rearrange(h, "b t (n d) -> n b t d", n=2),
        lambda y: einops.rearrange(y, "n b t d -> b t (n d)"),
    ),
    "pytree": (
        lambda h: {"q": h[..., :2], "k": h[..., 2:]},
        lambda y: jnp.concatenate([y["q"], y["k"]], -1),
    ),
    "elementwise": (lambda h: jnp.sinh(2 * h + 1), lambda y: (jnp.arcsinh(y) - 1) / 2),
    "rotation": (lambda h: h @ ROTATION, lambda y: y @ ROTATION.T),
}
rotate, unrotate = VIEWS["basis"]


def layer(h, w, edit=lambda h: h):
    with jax.named_scope("mix"):
        z = h @ w
    return h + jnp.tanh(edit(z))


def unrolled(x, step=layer):
    for w in WS:
        x = step(x, w)
    return (x**2).mean()


def scanned(x):
    return (lax.scan(lambda h, w: (layer(h, w), None), x, WS)[0] ** 2).mean()


def by_hand(x, edit):
    """The model, with `edit(z, i)` in the place of layer i's product."""
    for i, w in enumerate(WS):
        x = layer(x, w, functools.partial(edit, i=i))
    return (x**2).mean()


def products(x):
    found = []
    by_hand(x, lambda z, i: found.append(z) or z)
    return found


def viewed(f, fn, **options):
    return jh.tap(f, {"v": jh.view("**/mix", fn, **options)})


def stacked(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def halve(y):
    return jax.tree.map(lambda a: a.at[0].multiply(0.5), y)


@pytest.mark.sample(2)
@pytest.mark.parametrize("model", [scanned, unrolled])
@pytest.mark.parametrize("name", VIEWS)
def test_reap_and_plant(name, model):
    fn, back = VIEWS[name]
    f = viewed(model, fn)
    close(jh.reap(f)(X)["v"], stacked(map(fn, products(X))))
    expected = by_hand(X, lambda z, i: back(halve(fn(z))))
    close(jh.plant(f)({"v": halve}, X), expected)
    close(jax.jit(lambda x: jh.plant(f)({"v": halve}, x))(X), expected)


def _shift(y, i):
    return y + 0.1 * i


PLANTS = {
    "edit": (jh.at[1, ..., 0].set(0.3), lambda y, i: y.at[..., 0].set(0.3) if i == 1 else y),
    "value": (0.25, lambda y, i: jnp.full_like(y, 0.25)),
    "rows": (jnp.arange(3.0).reshape(3, 1, 1, 1), lambda y, i: jnp.full_like(y, i)),
    "indexed": (jh.indexed(_shift), _shift),
    "map": (jh.at[-1].map(jnp.sin), lambda y, i: jnp.sin(y) if i == 2 else y),
    "array": (jh.at[np.array([0, 2])].add(1.0), lambda y, i: y + (i != 1)),
    "on_grad": (jh.on_grad(halve), lambda y, i: halve(y) + lax.stop_gradient(y - halve(y))),
    "long chain": (
        functools.reduce(lambda e, _: e.at[1].add(0.05), range(19), jh.at[1].add(0.05)),
        lambda y, i: y + (i == 1),
    ),
}


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("model", [scanned, unrolled])
@pytest.mark.parametrize("name", PLANTS)
def test_each_kind_of_plant_and_its_derivatives(name, model):
    plant, edit = PLANTS[name]
    f = viewed(model, rotate)
    expected = jax.value_and_grad(by_hand)(X, lambda z, i: unrotate(edit(rotate(z), i)))
    close(jax.value_and_grad(lambda x: jh.plant(f)({"v": plant}, x))(X), expected)
    close(jh.plant(jax.jit(jax.value_and_grad(f)))({"v": plant}, X), expected)


@jax.custom_jvp
def _with_jvp(h, w):
    return layer(h, w)


_with_jvp.defjvp(lambda xs, dots: (_with_jvp(*xs), jax.jvp(_unscoped, xs, dots)[1]))


def _unscoped(h, w):
    return h + jnp.tanh(h @ w)


_with_vjp = jax.custom_vjp(lambda h, w: layer(h, w))
_with_vjp.defvjp(lambda *xs: (layer(*xs), xs), lambda xs, ct: jax.vjp(_unscoped, *xs)[1](ct))


def _on_devices(h, w):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["d"])
    return jax.shard_map(layer, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))(h, w)


def _once(h, w):
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, layer(c[1], w)), (0, h))[1]


STEPS = {
    "vmap": jax.vmap(layer, (0, None)),
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "cond": lambda h, w: lax.cond(h.sum() < 1e9, layer, lambda h, w: layer(-h, w), h, w),
    "shard_map": _on_devices,
    "while": _once,
    "custom_jvp": _with_jvp,
    "custom_vjp": _with_vjp,
}


def _first(y):
    return y.at[..., 0].set(0.3)


def _in_basis(basis, x):
    return by_hand(x, lambda z, i: _first(z @ basis) @ jnp.linalg.inv(basis))


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", STEPS)
def test_a_traced_basis_reaches_every_construct(name):
    def tapped(basis):
        return viewed(functools.partial(unrolled, step=STEPS[name]), lambda h: h @ basis)

    def planted(basis, x):
        return jh.plant(tapped(basis))({"v": _first}, x)

    def inside(basis, x):
        return jh.plant(jax.grad(lambda b, x: tapped(b)(x), (0, 1)))({"v": _first}, basis, x)

    close(jax.jit(planted)(BASIS, X), _in_basis(BASIS, X))
    if name.startswith("custom"):
        with pytest.raises(jh.HarvestError, match=r"'v'.*custom derivative.*closes over"):
            inside(BASIS, X)
    elif name != "while":
        expected = jax.grad(_in_basis, (0, 1))(BASIS, X)
        close(jax.jit(jax.grad(planted, (0, 1)))(BASIS, X), expected)
        close(jax.jit(inside)(BASIS, X), expected)


@pytest.mark.slow
@pytest.mark.parametrize("step", [_with_jvp, _with_vjp])
def test_custom_rules_have_the_view_too(step):
    def tapped(basis):
        return viewed(lambda x: step(x, WS[0]).sum(), lambda h: h @ basis)

    def total(basis):
        return (jh.reap(tapped(basis))(X)["v"] ** 2).sum()

    close(jax.grad(total)(BASIS), jax.grad(lambda b: ((X @ WS[0] @ b) ** 2).sum())(BASIS), 1e-4)
    reaps = jax.jit(lambda b: jh.reap(jax.grad(tapped(b)))(X))(BASIS)
    close(reaps["v"][0], X @ WS[0] @ BASIS)
    value, _ = jax.jit(lambda b: jh.plant(jax.value_and_grad(tapped(b)))({"v": _first}, X))(BASIS)
    close(value, layer(X, WS[0], lambda z: unrotate(_first(rotate(z)))).sum())


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("model", [scanned, unrolled])
@pytest.mark.parametrize("name", ["basis", "reshape", "elementwise"])
def test_gradients_and_cuts_are_in_the_views_coordinates(name, model):
    fn, back = VIEWS[name]
    f, ys = viewed(model, fn), stacked(map(fn, products(X)))
    loss, reaps, grads = jh.reap_grads(f)(X)
    close(loss, model(X), 1e-6)
    close(reaps["v"], ys)
    close(grads["v"], jax.grad(lambda d: by_hand(X, lambda z, i: back(fn(z) + d[i])))(0 * ys))
    value, resume = jh.cut(f, "v", step=1)(X)
    close(value, ys[1])
    close(resume(value), model(X), 1e-6)
    close(
        jax.value_and_grad(resume)(value / 2),
        jax.value_and_grad(lambda v: by_hand(X, lambda z, i: back(v) if i == 1 else z))(value / 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [scanned, unrolled])
@pytest.mark.parametrize("name", ["basis", "reshape", "elementwise"])
def test_sweeps(name, model):
    fn, back = VIEWS[name]
    f, ys = viewed(model, fn), stacked(map(fn, products(X)))

    def scaled(share):
        return by_hand(X, lambda z, i: back(jnp.moveaxis(moved(z) * (1 - share[i]), -1, 2)))

    def moved(z):
        return jnp.moveaxis(fn(z), 2, -1)

    shape = (LAYERS, ys.shape[3])
    runs = jax.vmap(scaled)(jnp.eye(np.prod(shape)).reshape(-1, *shape)).reshape(shape)
    close(jh.sweep(f, "v", axes=(0, 3))(X), runs)
    estimates = model(X) + jax.grad(scaled)(jnp.zeros(shape))
    close(jh.sweep(f, "v", axes=(0, 3), method="gradient")(X), estimates)


def _flops(f, *args):
    return jax.jit(f).lower(*args).compile().cost_analysis()["flops"]


@pytest.mark.slow
def test_a_reshape_costs_a_sweep_what_a_sown_one_does():
    fn, back = VIEWS["reshape"]

    def sown(x):
        return by_hand(x, lambda z, i: back(jh.sow(fn(z), "v", mode="append")))

    costs = [_flops(jh.sweep(f, "v", axes=(0, 3)), X) for f in (viewed(unrolled, fn), sown)]
    assert costs[0] == costs[1]


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("model", [scanned, unrolled])
def test_untouched_executions_go_on_bit_for_bit(model, wrap):
    # Most of these values saturate, so a round trip would give NaN.
    f = jh.tap(model, {"v": jh.view("**/mix", lambda h: jnp.tanh(50 * h)), "z": "**/mix"})
    plain = jh.tap(model, {"z": "**/mix"})

    def run(f, plants):
        return wrap(jax.value_and_grad(lambda x: jh.plant(f)(plants, x)))(X)

    def dropped(x, i):
        return jh.plant(f)({"v": jh.at[i].set(0.0, mode="drop")}, x)

    unviewed = wrap(jh.call_and_reap(plain))(X)[0]
    same(wrap(jh.call_and_reap(f))(X)[0], unviewed)
    same(run(f, {"z": halve}), run(plain, {"z": halve}))
    same(wrap(jh.reap_grads(f, blocklist="v"))(X), wrap(jh.reap_grads(plain))(X))
    close(run(f, {"v": jh.at[1].set(0.0)}), run(plain, {"z": jh.at[1].set(0.0)}), 1e-6)
    close(jax.jit(jax.value_and_grad(dropped))(X, 7), jax.value_and_grad(model)(X), 1e-6)
    # XLA may fuse a model's operations otherwise around a `cond`, so this is the value alone.
    alone = viewed(_scoped, lambda h: jnp.tanh(50 * h))
    same(wrap(lambda x: jh.plant(alone)({"v": lambda y: y}, x))(X), X)
    same(wrap(jh.reap_grads(lambda x: alone(x)[0, 0, 0]))(X)[0], X[0, 0, 0])


def test_an_inverse_is_planned_once_and_only_for_a_plant():
    traces = []

    def deep(x):
        for _ in range(30):
            with jax.named_scope("mix"):
                x = x + 1
        return x

    f = jh.tap(deep, {"v": jh.view("mix", lambda h: traces.append(1) or 2 * h), "z": "mix"})
    assert jh.plant(f)({"z": jh.at[3].set(0.0)}, 0.0) == 26
    assert len(traces) == 1
    assert jh.plant(f)({"v": jh.at[3].set(2.0)}, 0.0) == 27
    assert len(traces) == 3


@pytest.mark.slow
def test_a_cached_trace_serves_whatever_is_planted_next():
    f = jax.jit(jh.tap(scanned, {"v": jh.view("**/mix", rotate), "z": "**/mix"}))
    for _ in range(2):
        close(jh.plant(f)({"z": _first}, X), by_hand(X, lambda z, i: _first(z)))
        close(jh.plant(f)({"v": _first}, X), _in_basis(BASIS, X))
    with jh.sowing():
        later = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(f)(X))
    close(jh.plant(later)({"v": _first}, X)[0], _in_basis(BASIS, X))
    value, resume = jh.cut(f, "z", step=0)(X)
    expected = by_hand(X, lambda z, i: unrotate(_first(rotate(z))) if i else z)
    close(jh.plant(resume)({"v": _first}, value), expected)


@pytest.mark.slow
def test_a_closure_is_never_stale():
    held = {}
    f = viewed(jax.jit(scanned), lambda h: h @ held["basis"])
    for held["basis"] in (BASIS, ROTATION, np.asarray(BASIS.T)):
        close(jh.plant(f)({"v": _first}, X), _in_basis(held["basis"], X))


@pytest.mark.slow
def test_two_views_of_one_value_and_two_harvests():
    fn, back = VIEWS["elementwise"]
    f = jh.tap(scanned, {"a": jh.view("**/mix", rotate), "b": jh.view("**/mix", fn)})
    expected = by_hand(X, lambda z, i: back(halve(fn(unrotate(_first(rotate(z)))))))
    close(jh.plant(f)({"a": _first, "b": halve}, X), expected)

    def edit(z, i):
        return unrotate(rotate(z) + (i == 0) + 2 * (i == 2))

    inner = functools.partial(jh.plant(jax.value_and_grad(f)), {"a": jh.at[0].add(1.0)})
    close(jh.plant(inner)({"a": jh.at[2].add(2.0)}, X), jax.value_and_grad(by_hand)(X, edit))


def _two_widths(x):
    with jax.named_scope("a"):
        x = x + 1
    with jax.named_scope("b"):
        return jnp.tile(x, 2)


def test_several_patterns_split_select_sites_and_pickling():
    pairs = jh.view(["a", "b"], lambda h: h.reshape(-1, 2))
    f = cloudpickle.loads(cloudpickle.dumps(jh.tap(_two_widths, {"v": pairs}, split=True)))
    x = jnp.arange(2)
    same(jh.reap(f, select=jh.at[0, :, 1])(x), {"v/0": np.array([2]), "v/1": np.array([2, 2])})
    same(jh.plant(f)({"v/1": jh.at[0, 1].set(0)}, x), np.array([1, 2, 0, 0]))
    assert "int32[1,2,2]" in str(jh.sites(f)(x)).replace(" ", "")


@pytest.mark.slow
def test_collect(tmp_path):
    store = jh.collect(viewed(scanned, rotate), [X, X], tmp_path / "store")
    close(np.asarray(store[1]["v"]), stacked(map(rotate, products(X))))


@pytest.mark.slow
def test_a_carry_of_floats_and_integers():
    def f(x):
        return lax.scan(lambda c, w: ((c[0] + 1, c[1] @ w), None), (0, x), WS)[0]

    tapped = jh.tap(f, {"v": jh.view(":scan0", lambda c: {"n": c[0], "h": rotate(c[1])})})
    plain = jh.tap(f, {"v": ":scan0"})
    close(
        jh.plant(tapped)({"v": lambda y: {"n": 2 * y["n"], "h": _first(y["h"])}}, X),
        jh.plant(plain)({"v": lambda c: (2 * c[0], unrotate(_first(rotate(c[1]))))}, X),
    )


def _scoped(x):
    with jax.named_scope("mix"):
        return x + 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_bfloat16(dtype):
    x, basis = X.astype(jnp.bfloat16), ROTATION.astype(dtype)
    out = jh.plant(viewed(_scoped, lambda h: h @ basis))({"v": _first}, x)
    assert out.dtype == jnp.bfloat16
    close(out.astype(float), _first(X @ ROTATION) @ ROTATION.T, 3e-2)


def test_a_reshape_moves_infinities():
    x = jnp.array([-jnp.inf, 1, jnp.nan, 3])
    out = jh.plant(viewed(_scoped, lambda h: h.reshape(2, 2).T))({"v": jh.at[0, 1].add(1)}, x)
    same(out, np.array([-np.inf, 2, np.nan, 4]))


@pytest.mark.sample(1)
@pytest.mark.parametrize("fn", [lambda h: h.mean(-1), lambda h: h @ BASIS[:, :2], jnp.abs])
def test_a_view_with_no_inverse_can_only_be_read(fn):
    f = jh.tap(scanned, {"v": jh.view("**/mix", fn), "z": "**/mix"})
    reaps = jh.harvest(f)({"z": jh.at[2].set(0.0)}, X)[1]
    close(reaps["v"], stacked(map(fn, products(X))))
    assert set(jh.reap_grads(f, allowlist="z")(X)[2]) == {"z"}
    planted = functools.partial(jh.plant(f), {"v": 0.0})
    for refused in (planted, jh.reap_grads(f), jh.cut(f, "v", step=0), jh.sweep(f, "v", axes=0)):
        with pytest.raises(jh.HarvestError, match=r"'v'.*views.py:\d+\) has no inverse.*injective"):
            refused(X)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("fn", "plant"),
    [
        (jnp.exp, -1.0),
        (lambda h: (h, 2 * h), lambda y: (y[0] + 1, y[1])),
        (lambda h: (h, h), lambda y: (y[0] + 1, y[1])),
    ],
    ids=["range", "surplus", "copies"],
)
def test_a_plant_with_no_preimage_is_never_finite(fn, plant):
    with pytest.raises(jh.HarvestError, match=r"'v'.*for no input"):
        jh.plant(viewed(_scoped, fn))({"v": plant}, X)
    assert np.isnan(jax.jit(lambda x: jh.plant(viewed(_scoped, fn))({"v": plant}, x))(X)).all()
    best = viewed(lambda x: _scoped(x).argmax(), fn)
    with fails_at_run_time("for no input"):
        jax.jit(lambda x: jh.plant(best)({"v": plant}, x))(X).block_until_ready()


SWALLOWING = {
    "accuracy": lambda h: (h.argmax(-1) == 0).mean(),
    "lookup": lambda h: X.ravel()[h.argmax()],
    "where": lambda h: jnp.where(h > 0, h, 0),
    "branch": lambda h: lax.cond(h.sum() > 0, lambda: h, lambda: jnp.zeros_like(h)),
    "loop": lambda h: lax.scan(lambda c, x: (c + (x > 0), None), 0.0, h.ravel())[0],
    "slice": lambda h: jnp.append(h, 1.0)[-1],
    "beside another float": lambda h: (h.argmax(), X.sum()),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", SWALLOWING)
def test_a_plant_with_no_preimage_shows_though_its_nan_is_lost(name, is_inside):
    lose = SWALLOWING[name]
    inner = viewed(lambda x: lose(_scoped(x)) if is_inside else _scoped(x), jnp.exp)
    f = inner if is_inside else lambda x: lose(inner(x))
    run = jax.jit(lambda value: jax.tree.leaves(jh.plant(f)({"v": value}, X))[-1])
    assert np.isfinite(run(2.0)).all()
    assert np.isnan(jax.export.export(run)(-1.0).call(-1.0)).all()  # So it has no callback.


AROUND = {
    "call": lambda g: g,
    "jit": jax.jit,
    "scan": lambda g: lambda x: lax.map(g, x[None])[0],
    "while": lambda g: (
        lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, g(x)), (0, x))[1]
    ),
    "vmap": lambda g: lambda x: jax.vmap(g)(x[None])[0],
    "gradient": lambda g: jax.grad(jax.checkpoint(lambda x: (g(x) * x).sum())),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_a_views_failure_leaves_any_code_around_the_tapped_function(around):
    f = around(viewed(_scoped, jnp.exp))
    best = jax.jit(lambda value: jh.plant(lambda x: f(x).argmax())({"v": value}, X))
    assert best(2.0) == 0
    with fails_at_run_time("'v'", "for no input"):
        jax.block_until_ready(best(-1.0))
    share = jax.vmap(lambda value: jh.plant(lambda x: (f(x) > 0).mean())({"v": value}, X))
    np.testing.assert_array_equal(jax.jit(share)(jnp.array([2.0, -1.0])), [1, np.nan])


def test_a_views_failure_in_a_deferred_map_raises():
    g = viewed(_scoped, jnp.exp)
    f = jax.vmap(lambda x: lax.cond(x.sum() > -99, g, jnp.sin, x) > 0)
    share = jax.jit(lambda value: jh.plant(lambda x: f(x).mean())({"v": value}, X[None]))
    assert share(2.0) == 1
    with fails_at_run_time("'v'", "for no input"):
        jax.block_until_ready((share(-1.0), jax.effects_barrier()))


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", ["cut", "sweep", "outer reap"])
def test_a_views_failure_reaches_other_experiments(how):
    def f(x):
        return jh.sow((viewed(_scoped, jnp.exp)(x) > 0).mean(), "share")

    def resumed(value):
        old, resume = jh.cut(f, "v", step=0)(X)
        return resume(jnp.full_like(old, value))

    run = {
        "cut": resumed,
        "sweep": lambda value: jh.sweep(f, "v", axes=(), value=value)(X),
        "outer reap": lambda v: jh.reap(lambda: jh.plant(f)({"v": v}, X))()["share"],
    }[how]
    run = jax.export.export(jax.jit(run))(2.0).call
    np.testing.assert_array_equal([run(2.0), run(-1.0)], [1, np.nan])


def test_a_nan_that_passes_a_choice_needs_no_callback():
    f = viewed(lambda x: jnp.where(X > 0, jax.nn.leaky_relu(_scoped(x)), 0).sum(), jnp.exp)
    run = jax.jit(lambda value: jh.plant(f)({"v": value}, X))
    assert np.isnan(jax.export.export(run)(-1.0).call(-1.0))


@pytest.mark.slow
def test_a_singular_basis_is_never_inverted():
    def planted(basis):
        return jh.plant(viewed(_scoped, lambda h: h @ basis))({"v": _first}, X)

    singular = BASIS.at[0].set(BASIS[1])
    with pytest.raises(jh.HarvestError, match=r"'v'.*singular"):
        planted(singular)
    assert np.isnan(jax.jit(planted)(singular)).all()


@pytest.mark.slow
def test_the_options_of_inverse():
    x = jnp.array([1.0, 2.0])
    f = viewed(_scoped, jnp.square, domain=(0, None))
    close(jh.plant(f)({"v": lambda y: 4 * y}, x), 2 * x)
    f = viewed(_scoped, lambda h: h + jnp.sin(h**2) / 99, assume="contractive")
    close(jh.plant(f)({"v": 0.5 + np.sin(0.25) / 99}, x), jnp.full(2, 0.5))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jh.tap(_scoped, jh.view("mix", rotate)), "whole value of one name"),
        (lambda: jh.tap(_scoped, {"v": ["a", jh.view("mix", rotate)]}), "whole value of one name"),
        (lambda: jh.view(rotate, "mix"), "pattern first"),
        (lambda: jh.view("mix", (2, 3)), "takes a function of the value"),
        (lambda: jh.view(3, rotate), "non-empty string"),
        (lambda: jh.view("mix", rotate, asume="monotone"), "no option 'asume'"),
        (lambda: jh.view("mix", rotate, assume="smooth"), "`assume` may hold"),
        (lambda: jh.reap(viewed(_scoped, lambda h: h.reshape(5)))(X), r"fails on float32\[2,4,6\]"),
        (lambda: jh.reap(viewed(_scoped, lambda h: None))(X), "must return arrays"),
        (lambda: jh.reap(jh.tap(_scoped, {"v": jh.view("max", rotate)}))(X), "matches no scope"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(jh.HarvestError, match=message):
        mistake()


@pytest.mark.slow
def test_a_hook_on_an_earlier_pullback_acts_or_is_refused():
    def planted(name):
        with jh.sowing():
            _, pullback = jax.vjp(jax.jit(viewed(unrolled, VIEWS[name][0])), X)
        return jh.plant(pullback)({"v": jh.on_grad(halve)}, 1.0)[0]

    close(planted("reshape"), jax.grad(by_hand)(X, PLANTS["on_grad"][1]))
    with pytest.raises(jh.HarvestError, match=r"'v'.*inverse of its view.*inside the `plant`"):
        planted("basis")


@pytest.mark.slow
def test_a_view_with_surplus_numbers_has_plants_but_no_gradient():
    f = jh.tap(scanned, {"v": jh.view("**/mix", lambda h: (h, rotate(h))), "z": "**/mix"})
    close(jh.plant(f)({"v": halve}, X), by_hand(X, lambda z, i: halve(z)))
    assert set(jh.reap_grads(f, blocklist="v")(X)[2]) == {"z"}
    hooked = functools.partial(jh.plant(f), {"v": jh.on_grad(halve)})
    tall = viewed(scanned, lambda h: h @ jnp.hstack([BASIS, ROTATION]))
    for refused in (jh.reap_grads(f), hooked, jh.sweep(tall, "v", axes=0, method="gradient")):
        with pytest.raises(jh.HarvestError, match=r"'v'.*more numbers.*no gradient"):
            refused(X)


def doubled(x):
    with jax.named_scope("double"):
        return 2 * x


def test_a_value_outside_the_domain_of_its_view():
    tapped = jh.tap(doubled, {"v": jh.view("double", jnp.square, domain=(0, None))})
    edit, inside, outside = {"v": jh.at[0, 1].set(1.0)}, jnp.arange(1.0, 3), jnp.array([-1.0, 2])
    grads = jh.reap_grads(lambda x: tapped(x).sum())
    for run in (jh.plant(tapped), jax.jit(jh.plant(tapped))):
        np.testing.assert_array_equal(run(edit, inside), [2, 1])
    np.testing.assert_allclose(grads(inside)[2]["v"], [[0.25, 0.125]])
    np.testing.assert_array_equal(jh.reap(tapped)(outside)["v"], [[4, 16]])
    assert np.isnan(jax.jit(jh.plant(tapped))(edit, outside)).all()
    for run in (functools.partial(jh.plant(tapped), edit), grads):
        with pytest.raises(jh.HarvestError, match="outside the view's `domain`"):
            run(outside)


def test_an_execution_that_is_not_edited_may_be_outside_the_domain():
    tapped = jh.tap(
        lambda x: doubled(-doubled(x)), {"v": jh.view("double", jnp.square, domain=(0, None))}
    )
    assert jax.jit(jh.plant(tapped))({"v": jh.at[1].set(9.0)}, -1.0) == 3


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_elementwise_view_does_not_round_the_elements_that_an_edit_spares(wrap):
    tapped = jh.tap(doubled, {"v": jh.view("double", lambda h: jax.nn.sigmoid(h)[::-1])})
    out = wrap(jh.plant(tapped))({"v": jh.at[0, 0].set(0.5)}, jnp.array([8.25, 0.1, 2.0]))
    np.testing.assert_array_equal(out, np.float32([16.5, 0.2, 0]))
