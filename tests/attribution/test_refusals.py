"""What `edge_effects` refuses, and what it says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, loop, refused, same
from jax import lax
from matplotlib.figure import Figure

import jaxharvest as jh

X = jnp.array([1.0, 2.0])


def metric(x):
    return jh.sow(jh.sow(x, "a") ** 2, "b").sum()


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        (dict(senders=["a"]), ["`senders` maps paths to axes"]),
        (dict(receivers={}), ["`receivers` maps paths to axes"]),
        (dict(senders={"a": 0.5}), ["`senders['a']` must be an axis"]),
        (dict(senders={"a": 1}), ["'a'", "test_refusals.py", "axes of its reaped shape, (2,)"]),
        (dict(senders={"a": jh.at[2]}), ["'a'", "does not fit"]),
        (dict(senders={"a": jh.at[0, 0]}), ["'a'", "more axes"]),
        (dict(senders={"a": jh.at[1:1]}), ["'a'", "selects nothing"]),
        (dict(senders={"c": 0}), ["'c'"]),
        (dict(senders={"*": 0}), ["`edge_effects` takes one site", "matches 2"]),
        (dict(values={"aa": X}), ["`values` has 'aa'", "lacks the sender 'a'"]),
        (dict(values=X), ["`values` maps senders"]),
        (dict(values={"a": np.ones(3)}), ["'a'", "its entry in `values`"]),
        (dict(method="eap"), ["`method` must be"]),
        (dict(method="integrated"), ["needs `along`", "['a']"]),
        (dict(along="a"), ["`along` is only for"]),
        (dict(method="integrated", along="a", steps=0), ["`steps`"]),
        (dict(select=jh.at[0]), ["takes no `select`"]),
        (dict(method="exact", max_runs=5), ["needs 6 runs", "`max_runs` is 5", "`jh.at[index]`"]),
    ],
)
def test_arguments(options, phrases):
    with refused(*phrases):
        jh.edge_effects(metric, **dict(senders={"a": 0}, receivers={"b": 0}) | options)(X)


def test_too_many_exact_runs_by_default():
    with refused("needs 10,100 runs", "`max_runs` is 10,000"):
        jh.edge_effects(metric, {"a": 0}, {"b": 0}, method="exact")(jnp.ones(100))


@pytest.mark.parametrize(
    ("f", "phrases"),
    [
        (lambda x: jh.sow(jh.sow(x, "h"), "b"), ["one real number", "(2,)"]),
        (lambda x: metric(loop(clobber, x, 2)), ["'h'", "clobbered"]),
        (
            lambda x: metric(lax.while_loop(lambda x: x[0] < 5, lambda x: append(2 * x), x)),
            ["'h'", "depends on data"],
        ),
        (lambda x: metric(x[jh.sow(jnp.arange(2), "h")]), ["'h'", "no floats", "exact"]),
        (lambda x: metric(jnp.round(jh.sow(x, "h"))), ["'h'", "without a gradient"]),
        (lambda x: metric(x) if jh.sow(x, "h")[0] > 0 else 0.0, ["`edge_effects` has to trace"]),
    ],
)
def test_metrics(f, phrases):
    with refused(*phrases):
        jh.edge_effects(f, {"h": 0}, {"b": 0})(X)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [-1e3, -1e4, -1e9, -np.inf])
@pytest.mark.parametrize("way", [lambda x: x, lambda x: jnp.eye(2) @ jnp.clip(x, -200, 200)])
def test_an_estimate_never_says_that_unmasking_a_score_has_no_effect(way, mask):
    def attend(x):
        scores = jh.sow(x + jnp.array([0, mask]), "scores")
        return jh.sow(jax.nn.softmax(way(scores)), "weights")[0]

    found = jh.edge_effects(attend, {"scores": 0}, {"weights": ()})(X)["scores", "weights"]
    same(found, [0, np.nan])


def test_nor_that_unmasking_the_winner_of_a_maximum_has_none():
    def best(x):
        return jh.sow(jh.sow(x * jnp.array([-1, -1e4]), "scores").max(), "best")

    found = jh.edge_effects(best, {"scores": 0}, {"best": ()})(jnp.ones(2))["scores", "best"]
    same(found, [1, np.nan])


def test_nor_that_choosing_another_expert_has_none():
    def gate(x):
        weights, chosen = jax.lax.top_k(jh.sow(x, "scores"), 1)
        return jh.sow(jax.nn.softmax(weights) @ jnp.array([10.0, 30.0])[chosen], "out")

    found = jh.edge_effects(gate, {"scores": 0}, {"out": ()})(jnp.array([1.0, 2.0]))
    same(found["scores", "out"], [0, np.nan])

    def layer(x):
        h = jh.sow(x, "h")
        return gate(h * jax.lax.rsqrt((h**2).mean()) @ jnp.eye(2))

    found = jh.edge_effects(layer, {"h": 0}, {"scores": ()})(jnp.array([1.0, 2.0]))
    same(found["h", "scores"], [np.nan, np.nan])


def test_a_batch_of_results_is_not_drawn_as_one():
    edges = jax.vmap(jh.edge_effects(metric, {"a": 0}, {"b": ()}))(jnp.stack([X, 2 * X]))
    with refused("had 1 axes", "(2, 2)", "`vmap`"):
        jh.plot.circuit(edges)
    ax = jh.plot.circuit(jax.tree.map(lambda x: x.mean(0), edges), ax=Figure().add_subplot())
    assert {text.get_text() for text in ax.texts} == {"a[0]", "a[1]", "b"}
