"""Patches that a gradient cannot see: those that unmask a score, and those that cross a jump."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, jitted_or_not, loop, same
from jax import lax

import jaxharvest as jh

pytestmark = pytest.mark.sample(2)
X = jnp.array([1.0, 2.0, 3.0])
MASKED = X.at[1].set(-1e9)


def swept(f, value):
    return jh.sweep(lambda x: f(jh.sow(x, "h")), "h", axes=0, value=value, method="gradient")


def first_order(f, x, value, blind=()):
    return (f(x) + jax.grad(f)(x) * (value - x)).at[np.int32(blind)].set(np.nan)


def attend(h):
    return jax.nn.softmax(h) @ X


SOFTMAXES = {
    "maximum": lambda h: attend(jnp.maximum(h, jnp.finfo(h.dtype).min)),
    "clip": lambda h: attend(jnp.clip(h, -50, 50)),
    "einsum": lambda h: attend(jnp.einsum("i,->i", h, 0.5)),
    "mixed": lambda h: attend(jnp.eye(3) @ h),
    "power": lambda h: 2**h @ X / (2**h).sum(),
    "floor": lambda h: attend(jnp.where(h < -1e4, -1e4, h)),
}


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("name", SOFTMAXES)
def test_only_a_patch_that_unmasks_has_no_estimate(name, wrap):
    f, kept = SOFTMAXES[name], jnp.array([0.5, -2e9, 1.0])
    run = wrap(lambda value: swept(f, value)(MASKED))
    same(run(jnp.full(3, 5.0)), first_order(f, MASKED, 5.0, [1]), 1e-5)
    same(run(kept), first_order(f, MASKED, kept), 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_small_mask_behind_a_product_or_a_kink(name, wrap):
    f, x, kept = SOFTMAXES[name], X.at[1].set(-1000), jnp.array([0.5, -900, 1.0])
    run = wrap(lambda value: swept(f, value)(x))
    same(run(jnp.full(3, 5.0)), first_order(f, x, 5.0, [1]), 1e-5)
    same(run(kept), first_order(f, x, kept), 1e-5)


GATED = {
    "product": lambda m: attend(X + (1 - m) @ (-1e3 * jnp.eye(3))),
    "clip": lambda m: attend(X + (1 - jnp.clip(m, 0, 1)) * -1e9),
    "sigmoid": lambda m: jax.nn.sigmoid(jnp.eye(3) @ (200 * m - 199)).sum(),
    "softplus": lambda m: jax.nn.softplus(jnp.eye(3) @ (200 * m - 199)).sum(),
    "looped": lambda m: loop(lambda h: jax.nn.softmax(h + jnp.eye(3) @ (m - 1) * 1e3), X, 2) @ X,
    "empty loop": lambda m: attend(loop(jnp.exp, jnp.eye(3) @ (m - 1) * 1e3 + X, 0)),
    "branch": lambda m: lax.cond(X[0] > 0, attend, jnp.sum, jnp.eye(3) @ (m - 1) * 1e3 + X),
    "beside a norm": lambda m: attend(X * m / jnp.linalg.norm(m) + jnp.eye(3) @ (m - 1) * 1e3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GATED)
def test_a_mask_of_zeros_and_ones(name):
    f, m = GATED[name], jnp.array([1.0, 0.0, 1.0])
    same(swept(f, 1.0)(m), first_order(f, m, 1.0, [1]), 1e-5)


def test_a_relu_that_is_off_before_a_softmax_is_no_mask():
    f = lambda h: attend(jnp.eye(3) @ jax.nn.relu(h))  # noqa: E731
    same(swept(f, 2.0)(X - 2.5), first_order(f, X - 2.5, 2.0), 1e-5)


@pytest.mark.slow
@jitted_or_not
def test_the_check_in_a_metric_that_reads_a_variable(wrap):
    f = lambda h, w: attend(w @ jax.nn.relu(h[:3]) + h[3:])  # noqa: E731
    x, w = jnp.array([-1.0, 1.0, 2.0, 0.0, -1e3, 0.0]), jnp.eye(3)
    run = jh.state.pure(swept(lambda h: f(h, jh.state.variable("w", lambda: w)), 2.0))
    same(wrap(run)({"w": w}, None, x)[0], first_order(lambda h: f(h, w), x, 2.0, [4]), 1e-5)


NORMS = {
    "layer": lambda h: (h - h.mean()) / jnp.sqrt(h.var() + 1e-5),
    "deviation": lambda h: (h - h.mean()) / (h.std() + 1e-5),
    "standard": jax.nn.standardize,
    "scaled": lambda h: h * (lax.rsqrt((h**2).mean(keepdims=True) + 1e-5) * X),
    "length": lambda h: h / jnp.linalg.norm(h),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_a_residual_stream_is_not_checked_for_small_masks(name):
    calls = []

    def read(h):
        jax.debug.callback(lambda: calls.append(None))
        h = loop(lambda h: h + jax.nn.silu(jnp.eye(3) @ NORMS[name](h)), h[:3], 2)
        return attend(jnp.eye(3) @ NORMS[name](h))

    swept(read, 0.0)(jnp.arange(1.0, 5.0))  # The last element has no slope.
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize("unread", [0, 30])
@pytest.mark.parametrize("mask", [-1e3, -1e9])
@pytest.mark.parametrize("value", [1.0, 200.0])
def test_unmaskings_whose_effects_cancel(value, mask, unread):
    def f(h):
        return jax.vmap(attend)(h[:12].reshape(4, 3)) @ jnp.array([1.0, -1.0, -1.0, 1.0])

    x = jnp.concatenate([jnp.tile(X.at[0].set(mask), 4), jnp.full(unread, mask)])
    new = jnp.where(x == mask, value, x)
    same(f(new), f(x))
    same(swept(f, new)(x), first_order(f, x, new, [0, 3, 6, 9]), 1e-5)


@pytest.mark.slow
def test_selections_that_cancel_and_a_mask_that_moves():
    f, x = lambda h: h[:2].max() - h[2:].max(), jnp.array([-1e9, 1.0, -1e9, 1.0])
    same(swept(f, jnp.array([5.0, 1.0, 5.0, 1.0]))(x), [np.nan, 0, np.nan, 0])
    f, x = lambda h: attend(X.at[0].add(h.sum())), jnp.zeros(20).at[0].set(-1e3)
    same(np.isnan(swept(f, (x[::-1] - 1).at[0].set(0))(x)), np.arange(20) == 0)


@jitted_or_not
def test_a_huge_element_that_is_never_read_has_an_estimate(wrap):
    same(wrap(swept(lambda h: jax.nn.relu(h[::2]).sum(), 0.0))(abs(MASKED)), [3, 4, 1])


@pytest.mark.slow
def test_the_check_under_transformations():
    f = SOFTMAXES["clip"]
    got = jax.vmap(swept(f, 5.0))(jnp.stack([X, MASKED]))
    same(got, np.stack([first_order(f, X, 5.0), first_order(f, MASKED, 5.0, [1])]), 1e-5)
    slopes = jax.jit(jax.grad(lambda x: swept(f, 5.0)(x)[0]))(MASKED)
    same(slopes, jax.grad(lambda x: first_order(f, x, 5.0)[0])(MASKED), 1e-5)
    outer = jh.plant(swept(lambda h: f(h) * jh.sow(1.0, "gain"), 5.0))
    for run in (outer, jax.jit(outer)):
        same(run({"gain": 2.0}, MASKED), 2 * first_order(f, MASKED, 5.0, [1]), 1e-5)


@jax.custom_jvp
def jump_relu(h):
    return h * (h > 1.5)


jump_relu.defjvps(lambda dot, _, h: dot * (h > 1.5))
THRESHOLDS = jnp.full(3, 1.5)
JUMPS = {
    "where": lambda h: jnp.where(h > 1.5, h + 10, 0),
    "learned": lambda h: jax.nn.relu(h) * (h > THRESHOLDS),
    "custom": jump_relu,
    "encoded": lambda h: (lambda z: z * (z > 3))(h @ (2 * jnp.eye(3)[::-1])),
    "rounded": lambda h: h * jnp.floor(h / 3.5 + 0.5),
    "remainder": lambda h: (h + 8.5) % 10,
    "truncated remainder": jax.jit(lambda h: jnp.fmod(-8.5 - h, 10) * (jnp.arange(3) % 5 + 1)),
    "learned period": lambda h: ((h + 13.5) % (10 * THRESHOLDS) - 0.5) ** 2,
    "looped": lambda h: loop(lambda h: h * (h > 1.5), h, 2),
    "branch": lambda h: loop(lambda h: lax.cond(X[0] > 0, jump_relu, jnp.sin, h), h, 2),
    "mapped": jax.vmap(lambda h: jnp.where(h > 1.5, h, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JUMPS)
def test_only_a_patch_that_crosses_a_jump_has_no_estimate(name):
    f = lambda h: JUMPS[name](h).sum()  # noqa: E731
    same(swept(f, 2.5)(X), first_order(f, X, 2.5, [0]), 1e-5)


@pytest.mark.slow
def test_a_jump_under_transformations_and_in_a_later_layer():
    f = lambda h: JUMPS["where"](h).sum()  # noqa: E731
    got = jax.jit(jax.vmap(swept(f, 1.0)))(jnp.stack([X, X / 4]))
    same(got, np.stack([first_order(f, X, 1.0, [1, 2]), first_order(f, X / 4, 1.0)]))
    same(jax.grad(lambda x: swept(f, 2.5)(x)[1])(X), [0, 0, 1])
    layers = lambda x: loop(lambda h: append(jump_relu(h) / 2), x, 2).sum()  # noqa: E731
    got = jh.sweep(layers, "h", axes=(0, 1), value=2.0, method="gradient")(jnp.array([2.0, 8.0]))
    same(got, [[np.nan, 1], [4, 2]])
    last = lambda x: loop(lambda h: jump_relu(clobber(h)), x, 2).sum()  # noqa: E731
    same(np.isnan(jh.sweep(last, "h", axes=0, value=2.5, method="gradient")(X)), [1, 0, 0])


KINKS = {
    "leaky": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": lambda h: jax.nn.gelu(h, approximate=False) + jax.nn.softplus(h),
    "learned slope": lambda h: jnp.where(h > 0, h, X * h),
    "gated": lambda h: h * (h > 0),
    "normalised": lambda h: jax.nn.leaky_relu((h - h.mean()) / h.std()),
    "huber": lambda h: jnp.where(abs(h) < 1.5, h**2 / 2, 1.5 * (abs(h) - 0.75)),
    "softplus": lambda h: jnp.where(10 * h > 20, h, jnp.log1p(jnp.exp(10 * h)) / 10),
    "clipped norm": lambda h: jnp.where((n := jnp.linalg.norm(h)) > 3, 3 * h / n, h),
    "root": lambda h: jnp.sign(h) * jnp.sqrt(abs(h)),
    "held": lambda h: h * (lax.stop_gradient(h) > 1.5),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_patch_that_crosses_a_kink_has_an_estimate(name):
    f = lambda h: KINKS[name](h).sum()  # noqa: E731
    same(swept(f, -0.5)(X), first_order(f, X, -0.5), 1e-4)


def test_the_keys_of_a_sort_only_choose():
    with pytest.raises(jh.HarvestError, match="only through steps without a gradient"):
        swept(lambda h: X @ lax.sort_key_val(h, X)[1], 0.0)(X)
    moved = lambda h: X @ lax.sort_key_val(-h, h**2)[1]  # noqa: E731
    same(swept(moved, 0.0)(X), first_order(moved, X, 0.0))


@pytest.mark.slow
def test_a_running_softmax_may_hide_a_mask():
    f, x = lambda h: lax.cumlogsumexp(h)[-1], X.at[1].set(-1e3)
    same(swept(f, 0.0)(x), first_order(f, x, 0.0, [1]), 1e-5)


OUTPUTS = jnp.array([30.0, 20.0, 10.0])  # Of three experts.


def routed(scores, k, weigh):
    weights, chosen = lax.top_k(scores, k)
    return weigh(weights) @ OUTPUTS[chosen]


def shares(weights):
    return weights / weights.sum()


SWITCHES = {
    "one, softmax after": lambda h: routed(h, 1, jax.nn.softmax),
    "one, softmax before": lambda h: routed(jax.nn.softmax(h), 1, shares),
    "two, softmax after": lambda h: routed(h, 2, jax.nn.softmax),
    "two, softmax before": lambda h: routed(jax.nn.softmax(h), 2, shares),
    "approximate": lambda h: jax.nn.softmax((top := lax.approx_max_k(h, 1))[0]) @ OUTPUTS[top[1]],
    "scaled": lambda h: (h * OUTPUTS)[h.argmax()],
    "sorted": lambda h: (h * OUTPUTS)[jnp.argsort(h)[-1]],
    "carried by a sort": lambda h: lax.sort_key_val(h, h * OUTPUTS)[1][-1],
    "one-hot": lambda h: h.max() * (jax.nn.one_hot(h.argmax(), 3) @ OUTPUTS),
    "equal": lambda h: jnp.where(h == h.max(), h, 0) @ OUTPUTS,
    "branches": lambda h: lax.switch(h.argmax(), [jnp.sin, jnp.cos, jnp.tanh], h.max()),
    "looped": lambda h: lax.map(lambda h: (h * OUTPUTS)[h.argmax()], jnp.stack([h, 2 * h])).sum(),
}


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SWITCHES)
def test_a_loser_that_would_win_a_switch_has_no_estimate(name, wrap):
    f, x, kept = SWITCHES[name], X * 0.7, jnp.array([0.1, 1.0, 4.0])
    run = wrap(lambda value: swept(f, value)(x))
    same(run(kept.at[0].set(5.0)), first_order(f, x, kept, [0]), 1e-5)
    same(run(kept), first_order(f, x, kept), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradient", "integrated"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["one, softmax after", "one, softmax before"])
def test_a_gate_of_one_expert_has_no_slope_at_all(name, dtype, method):
    def f(x):
        return lax.map(lambda h: SWITCHES[name](append(h)), x).sum()

    x, value = jnp.stack([X, X]).astype(dtype) * 0.7, jnp.array([[2, 1, 0], [0, 1, 2]], dtype)
    same(jh.sweep(f, "h", axes=0, value=value)(x), [40, 20], 1e-2)
    same(jh.sweep(f, "h", axes=0, value=value, method=method)(x), [np.nan, 20], 1e-2)


def test_a_site_that_only_steers_a_router_through_a_norm():
    f = lambda h: SWITCHES["one, softmax before"](jnp.eye(3) @ NORMS["length"](h))  # noqa: E731
    same(swept(f, 0.0)(X), [10, 10, np.nan], 1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda h: jax.nn.log_softmax(h)[-1, h[-1].argmax()],
        lambda h: jax.nn.log_softmax(h[-1])[h[-1].argmax()],
    ],
)
def test_the_log_probability_of_the_prediction(f):
    x = jnp.stack([X[::-1], X])
    sweep = jh.sweep(lambda x: f(jh.sow(x, "h")), "h", axes=(0, 1), method="gradient")
    same(sweep(x), f(x) - jax.grad(f)(x) * x, 1e-5)


def test_an_index_that_is_used_as_a_number():
    same(swept(lambda h: h[0] * h.argmax(), 0.0)(X[:2]), [0, np.nan])


@pytest.mark.slow
def test_a_router_behind_a_norm_is_not_checked():
    calls = []

    def read(h):
        jax.debug.callback(lambda: calls.append(None))
        return h[0] + SWITCHES["two, softmax after"](jnp.eye(3) @ NORMS["layer"](h[:3]))

    swept(read, 0.0)(jnp.arange(1.0, 5.0))
    jax.effects_barrier()
    assert len(calls) == 1


ROWS = jnp.stack([MASKED, X[::-1] / 2])  # Only one device has a mask to check.


def on_devices(f, **options):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d")}
    return jax.jit(jax.shard_map(lambda x: f(x[0])[None], mesh=mesh, **specs, **options))


def by(method, f):
    return jh.sweep(lambda x: f(jh.sow(x, "h")), "h", axes=0, method=method)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradient", "integrated"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "f", [attend, SWITCHES["one, softmax after"], lambda h: jump_relu(h).sum()]
)
def test_each_device_has_its_own_estimate(f, check_vma, method):
    got = on_devices(by(method, f), check_vma=check_vma)(ROWS)
    same(got, jnp.stack(list(map(by(method, f), ROWS))), 1e-5)


def test_a_metric_that_devices_share():
    got = on_devices(by("gradient", lambda h: lax.psum(attend(h), "d")))(ROWS)
    whole = jh.sweep(
        lambda x: jax.vmap(attend)(jh.sow(x, "h")).sum(), "h", axes=1, method="gradient"
    )
    same(got, jnp.stack([whole(ROWS)] * 2), 1e-5)


@pytest.mark.parametrize(
    ("mapped", "f"),
    [
        (on_devices, lambda h: attend(h - lax.pmean(h, "d"))),
        (lambda f: jax.pmap(f, "d"), lambda h: lax.pmean(attend(h), "d")),
        (lambda f: jax.vmap(f, axis_name="d"), lambda h: lax.pmean(attend(h), "d")),
    ],
)
def test_a_gradient_would_mix_the_effects_on_lanes(mapped, f):
    with pytest.raises(jh.HarvestError, match="collective over the axis 'd'"):
        mapped(by("gradient", f))(ROWS)
