"""Which value each name stands for, and which names a pattern picks."""

import collections
import dataclasses
import inspect
import types

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import eager, jitted_or_not, loop, normal, refused, same
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X, W, B = normal(2, 3), normal(3, 3, seed=1), normal(3, seed=2)
PARAMS = {"w": W, "b": B}


def scoped(name, f):
    return jax.named_call(f, name=name)


def dense(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def block(params, x):
    with jax.named_scope("block"):
        return x + scoped("dense", dense)(params, 2 * x)


double = scoped("double", lambda x: 2 * x)


def read(f, scopes="**", *args, **options):
    return jh.reap(jh.tap(f, scopes), **options)(*args)


@jitted_or_not
def test_a_scope_is_the_last_value_to_leave_it(wrap):
    out, reaps = wrap(jh.call_and_reap(jh.tap(block)))(PARAMS, X)
    inner = dense(PARAMS, 2 * X)
    same((out, reaps), (X + inner, {"block/dense": inner, "block": X + inner}))


@jitted_or_not
def test_a_plant_on_an_input_reaches_only_its_scope(wrap):
    def f(params, x):
        return x + scoped("dense", dense)(params, x)

    run = wrap(jh.plant(jh.tap(f, ["dense", "dense:in"])))
    same(run({"dense:in": 0.0}, PARAMS, X), X + jnp.tanh(B))
    same(run({"dense": 1.0}, PARAMS, X), X + 1)


def test_gradients_at_an_input_and_an_output():
    def loss(x):
        return (x + double(x) ** 2).sum()

    _, _, grads = jh.reap_grads(jh.tap(loss, ["double", "double:in"]))(X)
    same(grads, {"double": 4 * X, "double:in": 8 * X})


@pytest.mark.parametrize("wrap", [eager, jax.jit, jax.checkpoint])
def test_inputs_come_in_order_of_use_and_outputs_in_order_of_production(wrap):
    def layer(w, x, n, unread):
        scaled = w * n
        mean = x.mean()
        y = (x - mean) @ scaled
        return y, mean, y.argmax(), x, scaled

    def f(w, x, n):
        y, mean, _, same_x, scaled = scoped("s", wrap(layer))(w, x + 1, n, x - 1)
        return scaled, y, mean, same_x

    reaps = read(f, ["s", "s:in*", "s:out*"], W, X, jnp.array(2))
    y = (X - X.mean()) @ (2 * W)
    ins = {"s:in": X + 1, "s:in0": 2, "s:in1": W, "s:in2": X + 1}
    same(reaps, {**ins, "s:out0": 2 * W, "s:out1": X.mean() + 1, "s:out2": y, "s": y}, 1e-5)


@pytest.mark.parametrize(
    ("f", "args", "kwargs"),
    [
        (lambda p, x: dense(p, x), (PARAMS, X), {}),
        (lambda x, p: dense(p, x), (X, PARAMS), {}),
        (lambda p, batch: dense(p, batch["x"]), (PARAMS, {"x": X}), {}),
        (lambda w, x: (w @ x.T).T, (W, X), {}),
        (lambda x, mask: x * mask, (X,), {"mask": B}),
        (lambda x, gain: gain * x, (X, 0.5), {}),
        (lambda x: (W @ x.T).T + B, (X,), {}),
        (lambda p, x: dense(p, x), (PARAMS, np.asarray(X)), {}),
    ],
)
def test_among_arguments_the_activation_is_the_data(f, args, kwargs):
    same(jh.reap(jh.tap(scoped("s", f), "s:in"))(*args, **kwargs), {"s:in": X})


def test_in_a_scan_over_layers_the_activation_is_the_carry():
    def f(x, ws):
        return lax.scan(lambda h, w: (scoped("s", lambda: (w @ h.T).T)(), None), x, ws)[0]

    same(read(f, "s:in", X, jnp.stack([W, W])), {"s:in": jnp.stack([X, X @ W.T])})


def test_an_array_that_is_closed_over_is_an_input():
    f = jh.tap(scoped("s", lambda x: x @ W), "s:in*")
    same(jh.reap(f)(X), {"s:in": X, "s:in0": X, "s:in1": W})
    same(jh.plant(f)({"s:in1": jnp.eye(3)}, X), X)


@pytest.mark.parametrize("wrap", [eager, jax.jit])
def test_a_value_that_leaves_twice_is_planted_twice(wrap):
    twice = scoped("s", wrap(lambda x: (2 * x,) * 2))
    same(jh.plant(jh.tap(lambda x: sum(twice(x))))({"s": 1.0}, X), jnp.full_like(X, 2))


@pytest.mark.parametrize("wrap", [eager, jax.jit])
def test_a_scope_whose_result_is_unused_is_still_a_site(wrap):
    def f(x):
        wrap(scoped("probe", lambda x: jnp.sin(x + 1)))(x)
        return x

    same(read(f, "**", X), {"probe": jnp.sin(X + 1)})


@pytest.mark.parametrize("wrap", [eager, jax.jit])
def test_primitives_are_those_directly_in_the_scope(wrap):
    def f(x):
        y = wrap(lambda x: x @ W)(x)
        return lax.top_k(scoped("inner", lambda y: y @ W)(y), 2)[0]

    reaps = read(scoped("s", f), ["s:dot_general", "s:top_k"], X)
    same(reaps, {"s:dot_general": X @ W, "s:top_k": tuple(lax.top_k(X @ W @ W, 2))})
    same(jh.plant(jh.tap(f, ":dot_general"))({":dot_general": 0.0}, X), np.zeros((2, 2)))


def test_an_einsum_is_a_segment():
    f = scoped("s", lambda x: 2 * jnp.einsum("ij,jk,kl->il", x, W, W))
    same(read(f, "s/*", X), {"s/ij,jk,kl->il": X @ W @ W}, 1e-5)
    same(read(jax.vmap(jax.jit(f)), "s/*", X[None]), {"s/ij,jk,kl->il": (X @ W @ W)[None]}, 1e-5)


def test_a_checkpoint_name_is_a_last_segment():
    def f(x):
        return scoped("s", lambda x: checkpoint_name(x + 1, "a") * 2)(checkpoint_name(x, "b"))

    same(read(f, "**", X), {"b": X, "s/a": X + 1, "s": 2 * X + 2})
    same(jh.plant(jh.tap(f))({"s/a": 3.0}, X), jnp.full_like(X, 6))


def test_loops_count_in_program_order_nested_ones_too():
    def f(x):
        outer = lambda c: (c[0] + 1, lax.while_loop(lambda y: y < 10 * c[0], lambda y: 2 * y, c[1]))  # noqa: E731
        x = lax.while_loop(lambda c: c[0] < 3, outer, (1, x))[1]
        x = lax.while_loop(lambda y: y > 20, lambda y: y - 7, x)
        return scoped("s", loop)(lambda y: y + 1, loop(jnp.negative, x, 1), 2)

    reaps = read(f, ["**:while*", "**:scan0"], jnp.array(1), capacity=5)
    rows = {
        name: [leaf[: buffer.count].tolist() for leaf in buffer.values]
        for name, buffer in reaps.items()
    }
    assert rows == {
        ":while0": [[2, 3], [16, 32]],
        ":while1": [[2, 4, 8, 16, 32]],
        ":while2": [[25, 18]],
        ":scan0": [[-18]],
        "s:scan0": [[-17, -16]],
    }


def test_a_plant_on_a_carry_reaches_the_next_step_and_not_the_ys():
    def f(x):
        return lax.scan(lambda h, _: (h + 1,) * 2, x, length=3)

    same(
        jh.plant(jh.tap(f, ":scan0"))({":scan0": lambda c: (10 * c[0],)}, 0.0), (1110, [1, 11, 111])
    )


def test_each_execution_of_a_scope_counts_its_loops_anew():
    f = scoped("s", lambda x: loop(lambda y: y + 1, x, 2))
    same(read(lambda x: f(f(x)), "s:scan0", 0.0), {"s:scan0": ([1, 2, 3, 4],)})


# Patterns and modes


def names(f, scopes, *args):
    return list(jh.sites(jh.tap(f, scopes))(*args))


@pytest.mark.parametrize(
    ("scopes", "expected"),
    [
        ("**", ["block/dense", "block"]),
        ("block", ["block"]),
        ("*", ["block"]),
        ("block/*", ["block/dense"]),
        (("**/de*", "block/dense"), ["block/dense"]),
        ({"block", "block/dense"}, ["block/dense", "block"]),
        ("**:in", ["block:in", "block/dense:in"]),
        ("block/**:in", ["block:in", "block/dense:in"]),
        ("*:in", ["block:in"]),
        ("**/dense:*h", ["block/dense:tanh"]),
    ],
)
def test_a_pattern_matches_scopes_and_not_their_contents(scopes, expected):
    assert names(block, scopes, PARAMS, X) == expected


def test_the_mode_follows_from_how_often_a_site_runs():
    def f(x):
        x = scoped("once", jnp.sin)(double(double(x)))
        x = loop(scoped("looped", jnp.sin), x, 1)
        both = scoped("both", jnp.sin)
        return lax.cond(x > 0, both, lambda x: both(scoped("maybe", jnp.cos)(x)), x)

    modes = {name: site.mode for name, site in jh.sites(jh.tap(f))(1.0).items()}
    expected = dict(double="append", once="strict", looped="append", both="strict")
    assert modes == {**expected, "maybe": "clobber"}


@pytest.mark.parametrize("wrap", [eager, jax.jit, lambda f: jax.jit(f, inline=True)])
def test_back_to_back_calls_are_separate_executions(wrap):
    layer = wrap(scoped("layer", lambda x: 2 * x + 1))
    f = jh.tap(scoped("all", lambda x: layer(layer(layer(x)))))
    same(jh.reap(f)(0.0), {"all/layer": [1, 3, 7], "all": 7})
    same(jh.plant(f)({"all/layer": jh.at[1].set(0.0)}, 0.0), 1)


def test_a_shared_body_takes_the_path_of_each_call():
    layer = jax.jit(double)
    f = jh.tap(lambda x: scoped("b", layer)(scoped("a", layer)(x)), "*/double")
    same(jh.reap(f)(1.0), {"a/double": 2, "b/double": 4})
    same(jh.plant(f)({"a/double": 5.0}, 1.0), 10)


def test_a_jaxpr_that_is_evaluated_twice_in_a_row_is_refused():
    jaxpr = jax.make_jaxpr(scoped("layer", lambda x: 2 * x + 1))(1.0)

    def layer(x):
        return jax.extend.core.jaxpr_as_fun(jaxpr)(x)[0]

    with refused("'layer'", "evaluated several times in a row", "jax.jit"):
        read(lambda x: layer(layer(x)), "**", 0.0)
    same(read(lambda x: layer(-layer(x)), "**", 0.0), {"layer": [1, -1]})
    same(read(lambda x: jax.jit(layer)(jax.jit(layer)(x)), "**", 0.0), {"layer": [1, 3]})


def unrolled(x):
    for i in range(3):
        x = scoped(f"h/{i}", lambda x: double(x) + 1)(x)
    return x


@pytest.mark.slow
def test_a_name_appends_all_its_matches():
    f = jh.tap(unrolled, {"resid": "**/h/*", "first": "h/0", "ends": ["h/2", "h/0:in"]})
    same(jh.reap(f)(0.0), {"resid": [1, 3, 7], "first": [1], "ends": [0, 7]})
    same(jh.plant(f)({"resid": jh.at[1].add(10.0)}, 0.0), 27)


@pytest.mark.parametrize("idle", [lambda x: x, jax.jit(lambda x: x)])
def test_a_scope_that_computes_nothing_never_shifts_the_rows(idle):
    def f(x):
        for i, layer in enumerate([jnp.sin, idle, jnp.cos]):
            with jax.named_scope(f"h/{i}"):
                x = layer(x)
        return x

    for pattern in ("h/*", "h/*:in"):
        with refused("'resid'", __file__, "computes nothing", "jnp.copy"):
            jh.plant(jh.tap(f, {"resid": pattern}))({"resid": jh.at[1].set(0.0)}, X)
    with refused("'s'", "computes nothing"):
        read(lambda x: scoped("s", jnp.sin)(scoped("s", idle)(x)), "**", X)
    with refused("'h/1'", "matches no scope"):
        read(f, "h/1", X)
    assert names(f, "**", X) == ["h/0", "h/2"]
    same(read(scoped("s", jnp.copy), "s", X), {"s": X})


@pytest.mark.parametrize(
    ("scopes", "expected"),
    [
        ("**", ["a/aten::index", "a/dense:0/b", "a/dense:0", "a"]),
        ("a/aten::*", ["a/aten::index"]),
        ("**/dense:0", ["a/dense:0"]),
        ("a/dense:0/*", ["a/dense:0/b"]),
        ("a/*:in", ["a/aten::index:in", "a/dense:0:in"]),
        ("a/a*:in*", ["a/aten::index:in", "a/aten::index:in0"]),
        ("**/aten::index:sin", ["a/aten::index:sin"]),
    ],
)
def test_a_scope_may_have_colons_in_its_name(scopes, expected):
    inner = scoped("dense:0", scoped("b", jnp.cos))
    f = scoped("a", lambda x: inner(scoped("aten::index", jnp.sin)(x)))
    assert names(f, scopes, X) == expected
    same(jh.plant(jh.tap(f))({"**/aten::index": 0.0}, X), np.ones((2, 3)))


def test_a_scope_that_is_named_like_a_value_of_another_is_refused():
    with refused("'double:in'", "Rename the scope"):
        read(lambda x: scoped("double:in", jnp.sin)(double(x)), "double:in", X)


def test_it_survives_cloudpickle():
    f = cloudpickle.loads(cloudpickle.dumps(jh.tap(lambda x: double(x), {"h": "d*"}, tag="t")))
    same(jh.reap(f, tag="t")(X), {"h": 2 * X[None]})


def test_split_gives_each_run_of_like_matches_a_site():
    def f(x):
        x = double(double(x))[0]
        x = double(double(x).astype(jnp.bfloat16))
        return double(loop(double, loop(lambda h: double(double(h)), x, 2), 1))

    reaps = jh.reap(jh.tap(f, {"h": "double"}, split=True))(jnp.ones(1))
    rows = [[[2], [4]], [8], [16], [[32, 64], [128, 256]], [512], [1024]]
    same(reaps, {f"h/{i}": row for i, row in enumerate(rows)})
    same(jh.reap(jh.tap(double, {"h": "double"}, split=True))(1.0), {"h/0": [2]})
    with refused("'h'", "executions differ", "split=True"):
        read(f, {"h": "double"}, jnp.ones(1))


def test_a_pattern_that_matches_nothing_lists_the_closest_scopes():
    with refused("'dense' in the `scopes`", "closest are 'block/dense', 'block'", __file__):
        read(block, ["block", "dense"], PARAMS, X)
    with refused("'block:dot'", "closest are", "'block/dense:dot_general'"):
        names(block, ["block:dot", "**:dot_general"], PARAMS, X)
    with refused("'**/Dence'", "closest are 'block/dense'"):
        names(block, "**/Dence", PARAMS, X)
    with refused("'**'", "The function has none", "jh.add_scopes"):
        read(jnp.sin, "**", X)
    assert list(read(block, ["block", "nope"], PARAMS, X, missing="ignore")) == ["block"]


def test_what_is_missing_is_reported_by_a_warm_jit_too():
    f = jax.jit(jh.tap(double, ["double", "nope"]))
    same(jh.reap(f, missing="ignore")(1.0), {"double": 2})
    with refused("'nope'"):
        jh.reap(f)(1.0)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "`tap` takes a function"),
        ((double, 3), {}, "a pattern is a non-empty string, but got 3"),
        ((double, ["a", ""]), {}, "a pattern is a non-empty string"),
        ((double, {"h": {"a": "b"}}), {}, "a pattern is a non-empty string"),
        ((double, []), {}, "empty"),
        ((double, {}), {}, "empty"),
        ((double, {1: "a"}), {}, "name must be a non-empty string"),
        ((double, "a"), {"split": True}, "`split` needs `scopes` in the form `{name: pattern}`"),
        ((double, {"h": "a"}), {"split": "yes"}, "True or False"),
        ((double,), {"tag": []}, "hashable"),
    ],
)
def test_wrong_arguments(args, kwargs, message):
    with refused(message):
        jh.tap(*args, **kwargs)


