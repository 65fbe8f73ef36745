"""`reversible_scan`, against `lax.scan`."""

import functools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, normal, same
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

WS, X, BIAS = normal(5, 2, 3, 3) / 3, normal(4, 3), jnp.array([0.1, -0.2, 0.3])


def model(scan, ws, x, bias, **options):
    def layer(carry, w):
        a, b = carry
        with jax.named_scope("first"):
            a = a + jh.sow(jnp.tanh(b @ w[0] + bias), "update", mode="append")
        b = b * jnp.exp(jnp.tanh(a @ w[1]) / 4) + 0.1
        return (jh.sow(a, "a", mode="append"), b), a.mean()

    (a, b), ys = scan(layer, (x, jnp.zeros_like(x)), ws, **options)
    return (a * b).sum() + (ys * jnp.arange(len(ys))).sum()


def agree(transform, *args, tolerance=1e-4, **options):
    """Checks a function of the model under both scans. Only ours gets the options."""
    scans = functools.partial(jh.reversible_scan, **options), lax.scan
    args = args or (WS, X, BIAS)
    ours, theirs = (jax.jit(transform(functools.partial(model, scan)))(*args) for scan in scans)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(theirs))
    same(ours, theirs, tolerance)


def grad(f):
    return jax.value_and_grad(f, (0, 1, 2))


def temporaries(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("every", [None, 1, 2, 4, 5, 9])
def test_gradients_reach_the_carry_the_rows_and_closures(every, reverse):
    agree(lambda f: grad(functools.partial(f, reverse=reverse)), every=every)


def in_lanes(f):
    return lambda ws, x, bias: jax.vmap(f, (None, 0, None))(ws, x, bias)


def summed(f):
    return lambda *args: sum(x.sum() for x in jax.tree.leaves(f(*args)))


def planted(plants):
    return lambda f: grad(functools.partial(jh.plant(f), plants))


def resumed(f):
    def run(*args):
        value, resume = jh.cut(f, "update", step=2)(*args)
        return resume(2 * value)

    return grad(run)


TRANSFORMS = {
    "value": lambda f: f,
    "forward mode": lambda f: jax.jacfwd(f, (0, 2)),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
    "hessian": lambda f: jax.hessian(f, 2),
    "reverse twice": lambda f: grad(summed(grad(f))),
    "grad of jvp": lambda f: grad(lambda *args: jax.jvp(f, args, args)[1]),
    "grad of vmap": lambda f: grad(summed(in_lanes(f))),
    "vmap of grad": lambda f: in_lanes(grad(f)),
    "jit": lambda f: grad(jax.jit(f)),
    "checkpoint": lambda f: grad(jax.checkpoint(f)),
    "scan": lambda f: grad(lambda w, x, b: lax.map(lambda x: f(w, x, b), x).sum()),
    "unroll": lambda f: grad(functools.partial(f, unroll=2)),
    "checkify": lambda f: lambda *args: checkify.checkify(grad(f))(*args)[1],
    "pickle": lambda f: cloudpickle.loads(cloudpickle.dumps(grad(f))),
    "export": lambda f: jax.export.export(jax.jit(grad(f)))(WS, X, BIAS).call,
    "reap": jh.reap,
    "reap of grad": lambda f: jh.call_and_reap(grad(f)),
    "grad of reaps": lambda f: grad(summed(jh.call_and_reap(f))),
    "grad of a selected reap": lambda f: grad(summed(jh.reap(f, select=jh.at[2]))),
    "reap_grads": lambda f: jh.reap_grads(f, argnums=0),
    "reap_grads of one": lambda f: jh.reap_grads(f, select=jh.at[1], reduce=jnp.linalg.norm),
    "plant in a branch": planted({"update": jh.at[1, :, 0].set(0.0)}),
    "plant that has no inverse": planted({"a": jnp.square}),
    "plant in the carry": planted({"a": jh.at[2].set(1.0)}),
    "mask on the carry": planted({"a": jh.at[:].multiply(np.eye(5)[:, None, :3])}),
    "tap": lambda f: jh.reap_grads(jh.tap(f, {"t": "first"}), allowlist="t"),
    "cut": resumed,
    "sweep": lambda f: jh.sweep(f, "update", axes=0),
    "gradient sweep": lambda f: jh.sweep(f, "a", axes=0, method="gradient"),
    "edges": lambda f: lambda *args: dict(jh.edge_effects(f, {"update": 0}, {"a": 0})(*args)),
}


@pytest.mark.slow
@pytest.mark.sample(5)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_transforms_as_a_scan_does(name):
    agree(TRANSFORMS[name], tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "name", ["jit", "grad of vmap", "reap of grad", "plant in a branch", "reap_grads of one"]
)
def test_memory_does_not_grow_with_the_length(name):
    def used(scan, length):
        f = TRANSFORMS[name](functools.partial(model, scan))
        run = lambda *args: f(*args)[0] if name == "reap of grad" else f(*args)  # noqa: E731
        return temporaries(run, normal(length, 2, 3, 3), normal(2, 2048, 3), BIAS)

    short = used(jh.reversible_scan, 8)
    assert used(jh.reversible_scan, 64) < 1.05 * short
    assert used(lax.scan, 64) > 5 * short


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["shard_map", "explicit"])
def test_a_sharded_batch(kind):
    def sharded(f):
        if kind == "explicit":
            return grad(f)
        total = lambda *args: lax.psum(f(*args), "d")  # noqa: E731
        return grad(jax.shard_map(total, in_specs=(P(), P("d"), P()), out_specs=P()))

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        args = map(jax.device_put, (WS, X, BIAS), (P(), P("d"), P()))
        agree(sharded, *args, every=2)


