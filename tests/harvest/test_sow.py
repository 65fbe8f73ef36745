import collections
import dataclasses
import inspect
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, eager, jitted_or_not, loop, refused, same
from jax import lax
from jax.experimental import sparse

import jaxharvest as jh


def f(x):
    return jh.sow(x + 1, "y") * 2


def test_outside_a_harvest_sow_returns_its_argument():
    value = {"a": [1, np.ones(2)], "b": object()}
    assert jh.sow(value, "v") is value
    assert jh.sow_cond(value, False, "v") is value
    assert "sow" not in str(jax.make_jaxpr(f)(1.0))


@jitted_or_not
def test_the_four_harvests(wrap):
    same(wrap(jh.reap(f))(1.0), {"y": 2})
    same(wrap(jh.call_and_reap(f))(1.0), (4, {"y": 2}))
    same(wrap(jh.plant(f))({"y": 5.0}, 1.0), 10)
    same(wrap(jh.harvest(f))({"y": 5.0}, 1.0), (10, {}))
    same(wrap(jh.harvest(f))({}, 1.0), (4, {"y": 2}))
    assert type(jh.reap(f)(1.0)) is dict


def test_oryx_style_keywords():
    def g(x):
        return jh.sow(x, tag="variable", name="x", mode="strict", key=x)

    same(jh.reap(g, tag="variable", allowlist=["x"], blocklist=[], exclusive=False)(1.0), {"x": 1})


@pytest.mark.parametrize("inner", [eager, jax.jit, jax.checkpoint])
@jitted_or_not
def test_every_kind_of_leaf(wrap, inner):
    point = collections.namedtuple("Point", "x y")
    key = jax.random.key(3)

    def g(x):
        value = [point(x, None), x.astype(jnp.bfloat16), 3, 2.5, True, 1j, np.arange(2), key]
        return jh.sow(value, "v")[0].x, jh.sow(None, "none")

    reaps = wrap(jh.reap(inner(g)))(jnp.ones(2))
    *numbers, reaped_key = jax.tree.leaves(reaps["v"])
    assert reaps["none"] is None
    assert reaps["v"][0].y is None
    assert all(isinstance(leaf, jax.Array) for leaf in numbers)
    dtypes = ["float32", "bfloat16", "int32", "float32", "bool", "complex64", "int32"]
    assert [str(leaf.dtype) for leaf in numbers] == dtypes
    same(tuple(numbers), ([1, 1], [1, 1], 3, 2.5, True, 1j, [0, 1]))
    assert reaped_key == key


@pytest.mark.sample(2)
@pytest.mark.parametrize("inner", [eager, jax.jit, lambda g: lambda x: loop(g, x, 1)])
@jitted_or_not
def test_python_and_numpy_leaves_stay_themselves_unless_planted(wrap, inner):
    table = np.arange(3.0)

    def g(x):
        size, same_table = clobber((3, table), "static")
        assert type(size) is int
        assert same_table is table
        return clobber(x, "x") + jnp.zeros(size).sum() + clobber(2.0, "scale")

    g, x = inner(g), jnp.float32(1)
    same(wrap(jh.reap(g))(x), {"static": (3, [0, 1, 2]), "x": 1, "scale": 2})
    same(wrap(jh.plant(g))({"x": 5.0}, x), 7)
    # The body is now cached with `scale` as a Python float.
    same(wrap(jh.plant(g))({"scale": 10.0}, x), 11)
    same(wrap(jh.plant(g))({"x": 5.0}, x), 7)
    same(wrap(jh.plant(g))({"sc*": 20.0}, x), 21)


def test_a_python_leaf_is_planted_through_its_scope():
    g = jax.jit(jh.nest(lambda x: x * jh.sow(2.0, "gain"), scope="amp"))
    same(jh.plant(g, missing="ignore")({"other": 0.0}, 1.0), 2)
    same(jh.plant(g)({"amp": 3.0}, 1.0), 3)
    same(jh.plant(g)({"amp": {"gain": 4.0}}, 1.0), 4)


