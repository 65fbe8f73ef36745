"""`edge_effects` on programs of all kinds, and under transformations.

Most are linear, so that all three methods must give the effect that is worked out by hand.
"""

import functools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, loop, same
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest._program import inline

X = jnp.array([1.0, 2.0])
methods = pytest.mark.parametrize("method", ["gradient", "exact", "integrated"])


def edges(metric, senders, receivers, method, **options):
    along = next(iter(senders)) if method == "integrated" else None
    return jh.edge_effects(metric, senders, receivers, method=method, along=along, **options)


def through(middle):
    """`a` reaches `out` directly and through `middle`, and also through `b`, which is held."""

    def metric(x):
        a = jh.sow(x, "a")
        return jh.sow(a + middle(a) + jh.sow(10 * a, "b"), "out").sum()

    return metric


def triple_with(kind):
    f = kind(lambda x: 3 * x)
    if kind is jax.custom_vjp:
        f.defvjp(lambda x: (3 * x, None), lambda _, g: (3 * g,))
    else:
        f.defjvp(lambda x, t: (3 * x[0], 3 * t[0]))
    return f


TRIPLES = {
    "custom_vjp": triple_with(jax.custom_vjp),
    "custom_jvp": triple_with(jax.custom_jvp),
    "cond": lambda a: lax.cond(X[0] > 0, lambda: 3 * a, lambda: a),
    "scan": lambda a: loop(lambda x: x + a, 0 * a, 3),
    "long scan": lambda a: loop(lambda x: x + a / 128, 0 * a, 384),
    "while": lambda a: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + a), (0, 0 * a)
    )[1],
    "solve": lambda a: jnp.linalg.solve(jnp.eye(2) / 3, a),
    "fft": lambda a: 3 * jnp.fft.ifft(jnp.fft.fft(a)).real,
    "sort": lambda a: 3 * a[jnp.argsort(jnp.arange(2))],
    "grad": lambda a: jax.grad(lambda x: 1.5 * (x**2).sum())(a),
}


@pytest.mark.slow
@pytest.mark.sample(4)
@methods
@pytest.mark.parametrize("middle", TRIPLES)
def test_whatever_lies_between(middle, method):
    found = edges(through(TRIPLES[middle]), {"a": 0, "b": ()}, {"out": 0}, method)(X)
    same(dict(found), {("a", "out"): [[-4, 0], [0, -8]], ("b", "out"): [-10, -20]}, 1e-5)


@pytest.mark.slow
@methods
def test_a_receiver_that_is_a_sender_is_read_before_it_is_held(method):
    metric = lambda x: loop(lambda h: append(2 * h), x, 3).sum()  # noqa: E731
    found = edges(metric, {"h": 0}, {"h": 0}, method)(X)["h", "h"]
    same(found, [[0, -24, 0], [0, 0, -24], [0, 0, 0]])


@pytest.mark.sample(1)
@methods
def test_lanes_scopes_and_pytrees(method):
    def block(x):
        parts = jh.sow({"p": x, "q": 2 * x}, "parts")
        return jh.sow(parts["p"] + parts["q"], "sum")

    def metric(x):
        return jh.sow(jax.vmap(jh.nest(block, scope="block"))(x), "out") @ jnp.array([1.0, 10.0])

    values = jh.reap(metric)(X + 1)
    found = edges(metric, {"block/parts": 0}, {"block/sum": 0, "out": ()}, method, values=values)(X)
    same(
        dict(found),
        {("block/parts", "block/sum"): [[3, 0], [0, 30]], ("block/parts", "out"): [3, 30]},
    )


@pytest.mark.sample(3)
@methods
@pytest.mark.parametrize("outer", ["jit", "vmap", "grad", "pickle"])
def test_the_result_is_an_ordinary_function(outer, method):
    f = edges(through(lambda a: 3 * a), {"a": 0, "b": ()}, {"out": ()}, method)
    own = lambda x: f(x)["a", "out"]  # noqa: E731
    found, expected = {
        "jit": lambda: (jax.jit(f)(X)["a", "out"], -4 * X),
        "vmap": lambda: (jax.vmap(f)(jnp.stack([X, 2 * X]))["a", "out"], [-4 * X, -8 * X]),
        "grad": lambda: (jax.jacrev(own)(X), -4 * np.eye(2)),
        "pickle": lambda: (cloudpickle.loads(cloudpickle.dumps(f))(X)["a", "out"], -4 * X),
    }[outer]()
    same(found, expected)


@pytest.mark.sample(1)
@methods
@pytest.mark.parametrize("value", [3, [3, 3], np.full(2, 3.0)])
def test_values_as_people_give_them(value, method):
    metric = through(lambda a: 3 * a)
    f = edges(lambda *, x: metric(x), {"a": [0], "b": ()}, {"out": ()}, method, values={"a": value})
    same(dict(f(x=X.astype(jnp.bfloat16))), {("a", "out"): [8, 4], ("b", "out"): -30})


@pytest.mark.sample(1)
@methods
def test_new_arguments_are_never_answered_with_old_effects(method):
    f = edges(lambda x, k: through(lambda a: k * a)(x), {"a": 0, "b": ()}, {"out": ()}, method)
    for x, k in (X, 3), (X, 5), (2 * X, 5), (X, np.float32(7)), (X, np.float32(8)):
        same(f(x, k)["a", "out"], -(1 + k) * x)


