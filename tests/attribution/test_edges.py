"""`edge_effects`, against its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import HEADS, KINDS, ROWS, Graph, as_given, by_definition, integrated
from helpers import same
from jax import lax

import jaxharvest as jh

USUAL = {"embed": (), "heads": (0, 2), "hidden": 0}, {"query": (0, 2), "final": ()}
PARTS = {
    "embed": [(), 0, (1, 0), [np.s_[1, :2]]],
    "final": [(), -1, [np.s_[..., 0]]],
    "query": [(0, 2), 0, 2, (), (2, 0, 1), [np.s_[1, :, 0]], [np.s_[1:, 0]]],
    "heads": [(0, 2), (1, 0), 2, (), [np.s_[0, :, 1]], [np.s_[[0, 2], 1]]],
    "hidden": [0, (0, 2), 1, [np.s_[-1]]],
    "stream": [0, (0, 1), 2, ()],
}


def check_graph(graph, metric, senders, receivers, method):
    donor = graph.patched(graph.other, {})[1]
    values = {name: donor[name] for name in list(senders)[1:]}
    edges = jh.edge_effects(
        metric, as_given(senders), as_given(receivers), values=values, method=method
    )
    found, expected = edges(graph.x), by_definition(graph, senders, receivers, values, method)
    assert list(found) == [(sender, receiver) for sender in senders for receiver in receivers]
    same(dict(found), expected, 3e-5)
    return found


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("method", ["gradient", "exact"])
@pytest.mark.parametrize("form", ["scanned", "unrolled"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_heads_and_queries(kind, form, method):
    graph = Graph(kind, 0)
    found = check_graph(graph, getattr(graph, form), *USUAL, method)["heads", "query"]
    has_path = np.triu(np.ones((3, 3), bool), 1)[:, None, :, None]
    np.testing.assert_array_equal(found != 0, np.broadcast_to(has_path, found.shape))


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(18))
def test_generated_graphs(seed):
    random, graph = np.random.default_rng(seed), Graph(KINDS[seed % len(KINDS)], seed)
    senders, receivers = (
        {
            str(n): PARTS[n][random.integers(len(PARTS[n]))]
            for n in random.choice(list(PARTS), k, False)
        }
        for k in (3, 2)
    )
    metric = graph.scanned if random.random() < 0.5 else graph.unrolled
    check_graph(graph, metric, senders, receivers, "exact" if seed % 4 == 3 else "gradient")


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("along", ["embed", "heads"])
@pytest.mark.parametrize("kind", ["residual", "post-norm"])
def test_integrated_averages_the_gradient_along_one_sender(kind, along):
    graph, steps = Graph(kind, 1), 3
    donor = graph.patched(graph.other, {})[1]
    senders, receivers = {"embed": (), "heads": (0, 2)}, {"query": (0, 2), "final": ()}
    values = {name: donor[name] for name in senders}
    edges = jh.edge_effects(
        graph.scanned,
        senders,
        receivers,
        values=values,
        method="integrated",
        along=along,
        steps=steps,
    )
    same(dict(edges(graph.x)), integrated(graph, senders, receivers, values, along, steps), 3e-5)


def test_integrated_edges_from_the_input_sum_to_its_exact_effect():
    def metric(x):
        x = jh.sow(x, "x")
        return jnp.tanh(jh.sow(jnp.stack([3 * x.sum(), x[0]]), "h")).prod()

    x, options = jnp.array([0.8, 1.1]), dict(method="integrated", along="x", steps=64)
    edges = jh.edge_effects(metric, {"x": 0}, {"h": 0}, **options)(x)["x", "h"]
    same(edges.sum(), -metric(x), 1e-3)
    assert edges[1, 1] == 0


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("method", ["gradient", "exact"])
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_structure_does_not_matter(wrap, method):
    graph = Graph("residual", 2)
    check_graph(graph, wrap(lambda x: graph.scanned(x, wrap)), *USUAL, method)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("method", ["gradient", "exact"])
@pytest.mark.parametrize("scanned", [False, True])
def test_tapped_and_viewed_sites(scanned, method):
    graph = Graph("residual", 3)

    def scoped(x, name, layer=None):
        flat = x.reshape(ROWS, -1)
        with jax.named_scope(name):
            flat = flat * 1.0
        return flat.reshape(x.shape)

    def model(x):
        if not scanned:
            return graph.run(x, scoped)
        step = lambda x, w: (graph.layer(x, w, scoped), None)  # noqa: E731
        return jnp.sin(scoped(lax.scan(step, 2 * x, graph.weights)[0], "final")).sum()

    by_head = lambda z: z.reshape(ROWS, HEADS, -1)  # noqa: E731
    sites = {name: jh.view(name, by_head) for name in ("heads", "query")}
    tapped = jh.tap(model, sites | {"hidden": "hidden"})
    check_graph(graph, tapped, {"heads": (0, 2), "hidden": 0}, {"query": (0, 2)}, method)