def test_a_numpy_leaf_is_reaped_as_it_was():
    def g():
        array = np.zeros(1024, np.float32)
        jh.sow(array, "a")
        array += 1

    assert not jh.reap(g)()["a"].any()


@pytest.mark.slow
def test_a_sparse_array_works_until_axes_are_added():
    matrix = sparse.BCOO.fromdense(jnp.eye(3))
    same(jh.reap(jax.jit(lambda m: jh.sow(m, "m")))(matrix)["m"].todense(), np.eye(3))
    same(jh.plant(lambda m: jh.sow(m, "m") @ jnp.ones(3))({"m": 2 * matrix}, matrix), [2, 2, 2])
    same(jh.reap(append, reduce=lambda m: m.todense().sum())(matrix), {"h": [3]})
    with refused("'h'", "BCOO", "stores its own shape"):
        jh.reap(append)(matrix)
    with refused("'h'", "BCOO", "stores its own shape"):
        jh.reap(jax.vmap(lambda x: clobber(matrix).data * x))(jnp.ones(2))


def test_a_custom_node():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        h: jax.Array
        label: str = dataclasses.field(metadata={"static": True})

    reaped = jh.reap(lambda x: loop(lambda s: append(State(s.h + 1, "a")), State(x, "a"), 2))(0.0)
    same(reaped["h"].h, [1, 2])


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda: jh.sow(1, ""), ["non-empty string"]),
        (lambda: jh.sow("name", 1.0), ["name must be a non-empty string", "1.0"]),
        (lambda: jh.sow(1, "a", mode="apend"), ["'a'", "unknown mode 'apend'", "'append'"]),
        (lambda: jh.sow(1, "a", tag=[]), ["hashable"]),
        (lambda: jh.sow_cond(1, True, "a", mode="append"), ["only the mode 'cond_clobber'"]),
        (lambda: jh.nest(f, scope=""), ["scope must be a non-empty string"]),
        (lambda: jh.nest(1.0, scope="a"), ["takes a function"]),
        (lambda: jh.reap(lambda: jh.sow("text", "a"))(), ["'a'", "'text'", "array"]),
        (lambda: jh.reap(lambda: jh.sow(2**80, "a"))(), ["'a'", "cannot take"]),
        (lambda: jh.reap(lambda: jh.sow(jax.new_ref(1.0), "a"))(), ["'a'", "`Ref`", "ref[...]"]),
        (lambda: jh.reap(jax.jit(lambda: jh.sow(jax.new_ref(1.0), "a")[...]))(), ["`Ref`"]),
        (lambda: jh.reap(lambda: jh.sow_cond(1, jnp.ones(2) > 0, "a"))(), ["'a'", "scalar"]),
    ],
)
def test_bad_sows_are_refused_with_their_line(call, phrases):
    with refused(*phrases) as error:
        call()
    assert f"{__file__}:" in str(error.value)


def test_sow_cond_takes_any_scalar():
    def g(*preds):
        return [jh.sow_cond(float(i + 1), pred, "a") for i, pred in enumerate(preds)]

    same(jh.reap(g)(1, 0), {"a": 1})
    same(jh.reap(g)(np.True_, jnp.float32(2), False), {"a": 2})
    same(jh.reap(g)(False), {"a": 0})
    same(tuple(jh.plant(g)({"a": 7.0}, True, False)), (7, 7))


def test_any_hashable_is_a_tag():
    def g(x):
        return jh.sow(jh.sow(x, "a", tag=(1, None)) + 1, "a", tag=None)

    same(jh.reap(g, tag=(1, None))(1), {"a": 1})
    same(jh.reap(g, tag=None)(1), {"a": 2})


def test_a_warm_jit_keeps_its_sites_and_loses_them_again():
    g = jax.jit(f)
    for _ in range(2):
        same(g(1.0), 4)
        same(jh.reap(g)(1.0), {"y": 2})
        same(jh.plant(g)({"y": 1.0}, 1.0), 2)
    assert "sow" not in str(jax.make_jaxpr(g)(1.0))