@pytest.mark.slow
@pytest.mark.sample(1)
@methods
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_sites(kind, method):
    def metric(x):
        def layer(x, w):
            y = append(jnp.tanh(append(x @ w, "in")), "out")
            return jax.nn.standardize(x + y @ w.T), None

        return lax.scan(layer, jh.sow(x, "x"), weights)[0][:, 0].sum()

    weights, x = (jax.random.normal(jax.random.key(0), shape) for shape in [(3, 3, 2), (2, 3)])
    f = edges(metric, {"x": 0, "out": (0, 2)}, {"in": (0, 1)}, method, values={"x": x[::-1]})
    expected, mesh = f(x), jax.make_mesh((2,), ("x",), (kind,))
    sharded = jax.device_put(x, NamedSharding(mesh, P("x")))
    same(f(sharded), expected, 1e-4)
    with jax.set_mesh(mesh):
        same(f(sharded), expected, 1e-4)


def test_an_exact_edge_may_carry_integers():
    def metric(x):
        return jh.sow(x[jh.sow(jnp.array([1, 1]), "index")], "out").sum()

    same(edges(metric, {"index": 0}, {"out": ()}, "exact")(X)["index", "out"], [-1, -1])


@methods
def test_a_sender_after_its_receiver_has_no_edge(method):
    found = edges(through(jnp.sin), {"out": 0}, {"a": 0, "b": ()}, method)(X)
    same(dict(found), {("out", "a"): np.zeros((2, 2)), ("out", "b"): np.zeros(2)}, 0)


@pytest.mark.parametrize("many", ["h", "out"])
def test_many_slices_take_memory_in_proportion(many):
    def metric(x):
        return jnp.sin(jh.sow(2 * jnp.tanh(jh.sow(x, "h")), "out")).sum()

    x = jnp.linspace(-1, 1, 3 * 4096).reshape(3, 4096)
    axes = lambda name: {name: 1 if name == many else ()}  # noqa: E731
    f = jax.jit(jh.edge_effects(metric, axes("h"), axes("out"))).lower(x).compile()
    same(f(x)["h", "out"], (-x * jax.grad(metric)(x)).sum(0), 1e-5)
    assert f.memory_analysis().temp_size_in_bytes < 20 * x.nbytes


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("form", ["scan", "loop", "jit", "checkpoint", "tap"])
def test_a_residual_stream_costs_a_few_passes(form):
    def layer(x, w):
        queries = append((jax.nn.standardize(x) @ w).reshape(4, -1), "queries")
        with jax.named_scope("heads"):
            heads = jnp.tanh(queries)
        return x + (heads if form == "tap" else append(heads, "heads")).ravel() @ w.T

    def metric(weights, x):
        if form == "scan":
            return lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0].sum()
        step = {"jit": jax.jit, "checkpoint": jax.checkpoint}.get(form, lambda f: f)(layer)
        return functools.reduce(step, weights, x).sum()

    def products(f):
        """The multiplications in matrix products, outside scans."""
        jaxpr = inline(jax.make_jaxpr(f)(jnp.ones((12, 256, 256)), jnp.ones(256)))
        dots = (e for e in jaxpr.eqns if e.primitive is lax.dot_general_p)
        return sum(e.outvars[0].aval.size * 256 for e in dots)

    f = jh.tap(metric, {"heads": "heads"}) if form == "tap" else metric
    one_pass = 12 * 2 * 256**2
    assert products(jh.edge_effects(f, {"heads": (0, 1)}, {"queries": (0, 1)})) < 10 * one_pass


def test_a_derivative_of_edges_keeps_the_rules_of_the_metric():
    def metric(x, k):
        return jh.sow(jh.sow(x, "h") * (k + lax.stop_gradient(k)), "out").sum()

    f = jh.edge_effects(metric, {"h": ()}, {"out": ()})
    same(jax.grad(lambda k: f(X, k)["h", "out"])(2.0), -3)


@pytest.mark.slow
@pytest.mark.parametrize("along", ["e", "u"])
def test_integrated_effects_have_their_own_derivative(along):
    def metric(x):
        h = jh.sow(jh.sow(x, "before"), "e")
        for _ in range(2):
            h += jh.sow(jnp.sin(h), "u", mode="append")
        return jh.sow(h, "r") ** 3

    senders, receivers = {"e": (), "u": 0}, {"r": (), "before": ()}
    edges = jh.edge_effects(metric, senders, receivers, method="integrated", along=along)
    with jax.enable_x64(True):
        g = jax.jit(lambda x: edges(x)["u", "r"])
        np.testing.assert_allclose(jax.jacfwd(g)(0.7), (g(0.70001) - g(0.69999)) / 2e-5, 1e-6)


@pytest.mark.parametrize("jumps_before", [True, False])
def test_estimates_refuse_a_jump_unless_it_is_held(jumps_before):
    def metric(x, tested=lambda h: h):
        jump = lambda h: h * (tested(h) > 0.5)  # noqa: E731
        a = jh.sow(x, "a")
        return (jh.sow(jump(a), "b") if jumps_before else jump(jh.sow(a, "b"))).sum()

    edges = functools.partial(jh.edge_effects, metric, {"a": 0}, {"b": 0}, values={"a": 1.0})
    x = jnp.array([0.2, 2.0])
    with pytest.raises(jh.HarvestError, match=r"'a'.* jump, at the `gt` of .*programs.py.*exact"):
        edges()(x)
    same(edges(method="exact")(x)["a", "b"], np.diag([1.0, -1.0]))
    same(edges()(x, jax.lax.stop_gradient)["a", "b"], np.diag([0.0, -1.0]))


def test_a_function_is_no_value():
    edges = jh.edge_effects(lambda x: jh.sow(x, "a"), {"a": ()}, {"a": ()}, values={"a": jnp.sin})
    with pytest.raises(jh.HarvestError, match=r"entry in `values` must be arrays.* to its reap"):
        edges(1.0)