# With sows, tags and other arguments


def test_outside_a_harvest_of_its_tag_the_function_is_just_called():
    f = jh.tap(lambda x: double(x) if x > 0 else x, tag="layers")
    same(f(jnp.array(1.0)), 2)
    same(jh.call_and_reap(f, missing="ignore")(jnp.array(1.0)), (2, {}))
    same(jh.reap(jh.tap(double, tag="layers"), tag="layers")(1.0), {"double": 2})


def test_sows_stay_and_do_not_change_what_a_scope_is():
    def f(x):
        with jax.named_scope("s"):
            mean, y = x.mean(), x + 1
            return y, jh.sow(mean, "mean")

    expected = {"mean": X.mean(), "s": X + 1}
    same(read(f, "**", X), expected)
    same(jh.harvest(jh.tap(f))({"mean": lambda x: x}, X)[1], expected)
    same(read(lambda x: jh.sow(x, "x"), "**", X), {"x": X})


def test_a_nest_around_a_tap_gives_its_sites_a_scope():
    def f(x):
        return jh.nest(jh.tap(double), scope="b")(jh.nest(jh.tap(double), scope="a")(x))

    same(jh.reap(f)(1.0), {"a": {"double": 2}, "b": {"double": 4}})


@pytest.mark.parametrize("x", [2, 2.0, np.float32(2), np.int8(2), np.array(2.0), np.array([2])])
def test_python_and_numpy_inputs_are_traced(x):
    same(jh.reap(jh.tap(unrolled, "h/0"))(x=x), {"h/0": np.multiply(x, 2) + 1})
    same(read(unrolled, "h/0/double", x), {"h/0/double": np.multiply(x, 2)})


