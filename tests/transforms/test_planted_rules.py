"""Plants that have derivative rules of their own."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxharvest as jh


def by_vjp(k):
    f = jax.custom_vjp(lambda v: v)
    f.defvjp(lambda v: (v, None), lambda _, g: (k * g,))
    return f


def by_jvp(k):
    f = jax.custom_jvp(lambda v: v)
    f.defjvp(lambda xs, dots: (xs[0], k * dots[0]))
    return f


def by_jvps(k, fun=jnp.sign):
    f = jax.custom_jvp(fun)
    f.defjvps(lambda dot, out, v: k * dot)
    return f


def on_relu(k):
    return by_jvps(k, jax.nn.relu.fun)


@pytest.mark.sample(8)
@pytest.mark.parametrize("scaled", [by_vjp, by_jvp, by_jvps, on_relu])
@pytest.mark.parametrize(
    "gradient",
    [
        lambda f, plants: jh.plant(jax.grad(f))(plants, 1.0),
        lambda f, plants: jh.plant(jax.jit(jax.grad(f)))(plants, 1.0),
        lambda f, plants: jh.plant(jax.grad(f))({"h": jh.at[...].map(plants["h"])}, 1.0),
        lambda f, plants: jax.jit(jax.grad(lambda x: jh.plant(f)(plants, x)))(1.0),
        lambda f, plants: jax.grad(lambda x: 2 * jh.reap(f, reduce=plants)(x)["h"])(1.0),
    ],
)
def test_each_call_gets_its_own_rule(scaled, gradient):
    f = jax.jit(lambda x: jh.sow(x, "h") * 2)
    assert [gradient(f, {"h": scaled(k)}) for k in (1.0, -1.0)] == [2, -2]


def test_each_call_gets_its_own_rule_in_a_gradient_hook():
    f = jax.jit(jax.grad(jax.grad(lambda x: jh.sow(x, "h") ** 2)))
    assert [jh.plant(f)({"h": jh.on_grad(by_jvp(k))}, 1.0) for k in (1.0, -1.0)] == [2, -2]


def recursive(k):
    f = jax.custom_vjp(lambda v: v)
    f.defvjp(lambda v: (f(v), None), lambda _, g: (k * g,))
    return f


@pytest.mark.sample(4)
@pytest.mark.parametrize("scaled", [by_vjp, by_jvp, recursive])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_second_derivative_is_that_of_the_function_written_in(scaled, wrap):
    def curvature(site):
        return jax.grad(jax.grad(wrap(lambda x: site(x) ** 3)))

    planted = jh.plant(curvature(lambda x: jh.sow(x, "h")))({"h": scaled(2.0)}, 1.0)
    assert planted == curvature(scaled(2.0))(1.0)


@pytest.mark.slow
def test_rules_that_were_traced_before_any_harvest_are_told_apart():
    code = """
import jax, jaxharvest as jh
def scaled(k):
    f = jax.custom_jvp(jax.numpy.sign)
    f.defjvps(lambda dot, out, v: k * dot)
    return jax.jit(f)
plants, f = [scaled(1.0), scaled(-1.0)], jax.jit(lambda x: jh.sow(x, "h"))
[plant(1.0) for plant in plants]
print([float(jax.grad(lambda x: jh.plant(f)({"h": p}, x))(1.0)) for p in plants])
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout == "[1.0, -1.0]\n"


def test_a_rule_for_a_function_of_jax_may_sow():
    f = jax.custom_jvp(jnp.sign)
    f.defjvps(lambda dot, out, v: jh.sow(3 * v, "slope") * dot)
    assert jh.reap(jax.grad(jh.nest(f, scope="s")))(2.0) == {"s": {"slope": 6}}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("orders", [1, 2])
def test_a_backward_rule_has_its_effects_once(wrap, orders):
    seen = []

    def backward(_, g):
        jax.debug.callback(lambda g: seen.append(float(g)), g)
        return (jh.sow(g, "g", mode="append"),)

    spy = jax.custom_vjp(lambda v: v)
    spy.defvjp(lambda v: (v, None), backward)

    f = jax.grad(wrap(lambda x: jh.sow(x, "h") ** 3))
    f = jax.grad(f) if orders == 2 else f
    out, reaps = jh.call_and_reap(jh.plant(f), allowlist="g")({"h": spy}, 1.0)
    jax.effects_barrier()
    assert (out, seen, reaps["g"].tolist()) == (3 * orders, [3], [3])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_sow_that_only_a_plants_forward_rule_holds_is_not_lost(wrap, kind):
    spy = (jax.custom_jvp if kind == "jvp" else jax.custom_vjp)(lambda v: jh.sow(v, "body"))
    if kind == "jvp":
        spy.defjvp(lambda vs, dots: (spy(jh.sow(vs[0], "rule")), dots[0]))
    else:
        spy.defvjp(lambda v: (spy(jh.sow(v, "rule")), None), lambda _, g: (g,))
    f = wrap(lambda x: jh.sow(x, "h") ** 2)

    with pytest.raises(jh.HarvestError, match=r"'rule'.*JVP or forward rule of a function plant"):
        jh.reap(jh.plant(jax.grad(f)))({"h": spy}, 3.0)
    assert jh.plant(jax.grad(f))({"h": spy}, 3.0) == 6


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_print_that_only_a_plants_forward_rule_holds_is_not_lost(kind):
    seen = []

    def doubled(x):
        jax.debug.callback(lambda: seen.append("function"))
        return 2 * x

    def plant_with(in_rule):
        if kind == "jvp":
            g = jax.custom_jvp(doubled)
            g.defjvp(lambda xs, dots: (in_rule(), (g(*xs), 3 * dots[0]))[1])
        else:
            g = jax.custom_vjp(doubled)
            g.defvjp(lambda x: (g(x), in_rule()), lambda _, ct: (3 * ct,))
        return {"h": g}

    def f(x):
        return jh.sow(x, "h")

    assert jh.plant(jax.grad(f))(plant_with(lambda: None), jnp.ones(())) == 3
    printing = plant_with(lambda: jax.debug.callback(lambda: seen.append("rule")))
    for derivative in (jax.grad(f), lambda x: jax.vjp(jax.jit(f), x)[0]):
        with pytest.raises(jh.HarvestError, match=r"'h'.*rules\.py.*forward rule.*outside"):
            jh.plant(derivative)(printing, jnp.ones(()))
    assert jax.grad(lambda x: jh.plant(f)(printing, x))(jnp.ones(())) == 3
    jax.effects_barrier()
    assert sorted(seen) == ["function", "function", "rule"]
