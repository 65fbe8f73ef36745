"""Autoregressive and residual functions, which are inverted in a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import check, check_derivatives, matrix, points, table
from jax import lax, nn
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

N = 8
X, W = points(N), points(3, N, N, seed=1) / 2


def strictly_lower(n, seed=0):
    order = np.random.default_rng(seed).permutation(n)
    return order[:, None] > order


MASK = strictly_lower(N)


def affine(x, shift, log_scale):
    return x * jnp.exp(log_scale) + shift


def made(x, w, mask=MASK, transformer=affine, apply=lambda mask, w: jnp.where(mask, w, 0)):
    h = jnp.tanh(x @ apply(mask | np.eye(len(mask), dtype=bool), w[0]).T)
    return transformer(x, h @ apply(mask, w[1]).T, h @ apply(mask, w[2]).T)


def cubic(x, shift, log_scale):
    return x * jnp.exp(log_scale) + x**3 + shift


def pixel_cnn(x):
    mask = (np.arange(9) < 4).reshape(3, 3)
    shift = lax.conv(x[None, None], jnp.asarray(W[0, :3, :3] * mask)[None, None], (1, 1), "SAME")
    return x + jnp.tanh(shift[0, 0])


def sticks(x):
    z = nn.sigmoid(x)
    return z * jnp.concatenate([jnp.ones(1), jnp.cumprod(1 - z)[:-1]])


AUTOREGRESSIVE = {
    "constant masks": (lambda x: made(x, W), X),
    "batch": (lambda x: made(x, W), points(3, N)),
    "piecewise steps": (lambda x: made(x, W, transformer=lambda *a: nn.elu(affine(*a)) + x * 0), X),
    "searched steps": (lambda x: made(x, W, transformer=cubic), X),
    "gated": (lambda x: made(x, W, transformer=lambda x, m, s: m + nn.sigmoid(s) * (x - m)), X),
    "shift": (lambda x: x + jnp.tanh(jnp.pad(x[:-1], (1, 0))), points(300)),
    "running sum": (lambda x: x + jnp.sin(jnp.pad(jnp.cumsum(x)[:-1], (1, 0))) / 9, points(300)),
    "convolution": (pixel_cnn, points(4, 4)),
    "sticks": (sticks, X),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(AUTOREGRESSIVE))
def test_inverts(case):
    check(*case)


@pytest.mark.slow
@pytest.mark.parametrize("apply", [lambda m, w: jnp.where(m, w, 0), jnp.multiply])
def test_traced_masks(apply):
    check(lambda x, **kw: made(x, apply=apply, **kw), X, kwargs=dict(w=W, mask=MASK))


@pytest.mark.slow
def test_a_scan_over_layers_with_traced_masks_and_permutations():
    def flow(x, layers):
        return lax.scan(lambda x, p: (made(x, p[0], p[1])[p[2]], None), x, layers)[0]

    masks = np.stack([strictly_lower(N, seed) for seed in range(3)])
    layers = (points(3, 3, N, N) / 3, masks, np.argsort(points(3, N)))
    check(flow, X, kwargs=dict(layers=layers))


@pytest.mark.slow
@pytest.mark.parametrize("apply", [lambda m, w: jnp.where(m, w, 0), jnp.multiply])
def test_masks_that_are_applied_before_a_scan(apply):
    def flow(x, w, masks):
        return lax.scan(lambda x, w: (x + jnp.tanh(w @ x), None), x, apply(masks, w))[0]

    kwargs = dict(w=W, masks=np.stack([strictly_lower(N, seed) for seed in range(3)]))
    check(flow, X, kwargs=kwargs)
    program = str(jax.make_jaxpr(jh.inverse(flow))(X, **kwargs))
    assert program.count(" tanh ") == 2  # In the loop and in the last sweep, for all the layers.


@pytest.mark.slow
@pytest.mark.parametrize("n", [N, 130])
def test_masks_that_make_a_cycle_give_no_number(n):
    mask, w, y = strictly_lower(n), points(3, n, n) / n, points(n)
    inverse = jax.jit(checkify.checkify(jh.inverse_and_ildj(made)))
    error, (x, _) = inverse(y, w=w, mask=mask)
    assert error.get() is None
    same(made(x, w, mask), y, 1e-5)
    mask[0, 1] = mask[1, 0] = True
    error, (x, ildj) = inverse(y, w=w, mask=mask)
    assert "do not make it autoregressive" in error.get()
    assert np.isnan([*x, ildj]).all()
    assert np.isnan(jax.jit(jh.call_and_ldj(made))(y, w=w, mask=mask)[1])
    with refused("could not prove"):
        jh.inverse(lambda x: made(x, w, mask))(y)


def coupled(inner):
    return lambda x, **kwargs: jnp.concatenate([x[:N], inner(x[:N], x[N:], **kwargs)])


@pytest.mark.slow
@pytest.mark.parametrize("apply", [lambda mask, w: jnp.where(mask, w, 0), jnp.multiply])
def test_masks_that_are_computed_from_solved_elements(apply):
    f = coupled(lambda a, b, w: made(b, w, a[:, None] > a, apply=apply))
    check(f, points(2 * N), kwargs=dict(w=W))
    check_derivatives(f, points(2 * N), dict(w=W))


@pytest.mark.slow
def test_solved_masks_that_make_a_cycle_give_no_number():
    f = coupled(lambda a, b: made(b, W, jnp.abs(a[:, None] - a) > 0))
    assert np.isnan(np.hstack(jax.jit(jh.inverse_and_ildj(f))(points(2 * N)))).all()
    assert np.isnan(jax.jit(jh.call_and_ldj(f))(points(2 * N))[1])


@pytest.mark.slow
def test_a_gate_from_solved_elements_is_left_to_the_solver_that_always_works():
    def branching(a, b):
        return b + jnp.where(a > 0, 0.1, 0) * jnp.where(b.sum() > 0, b.sum(), 0)

    check(coupled(branching), np.abs(points(2 * N)))


def test_masks_that_depend_on_unsolved_elements_are_refused():
    with pytest.raises(jh.NonInvertibleError, match="could not prove"):
        jh.inverse(lambda x: made(x, W, x[:, None] > x))(X)


@pytest.mark.parametrize("depth", range(9, 14))
def test_a_dense_mask_gives_no_number_however_far_it_is_from_its_use(depth):
    def f(x, mask):
        w = jnp.where(mask, W[0], np.zeros((N, N)))
        for _ in range(depth):
            w = -w
        return x + jnp.tanh(w @ x)

    try:
        found = jax.jit(jh.inverse_and_ildj(f))(X, mask=np.ones((N, N), bool))
    except jh.NonInvertibleError:
        return
    assert np.isnan(np.hstack(found)).all()


def test_zeros_in_traced_floats_are_not_structure():
    with refused("could not prove"):
        jax.jit(jh.inverse(lambda x, w: x + jnp.tanh(w @ x)))(X, w=W[0] * MASK)
    with refused("could not prove", "make it boolean"):
        jax.jit(jh.inverse(lambda x, w, m: x + jnp.tanh(w * m @ x)))(X, w=W[0], m=1.0 * MASK)


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_the_program_does_not_grow_with_the_number_of_elements(traced):
    def size(n):
        w, mask = points(3, n, n), strictly_lower(n)
        inverse = lambda y, m: jh.inverse_and_ildj(made)(y, w=w, mask=m if traced else mask)  # noqa: E731
        return str(jax.make_jaxpr(inverse)(points(n), mask)).count("dot_general")

    assert size(8) == size(64) <= 12


@pytest.mark.slow
@pytest.mark.parametrize("transformer", [affine, cubic])
def test_derivatives_of_sweeps(transformer):
    def f(x, w):
        return made(x, w, mask=lax.optimization_barrier(MASK), transformer=transformer)

    check_derivatives(f, X, dict(w=W))


def doubled_jvp():
    f = jax.custom_jvp(lambda h, k: jnp.tanh(h * jnp.exp(k)))
    f.defjvp(lambda args, dots: (f(*args), 2 * dots[0] + args[0] * dots[1]))
    return f


def doubled_vjp():
    f = jax.custom_vjp(lambda h, k: jnp.tanh(h * jnp.exp(k)))
    f.defvjp(lambda h, k: (f(h, k), h), lambda h, g: (2 * g, h @ g))
    return f


@pytest.mark.parametrize(
    "bend", [doubled_jvp(), doubled_vjp(), lambda h, k: k * h + lax.stop_gradient(jnp.sin(h) - h)]
)
@pytest.mark.slow
def test_rules_for_derivatives_hold_in_the_conditioner(bend):
    def shift(x, w, k):
        return bend(jnp.where(MASK, w, 0) @ x, k)

    def ours(y, w, k):
        return jnp.sin(jh.inverse(lambda x: x + shift(x, w, k))(y)).sum()

    def by_hand(y, w, k):
        return jnp.sin(lax.fori_loop(0, N, lambda _, x: y - shift(x, w, k), y)).sum()

    same(*(jax.jit(jax.grad(f, (0, 1, 2)))(X, W[0], 0.3) for f in (ours, by_hand)), 1e-4)


@pytest.mark.slow
def test_a_transformer_with_a_custom_inverse():
    calls = []

    def rule(invals, outvals, out_ildjs):
        _, shift, log_scale = invals
        if shift is None or log_scale is None:
            raise jh.NonInvertibleError
        calls.append(None)
        return ((outvals - shift) * jnp.exp(-log_scale), shift, log_scale), (-log_scale, 0, 0)

    marked = jh.custom_inverse(affine)
    marked.def_inverse_and_ildj(rule)
    check(lambda x, mask: made(x, W, mask, marked), X, kwargs=dict(mask=MASK))
    assert calls


@pytest.mark.slow
def test_an_invalid_value_in_one_sweep():
    def f(x, w):
        return made(x, w, transformer=lambda x, m, s: jnp.exp(x + s) + m**2)

    def total(y, w):
        x, ildj = jh.inverse_and_ildj(f, on_invalid="-inf")(y, w=w)
        return x.sum() + ildj

    y = f(X, W).at[3].set(-1)
    assert np.isnan(jh.inverse(f)(y, w=W)).all()
    value, slopes = jax.jit(jax.value_and_grad(total, (0, 1)))(y, W)
    assert value == -np.inf
    assert not any(slope.any() for slope in slopes)


def test_a_conditioner_in_half_precision():
    def f(x, mask):
        w = jnp.where(mask, W[0], 0).astype(jnp.bfloat16)
        return x + jnp.tanh((w @ x.astype(jnp.bfloat16)).astype(x.dtype))

    x = np.float32(X)
    same(jax.jit(jh.inverse(f))(jax.jit(f)(x, MASK), mask=MASK), x)


def neural(x, w):
    lower = np.tril(np.ones((N, N), bool))
    return (lower * jnp.exp(w[1])) @ jnp.arcsinh((lower * jnp.exp(w[0])) @ x) + x


@pytest.mark.slow
def test_a_triangular_function_that_is_assumed_monotone():
    check_derivatives(neural, X, dict(w=W - 1), assume="monotone")
    with refused("could not prove"):
        jh.inverse(neural)(X, w=W)


# Contractions


def block(x, w):
    return x + jnp.sin(x @ w[0]) @ w[1]


V = np.stack([matrix(N, N, seed=seed) / 1.8 for seed in range(2)])
ROTATION = np.array([[0.0, -1], [1, 0]])
CONTRACTIVE = {
    "block": (lambda x: block(x, V), X),
    "batch of mixed scales": (lambda x: block(x, V), points(3, N) * np.array([[1e-3], [1], [1e3]])),
    "stack": (lambda x: lax.fori_loop(0, 3, lambda i, x: block(x, V)[::-1], x), X),
    "written otherwise": (lambda x: nn.relu(x @ V[0]) / 2 + x - jnp.tanh(x @ V[1]) / 2 + 1, X),
    "planar": (lambda x: x + V[0, 0] * jnp.tanh(V[1, 0] @ x + 0.3), X),
    "radial": (lambda x: x + (x - 1) / (2 + jnp.linalg.norm(x - 1)), X),
    "nearly not": (lambda x: x + 0.99 * ROTATION @ jnp.sin(x), X[:2] / 100),
    "elementwise": (lambda x: x + x / (2 * jnp.sqrt(1 + x**2)), X),
    "coupled": (lambda x: x.at[2:].set(block(x[2:], V[:, 2:, 2:] * jnp.sin(x[0]))), X),
    "two arrays": (lambda a, b: (b + jnp.sin(a - b) @ V[0] / 2, a + jnp.sin(a * b / 9) / 2), X, -X),
    "a loop": (
        lambda x: (
            x
            + lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(c[1] @ V[0])), (0, x)
            )[1]
        ),
        X,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(CONTRACTIVE))
def test_contractions(case):
    check(*case, assume="contractive")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("g", "slope"),
    [
        (lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)), 1),
        (lambda x: nn.relu(x) - nn.relu(-x), 1),
        (lambda x: x / (2 + jnp.linalg.norm(x)), 0.5),
    ],
)
def test_a_contraction_at_a_kink_that_cancels(g, slope):
    expected = np.linalg.slogdet(np.eye(N) + slope * V[0])[1]
    check(lambda x: x + V[0] @ g(x), np.zeros(N), expected=expected, assume="contractive")


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x, mask: jnp.where(mask, block(x, V), x),
        lambda x, mask: jnp.where(mask, block(jnp.where(mask, x, 1), V), 2 * x),
        lambda x, mask: jnp.where(mask[0], block(x, V), 2 * x),
        lambda x, mask: jnp.where(mask[1], block(x, V), 2 * x),
    ],
)
def test_a_contraction_under_a_traced_mask(f):
    check(f, X, kwargs=dict(mask=np.arange(N) % 3 != 1), assume="contractive")


@pytest.mark.slow
def test_derivatives_of_a_contraction():
    check_derivatives(block, X, dict(w=V), assume="contractive")


@pytest.mark.slow
def test_dropout_is_not_taken_for_autoregression():
    def f(x, keep):
        return x + jnp.where(keep, V[0], 0) @ jnp.tanh(x) / 2

    check(f, X, kwargs=dict(keep=points(N, N) > -1), assume="contractive")


def test_a_contraction_must_be_assumed():
    with refused("could not prove", "`x + g(x)`", 'assume="contractive"'):
        jh.inverse(block)(X, w=V)


@pytest.mark.slow
def test_an_iteration_that_does_not_converge_gives_no_number():
    inverse = checkify.checkify(jh.inverse_and_ildj(block, assume="contractive"))
    error, (x, ildj) = jax.jit(inverse)(X, w=5 * V)
    assert "did not converge" in error.get()
    assert np.isnan([*x, ildj]).all()


@pytest.mark.slow
def test_a_block_past_the_limit_has_an_inverse_but_no_log_det():
    f, x = lambda x: x + jnp.sin(x.mean() + x) / 3, np.float32(points(4097))
    same(jh.inverse(f, assume="contractive")(f(x)), x)
    with refused("ties 4097 unknowns together", "event_ndims"):
        jh.ildj(f, assume="contractive")(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["made", "block", "neural"])
def test_half_precision_and_sharded_batches(name):
    w = {"made": W / 2, "block": V / 2, "neural": W - 3}[name]

    def f(x):
        return globals()[name](x, jnp.asarray(w, x.dtype)).astype(x.dtype)

    inverse = jh.inverse(f, event_ndims=1, assume=("monotone", "contractive"))
    x = np.float32(points(4, N))
    y = jax.vmap(f)(x)
    same(inverse(y.astype(jnp.bfloat16)), x, 0.03)
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,))
    y = jax.device_put(y, NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh):
        same(jax.jit(inverse)(y), x, 1e-5)
        same(jax.jit(jax.shard_map(inverse, in_specs=P("d"), out_specs=P("d")))(y), x, 1e-5)
