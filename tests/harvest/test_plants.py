import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, count_to, eager, jitted_or_not, layers, loop, refused, same
from jax import lax

import jaxharvest as jh

inside = pytest.mark.parametrize("inner", [eager, jax.jit])


def site(x):
    return jh.sow(x, "h")


@pytest.mark.sample(16)
@pytest.mark.parametrize(
    "value",
    [
        2,
        2.0,
        np.float64(2),
        np.full(3, 2),
        [2, 2, 2],
        (2.0,),
        jnp.full((1, 3), 2, jnp.int8),
        [jnp.float32(2)],
    ],
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.complex64])
@inside
def test_a_value_takes_the_shape_and_dtype_of_its_site(inner, dtype, value):
    out = jh.plant(inner(site))({"h": value}, jnp.ones((2, 3), dtype))
    assert (type(out), out.dtype) == (type(jnp.ones(1)), dtype)
    same(out, np.full((2, 3), 2))


@inside
def test_a_plant_at_a_weakly_typed_site_does_not_promote_what_follows(inner):
    f = inner(lambda x: x * site(2.0))
    for plant in (np.float32(3), lambda v: jnp.float32(3), jh.at[...].set(np.float32(3))):
        assert jh.plant(f)({"h": plant}, jnp.ones((), jnp.bfloat16)).dtype == jnp.bfloat16


@inside
def test_pytree_sites(inner):
    f, value = inner(site), {"k": jnp.ones(2), "v": (jnp.ones((), int), None)}
    same(jh.plant(f)({"h": 0}, value), {"k": [0, 0], "v": (0, None)})
    same(jh.plant(f)({"h": {"k": [1, 2], "v": (3, None)}}, value), {"k": [1, 2], "v": (3, None)})
    same(jh.plant(f)({"h": lambda v: {**v, "k": -v["k"]}}, value), {"k": [-1, -1], "v": (1, None)})
    with refused("'h'", "structure", "{'k': float32[2], 'v': (int32[], None)}"):
        jh.plant(f)({"h": {"k": 0}}, value)
    with refused("'h'", "structure"):
        jh.plant(f)({"h": jnp.zeros(2)}, value)


def test_reaps_can_be_planted_back():
    def g(x):
        return jh.nest(lambda x: jh.sow({"a": layers(x)}, "d")["a"], scope="s")(jh.sow(x, "in"))

    same(jh.plant(g)(jh.reap(g)(10.0), 0.0), 13)


def test_keys_take_keys():
    key, other = jax.random.key(0), jax.random.key(1)
    assert jh.plant(jax.jit(site))({"h": other}, key) == other
    for plant in (0, jax.random.key(1, impl="rbg")):
        with refused("'h'", "keys take only keys"):
            jh.plant(site)({"h": plant}, key)
    with refused("'h'", "keys take only keys"):
        jh.plant(site)({"h": key}, 1.0)


@pytest.mark.parametrize(
    ("plant", "value", "phrases"),
    [
        (0.5, jnp.ones(2, int), ["float64", "int32", "only upwards"]),
        (1, jnp.ones(2, bool), ["only upwards"]),
        (1j, jnp.ones(2), ["only upwards"]),
        (300, jnp.ones(2, jnp.uint8), ["integers that uint8 cannot"]),
        (jnp.ones(3), jnp.ones(2), ["shape [3]", "one execution's shape [2]"]),
        (jnp.ones((1, 2)), jnp.ones(2), ["shape [1, 2]"]),
        ("zero", jnp.ones(2), ["holds 'zero'"]),
        (None, jnp.ones(2), ["None"]),
        ({"a": 1.0}, jnp.ones(2), ["{'a': 1.0}"]),
        ([[1], [1, 2]], jnp.ones(2), ["where it needs an array"]),
        (lambda v: v[:, None], jnp.ones(2), ["takes float32[2] but returns float32[2,1]"]),
        (lambda v: None, jnp.ones(2), ["function plant returns", "None"]),
        (lambda v: v / 2, jnp.ones(2, int), ["function plant returns", "only upwards"]),
        (jh.at[0], jnp.ones(2), ["jh.at[0] says where but not what"]),
    ],
)
@inside
def test_a_plant_that_does_not_fit_is_refused(inner, plant, value, phrases):
    with refused("Site 'h' (sown at ", __file__, *phrases):
        jh.plant(inner(site))({"h": plant}, value)


def outputs(x):
    """Returns what four executions gave: one, a scan of two, and one more."""
    first = append(x)
    return jnp.stack([first, *lax.map(append, jnp.stack([x, x])), append(x)])


@pytest.mark.sample(1)
@jitted_or_not
@inside
def test_each_execution_takes_its_row(wrap, inner):
    plant, rows = wrap(jh.plant(inner(outputs))), np.arange(8.0).reshape(4, 2)
    same(plant({"h": rows}, jnp.zeros(2)), rows)
    same(plant({"h": rows[:, :1]}, jnp.zeros(2)), rows[:, [0, 0]])
    same(plant({"h": rows[:1]}, jnp.zeros(2)), rows[[0] * 4])
    same(plant({"h": rows[1]}, jnp.zeros(2)), rows[[1] * 4])
    for count in (2, 3, 5):
        with refused("'h'", f"shape [{count}, 2]", "the reaped shape [", ", 2]"):
            plant({"h": np.zeros((count, 2))}, jnp.zeros(2))


