import fnmatch
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, count_to, jitted_or_not, layers, loop, refused, same
from jax import lax

import jaxharvest as jh

NAMES = ["emb", "h/0/attn", "h/0/mlp", "h/10/attn", "h", "a.b", "x[0]", "odd*", "two\nlines"]


def many(x):
    for i, name in enumerate(NAMES):
        jh.sow(x + i, name)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("emb", ["emb"]),
        ("h", ["h"]),
        ("h/*/attn", ["h/0/attn", "h/10/attn"]),
        ("h/1*/*", ["h/10/attn"]),
        ("**/attn", ["h/0/attn", "h/10/attn"]),
        ("h/**", ["h/0/attn", "h/0/mlp", "h/10/attn", "h"]),
        ("h/**/0/**/mlp", ["h/0/mlp"]),
        ("*", ["emb", "h", "a.b", "x[0]", "odd*", "two\nlines"]),
        ("**", NAMES),
        ("x[0]", ["x[0]"]),
        ("*.*", ["a.b"]),
        (("h", "emb"), ["emb", "h"]),
        ({"h", "e*", "emb"}, ["emb", "h"]),
        (lambda path: path.endswith("mlp"), ["h/0/mlp"]),
        ([], []),
    ],
)
def test_filters(pattern, names):
    assert list(jh.reap(many, allowlist=pattern)(0)) == names
    assert list(jh.reap(many, blocklist=pattern)(0)) == [n for n in NAMES if n not in names]


def test_a_filter_may_be_a_generator():
    reap = jh.reap(many, allowlist=(name for name in ["emb"]))
    assert list(reap(0)) == list(reap(0)) == ["emb"]


def test_a_pattern_that_matches_a_scope_matches_all_in_it():
    def f(x):
        jh.nest(
            lambda: (jh.sow(x, "a"), jh.nest(lambda: jh.sow(x, "b"), scope="in")()), scope="s0"
        )()
        return jh.sow(x, "flat/a")

    same(jh.reap(f, allowlist="s*")(1), {"s0": {"a": 1, "in": {"b": 1}}})
    same(jh.reap(f, allowlist="**/in")(1), {"s0": {"in": {"b": 1}}})
    same(
        jh.reap(f, reduce={"s0": {"a": jnp.negative}}, blocklist="s0/in")(1),
        {"s0": {"a": -1}, "flat/a": 1},
    )
    with refused("'flat' in `allowlist` matches no site", "'flat/a'"):
        jh.reap(f, allowlist="flat")(1)


def test_an_exact_path_beats_a_pattern_and_two_patterns_clash():
    def f(x):
        return jh.sow(x, "ab"), jh.sow(x, "ac")

    same(jh.plant(f)({"a*": 1, "ab": 2}, 0), (2, 1))
    same(jh.plant(f)({"a*": 1, "*b": 3, "ab": 2}, 0), (2, 1))
    with refused("'ab'", "both 'a*' and '*b' in the plants"):
        jh.plant(f)({"a*": 1, "*b": 2}, 0)
    with refused("both 'a*' and '**' in `reduce`"):
        jh.reap(f, reduce={"a*": abs, "**": abs})(0)


def hidden(x):
    return jh.sow(jh.sow(x, "hidden"), "logits")


@pytest.mark.parametrize(
    "option",
    [
        {"allowlist": ["logits", "hiden"]},
        {"select": {"hiden": jh.at[...]}},
        {"reduce": {"hiden": abs}},
        {"capacity": {"hiden": 1}},
    ],
)
def test_a_misspelt_pattern_lists_the_closest_names(option):
    with refused("'hiden' in `", "closest names are 'hidden' (", __file__, "'logits'", "Called at"):
        jh.reap(hidden, **option)(1.0)
    assert "logits" in jh.reap(hidden, missing="ignore", **option)(1.0)