def test_code_that_is_traced_ahead_needs_sowing():
    def traced():
        return jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(f)(1.0))

    with refused("No site has the tag", "`jh.sowing`"):
        jh.reap(traced())(1.0)
    with jh.sowing():
        same(f(1.0), 4)
        same(jax.jit(f)(1.0), 4)
        g = traced()
    same(jh.reap(g)(2.0), {"y": 3})
    same(jh.plant(g)({"y": 1.0}, 2.0)[0], 2)
    same(g(2.0)[0], 6)
    with jh.sowing("other"), refused("No site has the tag"):
        jh.reap(jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(lambda x: x)(1.0)))(1.0)


def test_a_site_traced_for_reading_cannot_be_planted_later():
    def g(x):
        traced = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(f)(x))
        return jh.plant(traced)({"y": 0.0}, x)

    with refused("'y'", "traced before this plant was known"):
        jh.reap(g)(1.0)


@jitted_or_not
def test_nest(wrap):
    def block(x):
        return jh.nest(f, scope="inner")(jh.sow(x, "in/put"))

    def g(x):
        x = jh.nest(jax.jit(block), scope="a")(x)
        return jh.nest(jh.nest(f, scope="top", absolute=True), scope="b")(x)

    same(wrap(jh.reap(g))(1.0), {"a": {"in/put": 1, "inner": {"y": 2}}, "top": {"y": 5}})
    for plants in ({"a/inner/y": 0.0}, {"a": {"inner": {"y": 0.0}}}, {"a": {"inner/y": 0.0}}):
        same(wrap(jh.plant(g))(plants, 1.0), 2)
    same(g(1.0), 10)


def test_nest_does_not_rename_the_sites_of_a_harvest_inside_it():
    def g(x):
        return jh.sow(jh.reap(f)(x)["y"], "z")

    same(jh.reap(jh.nest(g, scope="a"))(1.0), {"a": {"z": 2}})


def test_paths_must_be_distinct():
    def same_path(x):
        return jh.sow(x, "a/y"), jh.nest(f, scope="a")(x)

    def name_then_scope(x):
        return jh.sow(x, "a"), jh.nest(f, scope="a")(x)

    def scope_then_name(x):
        return jh.nest(f, scope="a")(x), jh.sow(x, "a")

    with refused("'a/y'", "same path"):
        jh.reap(same_path)(1.0)
    for g in (name_then_scope, scope_then_name):
        with refused("clashes", "cannot also be a `nest` scope"):
            jh.reap(g)(1.0)


def test_results_keep_the_name_docstring_and_arguments_of_f():
    def model(x, plants, f=None, *, tag="t", options=()):
        """A model."""
        return jh.sow(x * len(tag), "h")

    for wrapper in (jh.reap, jh.call_and_reap, jh.plant, jh.harvest, jh.sites, jh.reap_grads):
        assert (wrapper(model).__name__, wrapper(model).__doc__) == ("model", "A model.")
    same(jh.plant(model)({"h": jnp.square}, 2.0, plants=None, f=1, tag="abc"), 36)
    assert list(inspect.signature(jh.plant(model)).parameters)[:3] == ["plants_", "x", "plants"]
    static = jax.jit(jh.plant(lambda x, n: jh.sow(x, "h") + jnp.ones(n)), static_argnames="n")
    same(static({"h": 1.0}, 0.0, 2), [2, 2])


def test_unjitted_harvests_run_on_concrete_values():
    def g(x, word):
        y = jh.sow(jnp.sin(x), "y")
        return jh.sow(y * len(word), "big" if y > 0.5 else "small"), np.asarray(y)

    assert list(jh.reap(g)(1.0, "abc")) == ["y", "big"]
    assert list(jh.harvest(g)({"y": lambda y: 0.0 if y > 0 else y}, 1.0, "abc")[1]) == [
        "y",
        "small",
    ]