def test_an_object_in_reach_need_not_flatten():
    @jax.tree_util.register_pytree_node_class
    class Unfinished:
        size, tree_unflatten = 2, print

        def tree_flatten(self):
            raise NotImplementedError

    stray = Unfinished()
    same(jh.call_and_reap(jh.tap(lambda x, k: double(x) * k * stray.size))(B, 0.5)[0], 2 * B)


@pytest.mark.slow
def test_arguments_that_cannot_be_traced_are_passed_as_they_are():
    def f(x, rate, steps, index, config, *, train):
        assert list(config) == ["z", 1]
        x = loop(double, x[np.flatnonzero(index)], steps)
        return {"y": x * config["z"] if rate > 0 and train else x, "a": "text", 0: config[1]}

    args = (B, 0.5, 2, np.array([0, 1, 1]), {"z": jnp.array(3.0), 1: print})
    out, reaps = jh.call_and_reap(jh.tap(f))(*args, train=True)
    assert list(out) == ["y", "a", 0]
    assert (out["a"], out[0]) == ("text", print)
    same((out["y"], reaps), (12 * B[1:], {"double": jnp.stack([2 * B[1:], 4 * B[1:]])}))


def test_python_control_flow_on_an_array_is_refused_as_under_jit():
    with refused("`tap` has to trace", "jax.lax.cond", __file__) as caught:
        read(lambda x: double(x) if x.sum() > 0 else x, "**", X)
    assert isinstance(caught.value, jax.errors.TracerBoolConversionError)