@pytest.mark.slow
def test_keys_counters_and_leaves_that_stay():
    def loss(scan, x, mask):
        def step(carry, _):
            key, drawn = jax.random.split(carry["key"])
            x = carry["x"] * jnp.exp(jax.random.normal(drawn, (3,)) / 9) + carry["i"]
            x += jnp.exp(carry["mask"])
            return carry | {"key": key, "i": (carry["i"] + 1) % 3, "x": x, "t": carry["t"] + 1}, x

        init = {"key": jax.random.key(0), "i": 0, "mask": mask, "t": 0.0, "x": x}
        return (scan(step, init, length=6)[1] ** 2).sum()

    args = BIAS, jnp.array([0, -jnp.inf, 0])
    same(*(jax.grad(loss, (1, 2))(scan, *args) for scan in (jh.reversible_scan, lax.scan)), 1e-4)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["mask", "domain", "assume", "from rest", "empty", "bfloat16"])
def test_other_layers(kind):
    mask, x = np.array([1, 0, 1], "f4"), jnp.array([0.5, 1.0, 1.5])
    step, options = {
        "mask": (lambda x, w: (x + (1 - mask) * jnp.sin(w * mask @ x))[::-1], {}),
        "domain": (lambda x, w: x**2 * jnp.exp(w / 9) / 1.5, {"domain": (0, None)}),
        "assume": (lambda x, w: x + jnp.tanh(w @ x) / 9, {"assume": "contractive"}),
        "from rest": (lambda x, w: x + w * 1e-3 + 9 * (abs(w) > 9), {}),
        "empty": (lambda x, w: x + w, {}),
        "bfloat16": (lambda x, w: x * jnp.exp(w / 4), {}),
    }[kind]
    ws = normal(0 if kind == "empty" else 4, 3)
    if kind == "from rest":
        x, ws = 0 * x, ws.at[2].set(10)
    if kind == "bfloat16":
        x, ws = x.astype(jnp.bfloat16), ws.astype(jnp.bfloat16)

    def loss(scan, x, ws):
        return jnp.sin(scan(lambda x, w: (step(x, w), None), x, ws)[0]).sum()

    scans = functools.partial(jh.reversible_scan, **options), lax.scan
    tolerance = 0.03 if kind == "bfloat16" else 1e-4
    same(*(jax.grad(loss, (1, 2))(scan, x, ws) for scan in scans), tolerance)


def shrinking(scan, a, x=X):
    return scan(lambda x, _: (a * x + 1, None), x, length=60)[0].sum()


