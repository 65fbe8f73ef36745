"""The docs' table of a Llama's values, against the same values caught in PyTorch."""

import collections
import contextlib
import functools
import pathlib
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers as hf
from torch_models import DECODER, IDS, PADDED, close, tensors

import jaxharvest as jh

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "coming-from-transformerlens.md"
TABLE = dict(re.findall(r"\| `[a-z.]*hook_(\w+)` \| `(.+?)` \|", PAGE.read_text()))
LAYERS = 3
# A submodule of each block, and whether the value is its input or its output.
INPUTS = {"resid_pre": "", "z": "self_attn.o_proj", "post": "mlp.down_proj"}
OUTPUTS = {"resid_post": "", "v": "self_attn.v_proj", "attn_out": "self_attn", "mlp_out": "mlp"}
NAMES = [*INPUTS, *OUTPUTS, "resid_mid", "rot_q", "rot_k", "attn_scores", "pattern"]


@functools.cache
def built(family, attention="eager"):
    torch.manual_seed(0)
    sizes = DECODER | dict(num_hidden_layers=LAYERS, attn_implementation=attention)
    window = dict(sliding_window=3) if family in ("Mistral", "Gemma2") else {}
    config = getattr(hf, f"{family}Config")(**sizes, **window)
    model = getattr(hf, f"{family}ForCausalLM")(config).eval()
    return model, *jh.interop.from_torch(model)


def in_torch(model, edit=lambda name, layer, x: x):
    """The logits and each layer's values, each of which is replaced by `edit` of it."""
    seen, source = collections.defaultdict(list), sys.modules[type(model).__module__]
    rotate, softmax = source.apply_rotary_pos_emb, torch.nn.functional.softmax

    def site(name, x):
        seen[name].append(x := edit(name, len(seen[name]), x).clone())
        return x

    def before(name, module, args):
        return site(name, args[0]), *args[1:]

    def after(name, module, args, out):
        return (site(name, out[0]), *out[1:]) if isinstance(out, tuple) else site(name, out)

    def between(module, args):  # In place, so that it reaches the skip connection too.
        args[0].copy_(site("resid_mid", args[0]))

    def rotated(*args):
        return tuple(map(site, ("rot_q", "rot_k"), rotate(*args)))

    def attended(scores, **options):
        return site("pattern", softmax(site("attn_scores", scores), **options))

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.object(source, "apply_rotary_pos_emb", rotated))
        enter(mock.patch.object(torch.nn.functional, "softmax", attended))
        for block in model.model.layers:
            for name, path in INPUTS.items():
                hook = functools.partial(before, name)
                enter(block.get_submodule(path).register_forward_pre_hook(hook))
            for name, path in OUTPUTS.items():
                hook = functools.partial(after, name)
                enter(block.get_submodule(path).register_forward_hook(hook))
            norm = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
            enter(norm.register_forward_pre_hook(between))
        return model(**tensors(PADDED)).logits, seen


def ablated(model, name, layer=1):
    """The logits, with the first element on the value's last axis zeroed in one layer."""

    def edit(own, i, x):
        return x.index_fill(-1, torch.tensor(0), 0) if (own, i) == (name, layer) else x

    return in_torch(model, edit)[0]


def tapped(apply, names, then=lambda logits: logits):
    return jh.tap(lambda w: then(apply(w, **PADDED).logits), {name: TABLE[name] for name in names})


def metric(logits):
    return (logits[:, -1] ** 2).mean()


def test_every_row_of_the_table_is_checked():
    assert sorted(TABLE) == sorted(NAMES)


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("Llama", "eager"),
        *(pytest.param(f, "eager", marks=pytest.mark.slow) for f in ("Mistral", "Qwen3", "Gemma2")),
        pytest.param("Llama", "sdpa", marks=pytest.mark.slow),
    ],
)
def test_values_gradients_and_ablations(family, attention):
    model, apply, weights = built(family, attention)
    logits, seen = in_torch(model)
    names = NAMES if attention == "eager" else NAMES[:-2]
    _, reaps, grads = jax.jit(jh.reap_grads(tapped(apply, names, metric)))(weights)

    @jax.jit
    def ablate(weights, chosen):
        def edit(name):
            return jh.at[1, ..., 0].map(lambda x: jnp.where(chosen == names.index(name), 0, x))

        return jh.plant(tapped(apply, names))({name: edit(name) for name in names}, weights)

    loss = metric(logits)
    for i, name in enumerate(names):
        # A masked score would make the tolerance huge.
        close(reaps[name].clip(-99), torch.stack(seen[name]).clip(-99))
        close(grads[name], torch.stack(torch.autograd.grad(loss, seen[name], retain_graph=True)))
        close(ablate(weights, i), changed := ablated(model, name))
        assert (changed - logits).abs().max() > 1e-3 * logits.abs().max(), name


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["resid_pre", "resid_mid", "rot_k", "pattern", "z"])
def test_sweeps_and_cuts(name):
    model, apply, weights = built("Llama")
    f, rows = tapped(apply, [name], metric), in_torch(model)[1][name]
    expected = torch.stack([metric(ablated(model, name, layer)) for layer in range(LAYERS)])
    value = jnp.asarray(torch.stack(rows).detach().numpy()).at[..., 0].set(0)

    @jax.jit
    def cut(weights):
        found, resume = jh.cut(f, name, step=1)(weights)
        return found, resume(value[1])

    close(jh.sweep(f, name, axes=0, value=value)(weights), expected)
    for ours, theirs in zip(cut(weights), (rows[1], expected[1]), strict=True):
        close(ours, theirs)


