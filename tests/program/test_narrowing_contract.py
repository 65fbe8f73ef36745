"""What `narrow` leaves as it is, what it does to loops, and what it costs."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from test_narrowing import equations, narrowed, normal, products

from jaxharvest import _jax
from jaxharvest._program import inline, narrow

X, W, LAYERS = normal(6, 4), normal(4, 10), normal(5, 4, 4) / 2


def layers(x, weights, reverse=False, each=lambda x: x):
    return lax.scan(lambda x, w: (x := jnp.tanh(x @ w), each(x)), x, weights, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("read", "steps", "backwards"),
    [
        (lambda x, ys, i: x[2], 5, 5),
        (lambda x, ys, i: x[i], 5, 5),
        (lambda x, ys, i: ys[:, i], 5, 5),
        (lambda x, ys, i: ys[i, 2], 5, 5),
        (lambda x, ys, i: ys[1, 2], 2, 4),
        (lambda x, ys, i: (x[0], ys[1, 2]), 10, 10),
    ],
)
@pytest.mark.sample(4)
def test_a_row_stays_a_row_through_a_loop(read, steps, backwards, reverse):
    _, after = narrowed(lambda x, w, i: read(*layers(x, w, reverse), i), X, LAYERS, 3)
    assert products(after) <= (backwards if reverse else steps) * 4 * 4


@pytest.mark.parametrize("reverse", [False, True])
def test_only_the_last_step_computes_a_y_that_is_read_only_there(reverse):
    def f(x, weights):
        return layers(x, weights, reverse, lambda x: x @ W)[1][0 if reverse else -1]

    _, after = narrowed(f, X, LAYERS)
    assert products(after) == 5 * 6 * 4 * 4 + 6 * 4 * 10


@pytest.mark.parametrize("reverse", [False, True])
def test_nested_loops_narrow_their_last_step(reverse):
    def inner(x, w):
        return jnp.tanh((x + x.mean(0)) @ w), None

    def f(x, blocks):
        block = lambda x, weights: lax.scan(inner, x, weights, reverse=reverse)  # noqa: E731
        return lax.scan(block, x, blocks, reverse=reverse)[0][-1]

    _, after = narrowed(f, X, normal(2, 3, 4, 4))
    assert products(after) == (5 * 6 + 1) * 4 * 4


def test_the_last_row_of_a_map_needs_no_loop():
    _, after = narrowed(lambda xs: lax.map(lambda x: x @ W, xs)[-1, 0], LAYERS)
    assert products(after) == 4 * 10
    assert not any(eqn.primitive is lax.scan_p for eqn, _ in equations(after))


def test_a_carry_that_passes_through_many_places_settles():
    def step(carry, w):
        return [*carry[1:], jnp.roll(carry[0], 1, 0) @ w], None

    narrowed(lambda x, w: lax.scan(step, [x + i for i in range(12)], w)[0][-1][0], X, LAYERS)


def test_effects_keep_their_order_and_their_operands():
    seen = []

    def log(x):
        io_callback(lambda x: seen.append(np.array(x)), None, x, ordered=True)

    def step(x, w):
        log(x[1])
        return (x + x.mean(0)) @ w, x

    def f(x, weights):
        log(x[:2] @ W)
        x, ys = lax.scan(step, x, weights)
        log((x @ W)[0, 3])
        return ys[0], lax.scan(step, x, weights)[1][0]

    before = inline(jax.make_jaxpr(f)(X, LAYERS))
    after = narrow(before)
    assert products(after) < products(before)
    for jaxpr in (before, after):
        jax.block_until_ready(_jax.evaluate(jaxpr, X, LAYERS))
        jax.effects_barrier()
    assert len(seen) == 2 * 12
    for expected, got in zip(seen[:12], seen[12:], strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def test_a_comparison_with_a_scalar_input_stays_in_its_place():
    def f(index, x, tokens):
        for layer in range(3):
            x = jnp.where((index == np.arange(6) + 6 * layer)[:, None], 0, x @ LAYERS[layer])
        return (x @ W)[-1, tokens.max()]

    _, after = narrowed(f, np.int32(17), X, np.array([3, 8]))
    jaxpr = _jax.parts(after)[0]
    order = [
        eqn.primitive.name
        for eqn in jaxpr.eqns
        if eqn.primitive is lax.dot_general_p or jaxpr.invars[0] in eqn.invars
    ]
    assert order == ["eq", "dot_general"] * 3 + ["dot_general"]
    assert products(after) == 3 * 4 * 4 + 4


def test_tied_weights_are_read_by_rows_and_never_mostly_copied():
    _, after = narrowed(lambda x, w, t: (x @ w.T)[-1, t], X, W.T, np.array([3, 8]))
    assert max(eqn.outvars[0].aval.size for eqn, _ in equations(after)) == 2 * 4
    before, after = narrowed(lambda x, w: (x @ w)[:, 1:], X, W)
    assert str(after) == str(before)


def test_a_permutation_has_one_element_in_each_row_and_each_column():
    narrowed(lambda x: jnp.sin(x)[np.arange(4), np.array([2, 0, 3, 1])], X[:4])


def test_what_is_not_read_may_be_nan():
    x, w = X.copy(), W.copy()
    x[0], w[:, 4] = np.nan, np.inf
    _, after = narrowed(lambda x, w, t: (x @ w)[1:3, t], x, w, np.array([3, 5]))
    assert np.isfinite(_jax.evaluate(after, x, w, np.array([3, 5]))[0]).all()


def test_long_axes_are_not_listed():
    def f(x, i):
        y = jnp.sin(x)
        return y[: 10**6], y[-(10**6) :], lax.dynamic_slice(y * 2, [i], [10**6]), (y + 1)[::7]

    x = jax.ShapeDtypeStruct((10**9,), jnp.float32)
    after = narrow(before := inline(jax.make_jaxpr(f)(x, 0)))
    assert after.out_avals == before.out_avals


@pytest.mark.slow
def test_keys_are_needed_whole():
    def step(x, key):
        key, other = jax.random.split(key)
        return (x + x.mean(0)) @ LAYERS[0] * jax.random.bernoulli(other, 0.7, x.shape), key

    def f(x, key):
        x, keys = lax.scan(step, x, jax.random.split(key, 3))
        return x[0], jax.random.key_data(keys[1])

    before, after = narrowed(f, X, jax.random.key(0))
    assert products(after) < products(before)


def test_refs_are_needed_whole():
    def f(x, weights):
        total, rows = jax.new_ref(x), jax.new_ref(weights)

        def step(x, w):
            total[1] += x[0]
            return (x + x.mean(0)) @ w + total[...], None

        x, _ = lax.scan(step, x, weights)
        y, _ = lax.scan(lambda x, row: (x @ row[...], None), x, rows)
        return (y @ W)[0, 1], total[1]

    narrowed(f, X, LAYERS)


def test_a_block_with_64_bits_keeps_them():
    def f(x, weights):
        with jax.enable_x64(True):
            wide = (x.astype("float64") + 1e-12)[:, 1:3] - x[:, 1:3]
            wide, _ = lax.scan(lambda c, _: (c * 1e6, None), wide, length=2)
            y = wide.astype("float32")[np.int64(2)]
        return y, (x @ W)[0, 1]

    before = jax.make_jaxpr(f)(X, LAYERS)
    after = narrow(before)
    assert products(after) == 4
    np.testing.assert_allclose(
        jax.jit(lambda *xs: _jax.evaluate(after, *xs))(X, LAYERS)[0], 1, 1e-3
    )


def test_with_64_bits_everywhere():
    with jax.enable_x64(True):
        x, t = X.astype("float64"), np.array([3, 2**32 + 1, -(2**32)])
        read = lambda x, t: lax.dynamic_slice(x @ W, [t[1], t[2]], [1, 2])  # noqa: E731
        _, after = narrowed(read, x, t, tolerance=1e-12)
    assert products(after) == 2 * 4


def test_symbolic_shapes_are_needed_whole():
    def f(x):
        return (layers(x, LAYERS)[0] @ W)[0, 1] + layers(X, x[:, None] * X[:4])[0][0, 0]

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), jnp.float32)
    before = inline(jax.make_jaxpr(f)(x))
    after = narrow(before)
    exported = jax.export.export(jax.jit(lambda x: _jax.evaluate(after, x)))(x)
    expected = jax.export.export(jax.jit(lambda x: _jax.evaluate(before, x)))(x)
    np.testing.assert_allclose(exported.call(X), expected.call(X), rtol=1e-5)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_shardings_are_kept(kind):
    mesh = jax.make_mesh((2,), ("rows",), (getattr(jax.sharding.AxisType, kind),))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("rows"))
        before, after = narrowed(lambda x, w: (layers(x, w)[0] @ W)[:, 3], x, LAYERS)
    assert (products(after) == products(before)) == (kind == "Explicit")


def test_manual_axes_are_needed_whole():
    def inside(x):
        jaxpr = jax.make_jaxpr(lambda x: lax.psum((layers(x, LAYERS)[0] @ W)[0], "rows"))(x)
        return _jax.evaluate(narrow(inline(jaxpr)), x)[0]

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    got = jax.jit(jax.shard_map(inside, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P()))(X)
    np.testing.assert_allclose(got, (layers(X, LAYERS)[0] @ W)[::3].sum(0), rtol=1e-5, atol=1e-5)


def test_weak_types_are_kept():
    def f(x, i):
        weak = lax.broadcast(x, (8, 8))
        return (weak * 2)[i], jnp.sin(weak).reshape(-1)[3:5], jnp.cos(weak)[np.array([1, 5, 2])]

    narrowed(f, 1.0, 3)


@pytest.mark.slow
def test_cost_is_linear_in_the_depth():
    def calls(depth):
        def f(x, i):
            for _ in range(depth):
                x = x + jnp.tanh(x @ LAYERS[0])
            for _ in range(4 * depth):
                i = lax.neg(i)
            return x[i]

        before, events = jax.make_jaxpr(f)(X, 1), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            after = narrow(before)
        finally:
            sys.setprofile(None)
        assert products(after) == depth * 4 * 4
        return len(events)

    assert calls(300) < 10.5 * calls(30)