@pytest.mark.slow
def test_drift_gives_nan_and_kept_carries_cure_it():
    error, gradient = checkify.checkify(jax.grad(functools.partial(shrinking, jh.reversible_scan)))(
        0.5
    )
    assert np.isnan(gradient)
    assert "could not rebuild a carry" in error.get()
    kept = functools.partial(jh.reversible_scan, every=7)
    same(*(jax.grad(shrinking, 1)(scan, 0.5) for scan in (kept, lax.scan)), 1e-4)


@pytest.mark.parametrize("scales", [[1, 0, 1], [1, 1, 1e-9]])
def test_a_lost_element_gives_nan_beside_a_huge_one(scales):
    def loss(x):
        step = lambda x, s: (x * jnp.array([1, s]) + 1, x[1] ** 2)  # noqa: E731
        return jh.reversible_scan(step, x, jnp.array(scales, float))[1].sum()

    assert np.isnan(jax.grad(loss)(jnp.array([1e5, 3.0]))).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("size", "shifts"), [(1, [0, -1.2999, 1000]), (1, [1e4, -1e4, 2e7]), (10**6, [0, 0, 2e7])]
)
def test_an_error_that_is_small_only_at_the_start_or_on_average_gives_nan(size, shifts):
    def loss(x):
        step = lambda x, w: (x.at[0].add(w), jnp.log(x[0]))  # noqa: E731
        return jh.reversible_scan(step, x, jnp.array(shifts, float))[1][2]

    assert np.isnan(jax.jit(jax.grad(loss))(jnp.full(size, 1.3))).all()


@pytest.mark.slow
def test_a_long_oscillation_from_rest_and_a_complex_carry():
    def swing(state, _):
        speed = state[1] - jnp.sin(state[0]) / 100
        return (state[0] + speed / 100, speed), None

    def loss(scan, x):
        turned = scan(lambda z, w: (z * jnp.exp(1j * w) + w, None), x + 1j * BIAS, WS[:, 0, 0])[0]
        return scan(swing, (x, 0.0), length=1000)[0][0] + (turned**2).real.sum()

    same(*(jax.grad(loss, 1)(scan, 1.0) for scan in (jh.reversible_scan, lax.scan)), 1e-4)


def test_effects_run_once():
    seen = []

    def step(x, w):
        jax.debug.callback(seen.append, w)
        return x * w, None

    gradient = jax.grad(lambda x: jh.reversible_scan(step, x, jnp.array([2.0, 3.0]))[0])(1.0)
    jax.effects_barrier()
    assert (gradient, seen) == (6, [2, 3])


@pytest.mark.slow
def test_without_jit_it_compiles_once():
    f, other = grad(functools.partial(model, jh.reversible_scan)), 2 * BIAS
    f(WS, X, BIAS)
    with compilations() as events:
        found = f(WS, X, other)
    assert not events
    same(found, grad(functools.partial(model, lax.scan))(WS, X, other), 1e-4)


def test_the_scan_itself_inverts():
    f = lambda x: jh.reversible_scan(lambda x, w: (x * w + 1, None), x, BIAS)[0]  # noqa: E731
    x, ildj = jh.inverse_and_ildj(f)(f(2.0))
    same((x, ildj), (2.0, -np.log(0.006)), 1e-4)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_plant_from_outside_a_derivative_is_refused(derivative):
    f = derivative(functools.partial(model, jh.reversible_scan))
    with pytest.raises(jh.HarvestError, match=r"'update'.*Put the plant inside the derivative"):
        jh.plant(f)({"update": jnp.negative}, WS, X, BIAS)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, r"Cannot invert `squares`: `integer_pow` at .*test_reversible.py:\d+ is not inj"),
        ({"every": 0}, "`every`"),
        ({"evry": 2}, "every"),
        ({"event_ndims": 1}, "takes no `event_ndims`"),
        ({"domain": ([0, 0], None)}, "domain"),
    ],
)
def test_refusals(options, words):
    def squares(x, _):
        return x**2, None

    with pytest.raises(jh.HarvestError, match=words):
        jh.reversible_scan(squares, BIAS, length=2, **options)