def test_a_result_that_hides_its_arrays_is_refused():
    box = dataclasses.make_dataclass("Box", ["y"])
    with refused("no pytree"):
        read(lambda x: box(double(x)), "**", X)
    pair = collections.namedtuple("pair", "y n")
    assert jh.call_and_reap(jh.tap(lambda x: pair(double(x), 3)))(1.0)[0] == pair(2, 3)


def test_keys_and_half_precision_keep_their_types():
    def f(key, x):
        return scoped("keys", jax.random.split)(key), double(x)

    key = jax.random.key(0)
    reaps = read(f, "**", key, X.astype(jnp.bfloat16))
    assert (reaps["keys"] == jax.random.split(key)).all()
    assert reaps["double"].dtype == jnp.bfloat16


def test_what_the_function_closes_over_is_never_stale():
    gain = [jnp.array(2.0)]
    f = jh.reap(jh.tap(scoped("s", lambda x: gain[0] * x)))
    first, gain[0] = f(1.0), jnp.array(3.0)
    same((first, f(1.0)), ({"s": 2}, {"s": 3}))


def test_it_keeps_the_name_and_the_signature():
    f = jh.tap(block)
    assert (f.__name__, inspect.signature(f)) == ("block", inspect.signature(block))


def test_sites_gives_shapes_and_lines_with_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), jnp.float32)
    sites = jh.sites(jh.tap(block))(PARAMS, x)
    assert str(sites["block"].spec.shape) == "(batch, 3)"
    assert sites["block/dense"].source == f"{__file__}:{inspect.getsourcelines(dense)[1] + 1}"
    assert "float32[batch,3]" in str(sites)