def test_what_else_counts_as_missing():
    with refused("'hiden' in the plants", "'hidden'", "missing='ignore'"):
        jh.plant(hidden)({"hiden": 0.0}, 1.0)
    with refused("'hidden' in the plants", "leaves it out"):
        jh.plant(hidden, blocklist="h*")({"hidden": 0.0}, 1.0)
    with refused("'a/logit' in the plants", "'a/logits'"):
        jh.plant(jh.nest(hidden, scope="a"))({"a": {"hidden": 0.0, "logit": 0.0}}, 1.0)
    with refused("No site has the tag 'typo'. A model without sows needs `jh.tap`"):
        jh.reap(hidden, tag="typo")(1.0)
    same(jh.reap(hidden, tag="typo", missing="ignore")(1.0), {})
    same(jh.plant(hidden, missing="ignore")({"hiden": 0.0}, 1.0), 1)
    same(jh.plant(abs)({}, -1.0), 1)
    same(jh.reap(hidden, blocklist="nothing")(1.0), {"hidden": 1, "logits": 1})


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"alowlist": "a"}, ["no option 'alowlist'", "allowlist"]),
        ({"missing": "warn"}, ["'raise' or 'ignore'"]),
        ({"exclusive": "yes"}, ["True or False"]),
        ({"tag": {}}, ["hashable"]),
        ({"allowlist": 3}, ["a pattern, several, or a predicate"]),
        ({"blocklist": ["a", 3]}, ["non-empty string, not 3"]),
        ({"allowlist": [["a"]]}, ["non-empty string"]),
        ({"allowlist": ""}, ["non-empty string"]),
        ({"select": {"h": 3}}, ["jh.at[index]"]),
        ({"select": {"h": jh.at[0].set(1)}}, ["nothing after the index"]),
        ({"reduce": "mean"}, ["takes a function"]),
        ({"capacity": -1}, ["number of rows"]),
        ({"capacity": {"h": 2.5}}, ["number of rows"]),
        ({"capacity": True}, ["number of rows"]),
    ],
)
def test_a_bad_option_is_refused_at_once(options, phrases):
    with refused(*phrases, __file__):
        jh.reap(hidden, **options)


def test_misplaced_arguments():
    with refused("`reap` takes a function", "not its result", "`jh.reap(f)(x)`"):
        jh.reap(hidden(1.0))
    with refused("first argument must be the plants"):
        jh.plant(hidden)(1.0)


def two_tags(x):
    return jh.sow(jh.sow(x, "a", tag="inner") + 1, "b")


@pytest.mark.parametrize("f", [two_tags, jax.jit(two_tags)])
def test_other_tags_pass_through_unless_exclusive(f):
    same(jh.call_and_reap(jh.reap(f, tag="inner"))(1), ({"a": 1}, {"b": 2}))
    same(jh.plant(jh.call_and_reap(f, tag="inner"))({"b": 7}, 1), (7, {"a": 1}))
    same(jh.reap(jh.reap(f, tag="inner", exclusive=True), missing="ignore")(1), {})
    with jh.sowing("inner", "intermediates"):
        traced = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(f)(1))
    same(jh.reap(jh.reap(traced, tag="inner", exclusive=True), missing="ignore")(1), {})


@pytest.mark.parametrize("f", [hidden, jax.jit(hidden)])
def test_reap_consumes_its_tag_and_plant_passes_on_what_it_did_not_replace(f):
    same(jh.reap(jh.reap(f, allowlist="hidden"), missing="ignore")(1.0), {})
    same(jh.reap(jh.plant(f))({"hidden": 2.0}, 1.0), {"logits": 2})
    same(jh.reap(jh.plant(f))({"hidden": jnp.negative}, 1.0), {"hidden": -1, "logits": -1})
    same(jh.reap(jh.plant(f, allowlist="hidden"))({"hidden": 2.0}, 1.0), {"logits": 2})
    same(jh.reap(jh.plant(f, exclusive=True))({"hidden": 2.0}, 1.0), {"logits": 2})
    same(jh.plant(jh.plant(f))({"hidden": lambda h: 3 * h}, {"hidden": lambda h: h + 1}, 1.0), 6)
    assert "sow" not in str(jax.make_jaxpr(lambda x: jh.plant(f)({"hidden": abs}, x))(1.0))