def test_a_value_needs_all_of_the_leading_axes_or_none():
    def f(x):
        return loop(layers, x, 2)

    with refused("'h'", "shape [3, 4]", "[2+, 3, 4] with all its axes"):
        jh.plant(f)({"h": np.zeros((3, 4))}, jnp.zeros(4))


def test_a_value_has_size_one_on_an_axis_that_depends_on_data():
    def f(n):
        return lax.while_loop(
            lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + outputs(0.0)), (0, jnp.zeros(4))
        )[1]

    same(jh.plant(f)({"h": [[1, 2, 3, 4]]}, 2), [2, 4, 6, 8])
    with refused("'h'", "[?, 4]", "takes size 1"):
        jh.plant(f)({"h": np.ones((2, 4))}, 2)


@pytest.mark.sample(1)
@inside
def test_functions_and_broadcast_values_accept_unlike_executions(inner):
    @inner
    def f(x):
        inner_loop = lambda x: append(append(x))  # noqa: E731
        return (
            append(x[:1]),
            loop(inner_loop, x, 2),
            count_to(2, lambda i: i + 0 * append(1.0).astype(int)),
        )

    x = jnp.ones(2)
    same(jh.plant(f)({"h": 5.0}, x), ([5], [5, 5], 2))
    same(jh.plant(f)({"h": lambda v: 2 * v}, x), ([2], [16, 16], 2))
    same(jh.plant(f)({"h": jh.at[...].add(1.0)}, x), ([2], [5, 5], 2))
    same(jh.plant(f)({"h": jh.indexed(lambda v, *s: v + len(s) + s[0])}, x), ([2], [15, 15], 2))
    for plant in (jh.at[0].set(0.0), jh.at[:, 0].set(0.0)):
        with refused("'h'"):
            jh.plant(f)({"h": plant}, x)


def test_rows_need_like_executions():
    with refused("'h'", "executions differ"):
        jh.plant(lambda: (append(jnp.ones(2)), append(jnp.ones(3))))({"h": np.ones((2, 1))})


def test_in_the_clobber_modes_a_plant_applies_at_every_execution():
    same(jh.plant(lambda x: loop(clobber, x, 3))({"h": lambda v: v + 1}, 0), 3)
    same(jh.plant(lambda x: loop(clobber, x, 3))({"h": jh.indexed(lambda v: v + 1)}, 0), 3)


@jitted_or_not
def test_indexed_counts_through_calls_and_after_a_while(wrap):
    call = jax.jit(lambda: append(0))

    def f(n):
        return call(), count_to(n, lambda i: i + 0 * append(0)), call(), call()

    same(wrap(jh.plant(f))({"h": jh.indexed(lambda _, i: i)}, 3), (0, 3, 4, 5))


def test_no_gradient_reaches_what_a_value_replaced():
    def loss(x, value):
        return jh.plant(lambda x: x + 3 * site(jnp.sqrt(x - 1)))({"h": value}, x)

    same(jax.grad(loss, (0, 1))(1.0, 2.0), (1, 3))


@inside
def test_a_function_may_close_over_traced_values(inner):
    f = inner(layers)

    def run(gain):
        return jh.plant(f)({"h": lambda h: gain * h}, 0.0)

    with jax.checking_leaks():
        same(
            (jax.jit(run)(2.0), jax.vmap(run)(jnp.array([1.0, 2.0])), jax.grad(run)(2.0)),
            (14, [3, 14], 17),
        )


def test_function_plants_can_be_arguments_of_jit():
    plant = jax.jit(jh.plant(layers))
    scale = jax.tree_util.Partial(jnp.multiply, 2.0)
    same(plant({"h": scale}, 0.0), 14)
    same(plant({"h": jh.at[1].map(scale)}, 0.0), 5)
    same(plant({"h": jh.indexed(lambda h, i: h + i)}, 0.0), 6)


@pytest.mark.sample(1)
@jitted_or_not
def test_a_sow_in_a_function_plant_is_a_site_for_outer_harvests(wrap):
    def autoencoder(h, mode="append"):
        return jh.sow(10 * h, "features", mode=mode) / 10

    def spliced(f, plant):
        return lambda x: jh.plant(f)({"**/h": plant}, x)

    same(
        wrap(jh.reap(spliced(layers, autoencoder)))(0.0), {"features": [10, 20, 30], "h": [1, 2, 3]}
    )
    same(wrap(jh.plant(spliced(layers, autoencoder)))({"features": jh.at[1].set(0.0)}, 0.0), 1)
    nested = spliced(jh.nest(layers, scope="s"), autoencoder)
    same(wrap(jh.reap(nested, blocklist="s/h"))(0.0), {"s": {"features": [10, 20, 30]}})
    one_layer = spliced(layers, jh.at[1].map(lambda h: autoencoder(h, "clobber")))
    same(wrap(jh.reap(one_layer, allowlist="features"))(0.0), {"features": 20})


def test_mistakes_in_functions_name_the_site():
    with refused("'h'", "the value and 1 more arguments", "*steps"):
        jh.plant(layers)({"h": jh.indexed(lambda v: v)}, 0.0)
    with pytest.raises(jax.errors.TracerArrayConversionError, match="Site 'h' "):
        jh.reap(layers, reduce=np.linalg.norm)(jnp.ones(2))
    with refused("'h'", "`Buffer`", "jh.at[:n].set"):
        jh.plant(count_to)(jh.reap(count_to, capacity=2)(2), 2)
    same(jh.plant(site)({"h": False}, (1.0, 1, True)), (0, 0, False))