def test_a_long_tuple_is_wrapped_in_the_table():
    f = jh.tap(lambda x: loop(lambda xs: [-x for x in xs], [x] * 40, 2), ":scan0")
    lines = str(jh.sites(f)(X)).splitlines()
    assert "".join(lines).count("float32[2,2,3]") == 40
    assert max(map(len, lines)) < 120 + len(__file__)


def test_numbers_that_jax_would_narrow_stay_as_they_are():
    def f(x, time, index):
        return double(x[index % 3] * (time - 1.7e9))

    same(read(f, "**", B, 1.7e9 + 5, np.array([2**32 + 1])), {"double": 10 * B[2:]})


def test_writes_to_the_arguments_are_kept():
    def f(cache, found, x):
        cache["layers"][0]["n"] = double(cache["layers"][0]["n"] + x)
        cache["layers"].append("text")
        found.append(x + cache.pop("once"))
        return cache, found

    first, found = {"n": jnp.array(1.0)}, []
    cache = {"layers": [first], "once": jnp.array(5.0)}
    jh.sites(jh.tap(f))(cache, found, 2.0)
    assert (found, len(cache), len(cache["layers"])) == ([], 2, 1)
    out, _ = jh.call_and_reap(jh.tap(f))(cache, found, 2.0)
    assert out == (cache, found)
    assert (cache, first, found) == ({"layers": [{"n": 6}, "text"]}, {"n": 6}, [7])


def test_common_slips_name_their_cure():
    with refused("No site", "jh.reap(jh.tap(model))"):
        jh.reap(double)(X)
    with refused("'double:in'", "only if asked"):
        jh.plant(jh.tap(double))({"double:in": 0.0}, X)
    with refused("`tap` takes a function", "Pass `model.apply`"):
        jh.tap(collections.namedtuple("Transformed", "apply")(double))


def test_attributes_of_a_plain_model_and_of_its_arguments_are_kept():
    class Model:
        def step(self, cache, x):
            self.helper.last = cache.h = double(x)

    model, cache = Model(), types.SimpleNamespace()
    model.helper = Model()
    jh.sites(jh.tap(model.step))(cache, X)
    assert (vars(model.helper), vars(cache)) == ({}, {})
    read(model.step, "**", cache, X)
    same((model.helper.last, cache.h), (2 * X, 2 * X))