@jitted_or_not
def test_reduce_sees_one_execution_after_edits_and_select(wrap):
    seen = []

    def stats(h):
        seen.append(h.shape)
        return {"sum": h.sum(), "size": h.size}

    harvest = jh.harvest(layers, select={"h": jh.at[1:, :2]}, reduce=stats)
    out, reaps = wrap(harvest)({"h": jh.at[1].set(0.0)}, jnp.zeros(5))
    same((out, reaps), ([1] * 5, {"h": {"sum": [0, 2], "size": [2, 2]}}))
    assert set(seen) == {(2,)}
    with refused("'h'", "`reduce` returns 'text'"):
        jh.reap(layers, reduce=lambda h: "text")(0.0)


def test_reduce_leaks_no_nan_gradient_from_executions_that_are_dropped():
    def f(x):
        return lax.map(lambda v: append(x * v), jnp.array([0.0, 4.0]))

    same(jax.grad(lambda x: jh.reap(f, select={"h": jh.at[1]}, reduce=jnp.sqrt)(x)["h"])(1.0), 1)


def test_a_traced_selection():
    reap = jax.jit(lambda i: jh.reap(layers, select={"h": jh.at[i]})(0.0)["h"])
    same(tuple(reap(i) for i in range(-1, 4)), (3, 1, 2, 3, np.nan))


@pytest.mark.sample(1)
@jitted_or_not
def test_select_on_an_axis_that_depends_on_data(wrap):
    padded = jh.reap(count_to, select={"h": jh.at[[2, 0, 7, 2]]}, missing="ignore")
    same(wrap(padded)(4), {"h": [3, 1, 0, 3]})
    same(wrap(jh.reap(count_to, select={"h": jh.at[1]}, capacity=5))(4), {"h": 2})
    for index in (jh.at[1:3], jh.at[:]):
        with refused("'h'", "only integers or index arrays"):
            wrap(jh.reap(count_to, select={"h": index}))(4)


def buffer(values, count, steps):
    return {"h": jh.Buffer(np.array(values), np.array(count), np.array(steps))}


@jitted_or_not
def test_capacity(wrap):
    same(wrap(jh.reap(count_to, capacity=3))(2), buffer([1, 2, 0], 2, [[0], [1], [-1]]))
    same(wrap(jh.reap(count_to, capacity=np.int64(2)))(5), buffer([1, 2], 5, [[0], [1]]))
    same(wrap(jh.reap(count_to, capacity=0))(5), buffer([], 5, np.zeros((0, 1))))
    reaped = wrap(jh.reap(count_to, capacity={"h": 1}))(0)["h"]
    assert (reaped.count.dtype, reaped.steps.dtype) == (np.int32, np.int32)


def test_capacity_covers_every_append_name_and_no_other():
    def f(x):
        return clobber(layers(x), "last")

    same(jh.reap(f, capacity=2)(0), {**buffer([1, 2], 3, [[0], [1]]), "last": 3})


@pytest.mark.slow
def test_rows_reach_down_to_the_last_axis_that_depends_on_data():
    def tokens_of_layers(n):
        return lax.while_loop(lambda x: x < n, layers, 0)

    def steps_of_whiles(limits, reverse=False):
        return lax.scan(lambda _, n: (None, count_to(n)), None, limits, reverse=reverse)

    def sometimes(xs):
        return lax.map(lambda x: lax.cond(x > 0, append, lambda x: x, x), xs)

    rows = [[1, 2, 3], [4, 5, 6], [0, 0, 0]]
    same(jh.reap(tokens_of_layers, capacity=3)(5), buffer(rows, 2, [[0], [1], [-1]]))
    for reverse in (False, True):
        reaped = jh.reap(steps_of_whiles, capacity=4)(jnp.array([2, 0, 3]), reverse)
        same(reaped, buffer([1, 2, 1, 2], 5, [[0, 0], [0, 1], [2, 0], [2, 1]]))
    same(
        jh.reap(sometimes, capacity=3)(jnp.array([0, 5, 0, 7])),
        buffer([5, 7, 0], 2, [[1], [3], [-1]]),
    )


