"""`#n` picks one run of a scope or a primitive, in each run of the scope around it."""

import functools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import eager, loop, refused, same
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxharvest as jh

X = jnp.array(1.0)


def scoped(name, f):
    return jax.named_call(f, name=name)


def read(f, scopes, **options):
    return jh.reap(jh.tap(f, scopes), **options)(X)


def chain(*fs):
    return lambda x: functools.reduce(lambda x, f: f(x), fs, x)


def custom_jvp(f):
    (g := jax.custom_jvp(f)).defjvp(lambda xs, dots: (g(*xs), dots[0]))
    return g


def custom_vjp(f):
    (g := jax.custom_vjp(f)).defvjp(lambda x: (f(x), None), lambda _, ct: (ct,))
    return g


def inc(x):
    return x + 1


c = scoped("c", lambda x: scoped("d", lambda x: 2 * x)(x) + 1)  # 1, 3, 7, 15, ...
a = scoped("a", chain(c, c, c))


@pytest.mark.sample(2)
@pytest.mark.parametrize("wrap", [eager, jax.jit, jax.checkpoint, custom_jvp, custom_vjp])
def test_runs_are_counted_in_program_order_in_each_run_of_the_scope(wrap):
    block = scoped("a", chain(c, inc, wrap(chain(c, inc)), c, inc))
    names = ["a/c#0", "a/c#1", "a/c#2:in", "a/c#1/d", "a:add#1", "a#1/c#2:add#0"]
    rows = [[3, 45], [9, 93], [10, 94], [8, 92], [10, 94], 189]
    same(read(chain(block, block), names), dict(zip(names, rows, strict=True)))
    same(jh.plant(jh.tap(block, names[:5]))({"a/c#1/d": 0.0}, X), 6)
    _, _, grads = jh.reap_grads(jh.tap(block, ["a/c#0", "a/c#2:in"]))(X)
    same(grads, {"a/c#0": 2 if wrap in (custom_jvp, custom_vjp) else 4, "a/c#2:in": 2})


@pytest.mark.parametrize("wrap", [custom_jvp, custom_vjp])
def test_a_custom_rule_goes_on_counting(wrap):
    f = jh.tap(scoped("a", chain(c, wrap(chain(c, c)))), ["a/c#1", "a/c#2/d"])
    same(jh.reap(jax.grad(f))(X), {"a/c#1": 7, "a/c#2/d": 14})


def test_a_rule_with_other_runs_than_its_function_is_refused():
    (g := jax.custom_jvp(inc)).defjvp(lambda xs, dots: (xs[0] + 0.5 + 0.5, dots[0]))
    with refused("':add#0'", "custom rule"):
        jh.reap(jax.grad(jh.tap(g, ":add#0")))(X)
    with refused("':mul#1'", "Put `tap` inside"):
        read(jax.grad(lambda x: x**3 * x * x), ":mul#1")


def test_at_the_top_and_with_wildcards():
    same(
        read(chain(inc, c, inc, c), [":add#1", "c#1", "c#0:in"]),
        {":add#1": 6, "c#1": 13, "c#0:in": 2},
    )
    f = chain(scoped("h/0", a), scoped("h/1", a))
    same(read(f, {"x": "**/c#1", "y": "h/*/a/c#0/*"}), {"x": [7, 63], "y": [2, 30]})
    assert list(read(f, "h/*/*/c#2")) == ["h/0/a/c#2", "h/1/a/c#2"]
    same(read(f, {"x": "**:add#0"})["x"], [3, 7, 15, 31, 63, 127])
    named = chain(lambda x: checkpoint_name(x, "h"), inc, lambda x: checkpoint_name(x, "h"))
    same(read(named, "h#1"), {"h#1": 2})


def test_other_patterns_see_no_numbers():
    same(
        read(a, {"all": "**/c", "one": "a/c#1", "d": "**/d"}),
        {"all": [3, 7, 15], "one": [7], "d": [2, 6, 14]},
    )
    assert set(read(a, ["**", "a/c#1/d"])) == {"a", "a/c", "a/c/d", "a/c#1/d"}


def test_a_star_lists_each_run():
    assert list(jh.sites(jh.tap(a, "a/c#*"))(X)) == ["a/c#0", "a/c#1", "a/c#2"]
    same(read(chain(inc, inc), ":add#*"), {":add#0": 2, ":add#1": 3})


