"""Un-jitted harvests leave to JAX's C++ dispatch all that they can, and nothing else."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, layers, refused, same
from jax import lax

import jaxharvest as jh

X = np.arange(2.0, dtype=np.float32)


def python_dispatches(f):
    """How many calls of a `jit` leave C++, once `f` is warm."""
    calls = []

    def profile(frame, event, arg):
        if event == "call" and frame.f_code.co_name == "cache_miss":
            calls.append(frame.f_code)

    f(), f()
    sys.setprofile(profile)
    try:
        f()
    finally:
        sys.setprofile(None)
    return len(calls)


def plain(x):
    return jh.sow(jnp.tanh(x) @ x + 1, "y") * 2


JITTED = jax.jit(plain)


@pytest.mark.parametrize(
    "run",
    [
        jh.reap(plain),
        jh.reap(jh.nest(plain, scope="s")),
        functools.partial(jh.plant(plain), {"y": jnp.sin}),
        functools.partial(jh.state.pure(plain), {}, 0),
        jh.reap(jax.jit(plain)),
        jh.reap(lambda x: JITTED(x)),
        jh.reap(functools.partial(jax.jit(plain)), allowlist={"y"}),
        lambda x: jh.call_and_reap(jax.jit(layers), capacity={"h": 2})(x),
    ],
)
def test_what_stays_in_cpp(run):
    assert python_dispatches(functools.partial(run, jnp.asarray(X))) == 0


def test_a_jit_with_sites_in_other_code_is_seen_on_every_call():
    f = jax.jit(plain)
    assert python_dispatches(lambda: jh.reap(lambda: [f(X)])()) == 1


def test_what_a_harvest_let_pass_is_still_seen_by_others():
    def f(x):
        return jnp.log(jnp.sin(x) - 2)

    x, reap = jnp.asarray(X), jh.call_and_reap(f, missing="ignore")
    count = jh.handle(f, {lax.sin_p: lambda n, x, **_: (x, n + 1)})
    for _ in range(3):
        assert np.isnan(reap(x)[0]).all()
        assert count(0, x)[1] == 1
        assert jh.handle(reap, {lax.sin_p: lambda n, x, **_: (x, n + 1)})(0, x)[1] == 1
        assert jh.first_nan(reap)(x).primitive == "log"
        assert "log" in str(jax.make_jaxpr(lambda: reap(x))())


def test_each_set_of_options_gets_its_own_reaps_in_program_order():
    @jax.jit
    def f(x):
        return jh.sow(jh.sow(jh.sow(x, "b") + 1, "a") + 1, "c", tag="t")

    for _ in range(3):
        assert list(jh.reap(f)(1)) == ["b", "a"]
        assert jh.reap(f, allowlist="a")(1) == {"a": 2}
        assert jh.reap(f, blocklist="a")(1) == {"b": 1}
        assert jh.reap(f, tag="t")(1) == {"c": 3}
        assert jh.reap(jh.plant(f))({"b": 5}, 1) == {"a": 6}
        assert jh.call_and_reap(f, tag="none", missing="ignore")(1) == (3, {})
        assert f(1) == 3
        with refused("No site has the tag 'none'"):
            jh.reap(f, tag="none")(1)
        with refused("'d' in `allowlist` matches no site", __file__):
            jh.reap(f, allowlist="d")(1)


def test_functions_among_the_options_are_never_stale():
    f, now = jax.jit(lambda x: jh.sow(x, "a")), {"gain": 1, "name": "a"}
    scaled = jh.reap(f, reduce=jax.tree_util.Partial(lambda x: now["gain"] * x))
    chosen = jh.reap(f, allowlist=lambda path: path == now["name"])
    assert scaled(2) == chosen(2) == {"a": 2}
    now.update(gain=3, name="b")
    assert scaled(2) == {"a": 6}
    with refused("predicate in `allowlist`", "no site is left"):
        chosen(2)


def test_a_jit_is_traced_once_for_all_options_until_its_cache_is_cleared():
    traces = []

    @jax.jit
    def f(x):
        traces.append(None)
        return jh.sow(x * len(traces), "a")

    assert [jh.reap(f, allowlist=p)(1) for p in ("a", "a", "*")] == [{"a": 1}] * 3
    f.clear_cache()
    assert jh.reap(f, allowlist="a")(1) == {"a": 2}


def test_the_jit_keeps_its_own_options():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))

    @functools.partial(jax.jit, static_argnames="n", donate_argnums=0, out_shardings=split)
    def f(x, n):
        return functools.reduce(lambda h, _: append(h + 1), range(n), x)

    for n in (1, 2, 2):
        x = jax.device_put(np.zeros(4, np.float32), split)
        out, reaps = jh.call_and_reap(f)(x, n=n)
        same(reaps, {"h": [[i + 1] * 4 for i in range(n)]})
        assert x.is_deleted()
        assert out.sharding == split


def test_effects_happen_on_each_call_and_compile_once():
    seen, total = [], jax.new_ref(0)

    @jax.jit
    def f(x):
        jax.debug.callback(seen.append, x)
        total[...] += x
        return jh.sow(total[...], "total")

    assert jh.reap(f)(1) == {"total": 1}
    with compilations() as events:
        totals = [jh.reap(f)(x)["total"] for x in (2, 3)]
    jax.effects_barrier()
    assert (totals, seen, events) == ([3, 6], [1, 2, 3], [])


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans, jax.checking_leaks])
def test_debugging_modes(mode):
    f = jax.jit(layers)
    for _ in range(2):
        with mode():
            same(jh.reap(f)(0.0), {"h": [1, 2, 3]})


def test_a_jitted_method():
    class Model:
        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            return plain(x)

    model = Model()
    same(jh.reap(model.apply)(X), jh.reap(plain)(X))
    assert python_dispatches(lambda: jh.reap(model.apply)(X)) == 0