def test_closed_over_state_is_never_stale():
    gains = [1.0]
    reap = jh.reap(lambda x: f(x * gains[0]))
    plant, body = jh.plant(jax.jit(f)), {"y": lambda y: y * gains[0]}
    reduced = jh.reap(jax.jit(f), reduce=body["y"])
    for gain in (1.0, 5.0, jnp.float32(7), jnp.float32(8)):
        gains[0] = gain
        same(reap(1.0), {"y": gain + 1})
        same(plant(body, 1.0), 4 * gain)
        same(reduced(1.0), {"y": 2 * gain})


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("inner", [eager, jax.jit, jax.vmap, lambda g: jh.nest(g, scope="s")])
@jitted_or_not
def test_the_call_after_an_exception_works(wrap, inner, error):
    def fail(x):
        raise error

    x = jnp.ones(2)
    with pytest.raises(error):
        wrap(jh.reap(inner(lambda x: fail(f(x)))))(x)
    with pytest.raises(error):
        wrap(lambda x: jh.plant(inner(f))({"**": fail}, x))(x)
    with refused("strict"):
        wrap(jh.reap(inner(lambda x: f(f(x)))))(x)
    assert "sow" not in str(jax.make_jaxpr(f)(1.0))
    same(wrap(jh.reap(f))(1.0), {"y": 2})


def test_threads_do_not_see_each_other():
    barrier, results = threading.Barrier(4), {}
    layer = jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, h: append(h + 1), x))

    def work(i):
        def g(x):
            barrier.wait()
            y = layer(x)
            barrier.wait()
            return y

        results[i] = jh.harvest(g)({"h": jh.at[0].set(10.0 * i)}, 0.0) if i else g(0.0)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(results, {0: 2, **{i: (10 * i + 1, {"h": [10 * i, 10 * i + 1]}) for i in (1, 2, 3)}})


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "inner", [eager, jax.jit, jax.checkpoint, lambda g: lambda x: loop(g, x, 1)]
)
def test_a_dict_comes_back_in_its_own_order(inner):
    def g(x):
        value = clobber({"q": x, "k": [collections.defaultdict(list, z=-x, a=x)]}, "qk")
        assert (list(value), list(value["k"][0])) == (["q", "k"], ["z", "a"])
        assert value["k"][0].default_factory is list
        return clobber(next(iter(value.values())), "out")

    x = jnp.float32(2)
    same(jh.plant(inner(g))({"out": jnp.square}, x), 4)
    same(jh.plant(inner(g))({"qk": 3.0}, x), 3)
    same(jh.reap_grads(inner(g))(x)[0], 2)


@pytest.mark.parametrize("inner", [eager, lambda g: jh.nest(g, scope="s")])
def test_an_error_that_f_swallows_is_raised_all_the_same(inner):
    def lenient(x):
        try:
            return jh.sow(x, "y")
        except ValueError:
            return x

    with refused("y'", "shape [5]"):
        jh.plant(inner(lenient))({"**": jnp.ones(5)}, jnp.ones(2))
    with refused("y'", "strict"):
        jh.reap(inner(lambda x: lenient(lenient(x))))(1.0)

    def tries_a_harvest(x):
        with refused("No site"):
            jh.reap(jnp.sin)(x)
        return f(x)

    same(jh.reap(tries_a_harvest)(1.0), {"y": 2})


def test_integers_that_jax_would_truncate_are_refused():
    for value in (2**40, np.int64(2**40), np.array([1, -(2**40)])):
        with refused("'h'", "`jax_enable_x64`"):
            jh.reap(clobber)(value)
    same(jh.reap(clobber)(np.array([2**31 - 1])), {"h": [2**31 - 1]})


def test_a_node_that_accepts_only_arrays():
    @jax.tree_util.register_pytree_node_class
    class Strict:
        def __init__(self, array):
            self.array = jnp.asarray(array)

        def tree_flatten(self):
            return (self.array,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    same(jh.reap(lambda x: loop(lambda x: append(Strict(x + 1)).array, x, 2))(0)["h"].array, [1, 2])