def test_capacity_with_select_and_reduce_of_the_value():
    def f(n):
        return count_to(n, lambda i: append(i * jnp.arange(1, 4))[0])

    reaped = jh.reap(f, capacity=2, select={"h": jh.at[..., 1:]}, reduce=lambda v: (v.sum(),))(2)
    same(reaped["h"].values, ([5, 10],))


def test_rows_of_empty_loops():
    def f(x):
        return loop(append, x, 0)

    same(
        jh.reap(lambda x: loop(f, x, 2), capacity=3)(0),
        buffer(np.zeros((3, 0)), 2, [[0], [1], [-1]]),
    )
    reaped = jh.reap(lambda n: count_to(n, f), capacity=3)(2)
    same(reaped, buffer(np.zeros((3, 0)), 2, [[0], [1], [-1]]))


@pytest.mark.slow
def test_patterns_neither_backtrack_nor_multiply():
    same(jh.reap(lambda: jh.sow(1, "a" * 200), blocklist="*a" * 50 + "b")(), {"a" * 200: 1})
    same(
        jh.reap(lambda: jh.sow(1, "a/" * 99 + "a"), blocklist="**/a/" * 30 + "b")(),
        {"a/" * 99 + "a": 1},
    )
    plants = {f"model/{i}/*": i for i in range(2000)}
    assert (
        sum(jh.plant(lambda: [jh.sow(0, f"model/{i}/y") for i in range(2000)])(plants)) == 1999000
    )


@pytest.mark.parametrize("seed", range(5))
def test_patterns_against_a_plain_matcher(seed):
    def matches(pattern, path):
        if pattern[:1] == ["**"]:
            return any(matches(pattern[1:], path[i:]) for i in range(len(path) + 1))
        if not pattern or not path:
            return pattern == path
        return fnmatch.fnmatchcase(path[0], pattern[0]) and matches(pattern[1:], path[1:])

    rng = random.Random(seed)
    paths = {
        "/".join(rng.choices(["a", "b", "ab", "aba", "bab"], k=rng.randint(1, 4)))
        for _ in range(40)
    }
    for _ in range(20):
        pattern = rng.choices(
            ["**", "**", "a", "b", "*", "a*", "*a", "*b*", "a*b*a"], k=rng.randint(1, 4)
        )
        reap = jh.reap(
            lambda: [jh.sow(None, p) for p in paths], allowlist="/".join(pattern), missing="ignore"
        )
        assert reap().keys() == {path for path in paths if matches(pattern, path.split("/"))}


def test_nested_plants_at_their_edges():
    def f(x):
        return jh.nest(hidden, scope="b")(jh.nest(hidden, scope="a")(jh.sow(x, "flat/y")))

    same(jh.plant(f)({"a": {}, "b": {"hidden": 5}}, 1), 5)
    with refused("'flat/y' in the plants", "use that path as one key"):
        jh.plant(f)({"flat": {"y": 0}}, 1)
    with refused("both 'a' > 'hidden' and 'a/hidden'", "Drop one"):
        jh.plant(f)({"a": {"hidden": 0}, "a/hidden": 1}, 1)
    with refused("first positional argument"):
        jh.plant(f)(plants={}, x=1)


def test_selecting_from_a_site_that_holds_nothing():
    def f(n):
        return count_to(n, lambda i: (append(None), i)[1])

    assert jh.reap(f, select={"h": jh.at[0]})(2) == {"h": None}
    with refused("'h'", "no leaves"):
        jh.reap(f, select={"h": jh.at[0]}, reduce=lambda _: 1)(2)