def test_a_keyword_that_holds_a_tuple_reaches_one_layer():
    model, apply, weights = built("Llama")
    seen = []

    def swap(module, args, kwargs):
        seen.extend(kwargs["position_embeddings"])
        return args, kwargs | {"position_embeddings": tuple(seen[::-1])}

    with model.model.layers[1].self_attn.register_forward_pre_hook(swap, with_kwargs=True):
        expected = model(torch.tensor(IDS)).logits
    site = "model/layers/1/self_attn:position_embeddings"
    run = jh.harvest(jh.tap(lambda w: apply(w, IDS).logits, [site, "model/layers/0:arg5"]))
    logits, reaps = jax.jit(functools.partial(run, {site: lambda rope: rope[::-1]}))(weights)
    close(logits, expected)
    for ours, theirs in zip(reaps["model/layers/0:arg5"], seen, strict=True):
        close(ours, theirs)


class Block(torch.nn.Module):
    """`edit(name, x)` gets each of `IN_BLOCK`'s values."""

    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(2, 2)

    def forward(self, h, table, *, gain, edit=lambda name, x: x):
        h, table, gain = edit("in", h), edit("table", table), edit("gain", gain)
        h = h + self.inner(h)
        return edit("add", h + edit("inner", self.inner(h * table))) * gain


IN_BLOCK = {"in": ":in", "table": ":arg1", "gain": ":gain", "inner": "/inner#1", "add": ":add#1"}


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, h, **options):
        return self.block(h, h, gain=h, **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", IN_BLOCK)
def test_a_module_that_is_scanned_over_stacked_weights(name):
    torch.manual_seed(0)
    steps, start = [Step() for _ in range(LAYERS)], torch.tensor([0.9, -0.7], requires_grad=True)
    applies, weights = zip(*map(jh.interop.from_torch, steps), strict=True)
    stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *weights)

    def by_hand(zeroed=None):
        h, rows = start, []

        def edit(own, x):
            if own == name:
                rows.append(x := x * (len(rows) != zeroed))
            return x

        for step in steps:
            h = step(h, edit=edit)
        return h.sum(), rows

    def scanned(h):
        return jax.lax.scan(lambda h, w: (applies[0](w, h), None), h, stacked)[0].sum()

    f, h = jh.tap(scanned, {name: "block" + IN_BLOCK[name]}), jnp.asarray(start.tolist())
    (loss, rows), zeroed = by_hand(), torch.stack([by_hand(i)[0] for i in range(LAYERS)])
    _, reaps, grads = jh.reap_grads(f)(h)
    close(reaps[name], torch.stack(rows))
    close(grads[name], torch.stack(torch.autograd.grad(loss, rows)))
    close(jh.plant(f)({name: jh.at[1].set(0.0)}, h), zeroed[1])
    close(jh.sweep(f, name, axes=0)(h), zeroed)
    close(jh.cut(f, name, step=1)(h)[1](0.0), zeroed[1])


class Count(torch.nn.Module):
    def forward(self, x):
        return torch.where(torch.arange(len(x)) > 0, 1, 0).sum()


class Head(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x, count):
        return self.read(x, count + 0)


class Counted(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.count, self.head, self.tail = Count(), Head(read), Head(torch.mul)

    def forward(self, x):
        return self.tail(self.head(x, count := self.count(x)), count)


READS = {
    "item": lambda x, n: x * n.item(),
    "tolist": lambda x, n: x * n.tolist(),
    "if": lambda x, n: 2 * x if n > 1 else x,
}


@pytest.mark.parametrize("read", READS)
def test_a_plant_that_python_would_miss_is_refused(read):
    apply, weights = jh.interop.from_torch(Counted(READS[read]))
    missed = ["count", "count/aten::arange", "count:select_n", "head:count", "head:add#0"]
    f, x = (
        jh.tap(functools.partial(apply, weights), [*missed, "tail:count", "head:in"]),
        jnp.ones(3),
    )
    assert jh.reap(f)(x)["head:count"] == 2
    assert jh.reap(jh.tap(apply, "**/aten::*"))(weights, x)["count/aten::sum"] == 2
    assert jh.plant(f)({"tail:count": 5, "head:in": 3.0}, x).tolist() == [30] * 3
    for site in missed:
        with pytest.raises(jh.HarvestError, match=f"{site}.*Python reads a tensor"):
            jh.plant(f)({site: 0}, x)


def test_so_is_one_at_a_closed_over_array_that_python_reads():
    class Size(torch.nn.Module):
        def forward(self, x):
            return torch.ones(1) * x.tolist()[0]

    apply, weights = jh.interop.from_torch(torch.nn.Sequential(Size()))
    f = jh.tap(functools.partial(apply, weights, jnp.array([3.0])), "0:in")
    assert jh.reap(f)()["0:in"] == 3
    with pytest.raises(jh.HarvestError, match=r"0:in.*Python reads a tensor"):
        jh.plant(f)({"0:in": 0.0})