def test_a_loop_around_the_scope_gives_rows():
    same(read(lambda x: loop(a, x, 2), "a/c#1"), {"a/c#1": [7, 63]})
    summed = scoped("s", lambda x: loop(inc, x, 2))
    same(read(chain(summed, summed), "s#1:scan0")["s#1:scan0"][-1], [4, 5])


def test_runs_in_a_scan_count_as_those_of_a_python_loop_do():
    f = scoped("a", chain(c, lambda x: loop(c, x, 3), c))
    same(read(f, ["a/c#0", "a/c#4"]), {"a/c#0": 3, "a/c#4": 63})
    for pattern in ("a/c#1", "a/c#3", "a/c#2/*", "a/c#*"):
        with refused("`scan` or `while_loop`", "select=jh.at"):
            read(f, pattern)
    with refused("'a/c#1/d'", "`scan` or `while_loop`"):
        read(f, "a/c#1/*", allowlist="a/c#1/d")
    with refused("'a/c' runs 5 times"):
        read(f, "a/c#5")


def test_runs_after_a_while_loop_are_refused():
    f = chain(c, lambda x: lax.while_loop(lambda x: x < 9, c, x), c)
    same(read(f, "c#0"), {"c#0": 3})
    for pattern in ("c#1", "c#2", "c#3"):
        with refused(f"'{pattern}'", "unknown length"):
            read(f, pattern)


def test_branches_must_agree():
    def f(other):
        return chain(c, lambda x: lax.cond(x > 0, c, other, x), c)

    same(read(f(chain(jnp.negative, c)), "c#*"), {"c#0": 3, "c#1": 7, "c#2": 15})
    same(read(f(inc), "c#0"), {"c#0": 3})
    for pattern in ("c#1", "c#2"):
        with refused(f"'{pattern}'", "branch of a `cond`"):
            read(f(inc), pattern)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("h/*/c#1", "'h/1/c' runs once"),
        ("h/*/c#1/d", "'h/1/c' runs once"),
        ("**/c#1:in", "'h/1/c' runs once"),
        ("h/*:add#0", "'h/1:add' never runs"),
        ("**/h/*:add#0", "'h/1:add' never runs"),
        ("h/0/c#2", "jh.sites(jh.tap(f, 'h/0/c#*'))"),
    ],
)
def test_a_number_past_the_end_is_no_missing_row(pattern, message):
    f = chain(scoped("h/0", chain(c, c, inc)), scoped("h/1", c))
    for scopes in (pattern, {"rows": pattern}):
        with refused(__file__, message):
            read(f, scopes)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a/c#-1", "select=jh.at[-1]"),
        ("a/c#x", "0, 1, 2"),
        ("a/c:add#", "0, 1, 2"),
        ("a:in#1", "`a/b#1:in`"),
        ("a/cc#1", "closest are 'a/c'"),
        ("a/c:ad#0", "'a/c:add'"),
    ],
)
def test_a_malformed_pattern_is_explained(pattern, message):
    with refused(f"{pattern!r} in the `scopes`", message):
        read(a, {"rows": pattern})


def test_a_scopes_own_name_goes_first():
    odd = scoped("c#1", inc)
    f = chain(c, odd, c, odd, scoped("#x", inc))
    same(
        read(f, ["c#1", "c#1#1", "c#1:add#0", "#x"]),
        {"c#1": [4, 10], "c#1#1": 10, "c#1:add#0": [4, 10], "#x": 11},
    )
    same(read(chain(c, odd), {"rows": "c#1"}), {"rows": [4]})


def test_sweeps_cuts_and_pickles():
    f = jh.tap(chain(a, a), {"rows": "a/c#1"})
    same(jh.sweep(f, "rows", axes=0, value=0.0)(X), np.array([15, 1]))
    value, resume = jh.cut(cloudpickle.loads(cloudpickle.dumps(jh.tap(a, "a/c#1"))), "a/c#1")(X)
    same((value, resume(jnp.array(2.0))), (7, 5))


def test_a_name_that_was_copied_from_the_table_is_explained():
    f = jax.named_call(jax.named_call(jnp.sin, name="0"), name="h")
    for reap in (jh.reap(jh.tap(f, "h/{0..4}")), jh.reap(jh.tap(f), allowlist="h/{0..4}")):
        with refused("Braces are only how `jh.sites` prints"):
            reap(1.0)
    with refused("`jh.tap(f, 'h:in')`"):
        jh.sites(jh.tap(f), "h:in")(1.0)
