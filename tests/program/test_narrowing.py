"""`narrow` on language models: each way of reading logits pays for little more than it reads."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxharvest import _jax
from jaxharvest._interpreter import stage
from jaxharvest._program import inline, narrow

BATCH, POSITIONS, WIDTH, VOCABULARY, LAYERS = 3, 14, 8, 101, 3
ROWS = np.arange(BATCH)


def equations(jaxpr, times=1):
    """Each equation at any depth, and how often it runs."""
    for eqn in _jax.parts(jaxpr)[0].eqns:
        yield eqn, times
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body, times * eqn.params.get("length", 1))


def products(jaxpr, summed=None):
    """The multiplications in its matrix products, or in those that sum over this many terms."""
    total = 0
    for eqn, times in equations(jaxpr):
        if eqn.primitive is lax.dot_general_p:
            (axes, _), _ = eqn.params["dimension_numbers"]
            terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
            total += times * terms * eqn.outvars[0].aval.size * (summed in (None, terms))
    return total


def narrowed(f, *args, tolerance=1e-5):
    """The jaxpr of `f` before and after, once their types and results are seen to agree."""
    before = inline(jax.make_jaxpr(f)(*args))
    after = narrow(before)
    assert (after.in_avals, after.out_avals) == (before.in_avals, before.out_avals)
    calls = [sum(e.primitive.name == "jit" for e, _ in equations(j)) for j in (before, after)]
    assert calls[0] or not calls[1]
    leaves = jax.tree.leaves(args)
    got, expected = jax.jit(lambda *xs: [_jax.evaluate(j, *xs) for j in (after, before)])(*leaves)
    for x, y in zip(got, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)
    return before, after


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


TOKEN, ANSWERS, LAST = np.int32(-7), np.array([5, 99, 5], np.int32), np.array([13, 2, 7], np.int32)

# Each reads logits `z`, given a traced token, answers and last positions. The number is the most
# logits that it may compute.
READS = {
    "static token": (lambda z, t, a, p: z[:, -1, 7], BATCH),
    "traced token": (lambda z, t, a, p: z[:, -1, t], BATCH),
    "static difference": (lambda z, t, a, p: z[:, -1, 2] - z[:, -1, 98], 2 * BATCH),
    "traced difference": (lambda z, t, a, p: z[:, -1, t] - z[:, -1, a[1]], 2 * BATCH),
    "mixed difference": (lambda z, t, a, p: z[:, -1, t] - z[:, -1, 3], 2 * BATCH),
    "one row": (lambda z, t, a, p: z[0, -1, t], 1),
    "traced position": (lambda z, t, a, p: z[:, p[0], t], BATCH),
    "answers": (lambda z, t, a, p: z[jnp.arange(BATCH), -1, a], BATCH**2),
    "constant answers": (lambda z, t, a, p: z[ROWS, -1, ANSWERS], 2 * BATCH),
    "one traced position": (lambda z, t, a, p: z[ROWS, p[0], a], BATCH**2),
    "along an axis": (lambda z, t, a, p: jnp.take_along_axis(z[:, -1], a[:, None], -1), BATCH**2),
    "out of range": (lambda z, t, a, p: jnp.take(z[:, -1], a + 50, -1), BATCH**2),
    "columns": (lambda z, t, a, p: z[:, -1][:, a], BATCH**2),
    "last positions": (lambda z, t, a, p: z[jnp.arange(BATCH), p], BATCH * VOCABULARY),
    "positions, then answers": (lambda z, t, a, p: z[ROWS, p][ROWS, a], BATCH**2),
    "positions and answers": (lambda z, t, a, p: z[ROWS, p, a] - z[ROWS, p, t], 2 * BATCH * 4),
    "positions along an axis": (
        lambda z, t, a, p: jnp.take_along_axis(jax.nn.log_softmax(z), p[:, None, None], 1),
        BATCH * VOCABULARY,
    ),
    "sliced positions": (lambda z, t, a, p: z[:, 1::2, :100][ROWS, p], BATCH * VOCABULARY),
    "softmax after": (lambda z, t, a, p: jax.nn.log_softmax(z[..., -1, :]), BATCH * VOCABULARY),
    "softmax before": (lambda z, t, a, p: jax.nn.log_softmax(z)[:, -1, t], BATCH * VOCABULARY),
    "best token": (lambda z, t, a, p: z[:, -1, z[0, -1].argmax()], BATCH * VOCABULARY),
    "padded vocabulary": (lambda z, t, a, p: z[..., 1:100][:, -1, t], BATCH),
    "vmap": (lambda z, t, a, p: jax.vmap(lambda row, i: row[-1, i])(z, a), BATCH**2),
}

HEADS = {
    "tied": lambda x, w: x @ w.T,
    "capped": lambda x, w: 30 * jnp.tanh((jax.nn.standardize(x) @ w.T + w[:, 0]) / 30),
    "flat": lambda x, w: (x.reshape(-1, WIDTH) @ w.T).reshape(BATCH, POSITIONS, -1),
    "mapped": lambda x, w: jax.vmap(jax.vmap(lambda v: w @ v))(x),
    "masked": lambda x, w: (x @ w.T).at[:, 0].set(0.0),
    "bfloat16": lambda x, w: (x.astype("bfloat16") @ w.astype("bfloat16").T).astype("float32"),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("read", READS)
@pytest.mark.sample(10)
def test_computes_only_the_logits_that_are_read(read, head):
    metric, most = READS[read]
    _, after = narrowed(
        lambda x, w, *indices: metric(HEADS[head](x, w), *indices),
        *(normal(BATCH, POSITIONS, WIDTH), normal(VOCABULARY, WIDTH), TOKEN, ANSWERS, LAST),
        tolerance=2e-2 if head == "bfloat16" else 1e-5,
    )
    # A scatter along the positions needs all of them.
    assert products(after) <= most * WIDTH * (POSITIONS if head == "masked" else 1)


@pytest.mark.parametrize("read", READS)
@pytest.mark.sample(3)
def test_literals_may_be_traced(read):
    """As they are in an un-jitted harvest. Two that are equal, or `arange`, are then unknown."""
    metric, most = READS[read]
    args = normal(BATCH, POSITIONS, WIDTH), normal(WIDTH, VOCABULARY), TOKEN, ANSWERS, LAST
    staged = stage(lambda x, w, *at: metric(x @ w, *at), (), *map(jax.typeof, args))
    _, after = narrowed(lambda staged, *args: staged(*args), staged, *args)
    assert products(after) <= most * WIDTH * (2 * BATCH if "positions" in read else 2)


def test_more_rows_than_positions_need_one_position_each():
    """The length from which negative indices count is traced, and no row number is negative."""

    def f(x, w, last, length):
        rows = jnp.arange(12)
        return jax.nn.log_softmax((x @ w)[jnp.where(rows < 0, rows + length, rows), last])

    _, after = narrowed(f, normal(12, 5, 4), normal(4, 9), np.arange(12) % 7 - 1, 12)
    assert products(after) == 12 * 4 * 9


def gpt2_weights():
    def pair(*shape):
        return normal(LAYERS, *shape) / 3, normal(LAYERS, *shape[len(shape) > 1 :]) / 2

    layers = {
        "ln_1": pair(WIDTH),
        "ln_2": pair(WIDTH),
        "attn.c_attn": pair(WIDTH, 3, 2, WIDTH // 2),
        "attn.c_proj": pair(WIDTH, WIDTH),
        "mlp.c_fc": pair(WIDTH, 4 * WIDTH),
        "mlp.c_proj": pair(4 * WIDTH, WIDTH),
    }
    embeddings = {"tokens": normal(VOCABULARY, WIDTH), "positions": normal(20, WIDTH)}
    return {**embeddings, "layers": layers, "ln_f": (normal(WIDTH), normal(WIDTH))}


@pytest.mark.parametrize(
    ("read", "rows", "positions"),
    [
        ("static difference", BATCH, 1),
        ("traced token", BATCH, 1),
        ("traced position", BATCH, 1),
        ("one row", 1, 1),
        ("answers", BATCH, 1),
        ("last positions", BATCH, 1),
    ],
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_gpt2_runs_its_last_layer_only_where_it_is_read(read, rows, positions):
    gpt2 = pytest.importorskip("gpt2", exc_type=ImportError)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, POSITIONS), dtype=np.int32)
    _, after = narrowed(
        lambda params, tokens, *indices: READS[read][0](gpt2.forward(params, tokens), *indices),
        *(gpt2_weights(), tokens, TOKEN, ANSWERS, LAST),
        tolerance=1e-4,
    )
    mlp = 4 * WIDTH * WIDTH
    assert products(after, 4 * WIDTH) == rows * ((LAYERS - 1) * POSITIONS + positions) * mlp
    [loop] = [eqn for eqn, _ in equations(after) if eqn.primitive is lax.scan_p]
    assert loop.params["length"] == LAYERS - 1
    # The loop reads the stacked weights themselves, and no copy of their first rows.
    inputs = _jax.parts(after)[0].invars
    assert sum(var in inputs for var in loop.invars) >= 12


@pytest.mark.slow
@pytest.mark.parametrize("read", ["traced difference", "last positions"])
def test_an_unrolled_flax_model_runs_its_last_layer_only_where_it_is_read(read):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = (embed := nn.Embed(VOCABULARY, WIDTH))(tokens)
            for _ in range(2):
                x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
                x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.RMSNorm()(x))))
            return embed.attend(nn.LayerNorm()(x))

    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, POSITIONS), dtype=np.int32)
    types = jax.eval_shape(Model().init, jax.random.key(0), tokens)
    _, after = narrowed(
        lambda params, *at: READS[read][0](Model().apply(params, tokens), *at),
        *(jax.tree.map(lambda x: normal(*x.shape) / 2, types), TOKEN, ANSWERS, LAST),
        tolerance=1e-4,
    )
    assert products(after, 4 * WIDTH) == BATCH * (POSITIONS + 1) * 4 * WIDTH * WIDTH
