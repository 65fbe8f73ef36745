"""The names of a Llama's values, and each kind of experiment on it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from torch_models import IDS, build, close, hooked, shared, tensors

import jaxharvest as jh

pytestmark = pytest.mark.unoptimised
MODEL = shared("llama")
APPLY, WEIGHTS = jh.interop.from_torch(MODEL)


def logits(w, ids):
    return APPLY(w, ids).logits


def results(name, model=MODEL):
    seen = []
    with hooked(model, name, lambda h: seen.append(h) or h):
        model(tensors(IDS))
    return seen[0]


def test_the_default_sites_are_the_modules_that_run_at_the_models_own_lines():
    sites = jh.sites(jh.tap(APPLY))(WEIGHTS, IDS)
    modules = {name.replace(".", "/") for name, _ in MODEL.named_modules()}
    assert set(sites) == modules - {"", "model/layers"}
    assert set(re.findall(r"(\w+)\.py:\d+", str(sites))) == {"modeling_llama", "activations"}


def test_the_attention_pattern_and_the_rotated_keys_have_one_name_each():
    names = {"pattern": "**/self_attn/aten::_softmax", "sums": "model/layers/1/self_attn:add"}
    reaps = jax.jit(jh.reap(jh.tap(logits, names, split=True)))(WEIGHTS, IDS)
    out = MODEL(tensors(IDS), output_attentions=True)
    close(reaps["pattern/0"], torch.stack(out.attentions))
    close(reaps["sums/1"][0], out.cache.layers[1].keys)


def test_fused_attention_says_how_to_get_the_pattern():
    apply, weights = jh.interop.from_torch(build("llama", attn_implementation="sdpa"))
    with pytest.raises(jh.HarvestError, match='attn_implementation="eager"'):
        jh.sites(jh.tap(apply, "**/self_attn/aten::_softmax"))(weights, IDS)


def test_a_plant_at_an_input_is_a_pre_hook():
    site, layer = "model/layers/1/self_attn/o_proj:in", MODEL.model.layers[1].self_attn.o_proj
    with layer.register_forward_pre_hook(lambda _, args: args[0] * 3):
        expected = MODEL(tensors(IDS)).logits
    planted = jh.plant(jh.tap(logits, site))
    close(jax.jit(lambda w: planted({site: lambda h: h * 3}, w, IDS))(WEIGHTS), expected)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_sweep(name):
    model = shared(name)
    apply, weights = jh.interop.from_torch(model)
    metric = jh.tap(lambda w, ids: apply(w, ids).logits[:, -1, 7].sum(), {"h": "**/0/self_attn"})
    expected = []
    for position in range(6):
        keep = (torch.arange(6) != position)[:, None]
        with hooked(model, "model.layers.0.self_attn", keep.mul):
            expected.append(model(tensors(IDS)).logits[:, -1, 7].sum())
    close(jh.sweep(metric, "h", axes=2)(weights, tensors(IDS)), torch.stack(expected))


def test_cut():
    value, resume = jax.jit(jh.cut(jh.tap(APPLY, "model/layers/0"), "model/layers/0"))(WEIGHTS, IDS)
    close(value, results("model.layers.0"))
    with hooked(MODEL, "model.layers.0", torch.sin):
        close(resume(jnp.sin(value)).logits, MODEL(tensors(IDS)).logits)


def test_collect(tmp_path):
    tapped = jh.tap(lambda ids: logits(WEIGHTS, ids), "model/layers/0/mlp")
    store = jh.collect(tapped, [IDS[:1], IDS[1:]], tmp_path)
    found = jnp.concatenate([store[i]["model/layers/0/mlp"] for i in range(2)])
    close(found, results("model.layers.0.mlp"))


def test_first_nan_names_the_module_and_the_users_line():
    name = "model.layers.0.mlp.down_proj.weight"
    report = jh.first_nan(jax.jit(logits))({**WEIGHTS, name: WEIGHTS[name] / 0}, IDS)
    assert report.primitive == "dot_general"
    assert report.scope.startswith("model/layers/0/mlp/down_proj")
    assert report.source == f"{__file__}:{logits.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    weights = {
        name: jax.device_put(x, NamedSharding(mesh, PartitionSpec("x" if x.ndim > 1 else None)))
        for name, x in WEIGHTS.items()
    }
    tapped = jh.tap(logits, site := "model/layers/1/mlp")
    out, reaps = jax.jit(jh.call_and_reap(tapped))(weights, IDS)
    close(out, MODEL(tensors(IDS)).logits)
    close(reaps[site], results("model.layers.1.mlp"))
    with hooked(MODEL, "model.layers.1.mlp", torch.zeros_like):
        close(jax.jit(jh.plant(tapped))({site: 0.0}, weights, IDS), MODEL(tensors(IDS)).logits)
    assert len(out.devices()) == 4


def test_tied_weights_are_stored_once_and_stay_tied_under_an_edit():
    name, model = "model.embed_tokens.weight", build("llama")
    model.lm_head.weight.data *= 2
    close(jax.jit(logits)({**WEIGHTS, name: 2 * WEIGHTS[name]}, IDS), model(tensors(IDS)).logits)
    with pytest.raises(jh.HarvestError, match=r"no weight 'lm_head\.weight'\. Tied weights"):
        logits({**WEIGHTS, "lm_head.weight": WEIGHTS[name]}, IDS)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, torch.tensor, jnp.asarray])
def test_ids_in_any_form(form):
    batch = dict(input_ids=form(IDS), attention_mask=form(np.ones_like(IDS)))
    tapped = jh.tap(APPLY, "model/embed_tokens")
    reaps = jax.jit(lambda w: jh.reap(tapped)(w, **batch))(WEIGHTS)
    close(reaps["model/embed_tokens"], MODEL.model.embed_tokens(tensors(IDS)))
