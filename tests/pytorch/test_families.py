"""Models of many families, against PyTorch's own hooks and autograd."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from torch_models import FAMILIES, IDS, build, close, hooked, shared, tensors

import jaxharvest as jh

pytestmark = pytest.mark.unoptimised


def metric(logits):
    return (logits**2).mean()


@pytest.mark.parametrize("name", FAMILIES)
def test_values_ablations_and_gradients_match_hooks(name):
    model, (_, _, inputs, middle) = shared(name), FAMILIES[name]
    apply, weights = jh.interop.from_torch(model)
    tapped = jh.tap(lambda w: apply(w, **inputs).logits, site := middle.replace(".", "/"))

    @jax.jit
    def experiment(w):
        def loss(w):
            return metric(tapped(w))

        logits, reaps = jh.call_and_reap(tapped)(w)
        ablated = jh.plant(tapped)({site: jh.at[..., :2].set(0)}, w)
        return logits, reaps, ablated, jh.reap_grads(loss)(w)[2], jax.grad(loss, allow_int=True)(w)

    logits, reaps, ablated, site_grads, grads = experiment(weights)

    seen = []
    with hooked(model, middle, lambda h: seen.append(h) or h.clone()):
        expected = model(**tensors(inputs)).logits
    close(logits, expected)
    close(reaps[site], seen[0])

    parameters = {key: p for key, p in model.named_parameters() if p.requires_grad}
    wanted = [seen[0], *parameters.values()]
    at_site, *theirs = torch.autograd.grad(metric(expected), wanted, materialize_grads=True)
    close(site_grads[site], at_site)
    ours = jnp.concatenate([grads[key].ravel() for key in parameters])
    close(ours, torch.cat([grad.ravel() for grad in theirs]))

    with hooked(model, middle, lambda h: h * (torch.arange(h.shape[-1]) >= 2)):
        close(ablated, changed := model(**tensors(inputs)).logits)
    assert not torch.allclose(changed, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "mixtral", "resnet"])
def test_bfloat16_is_as_near_to_float32_as_in_pytorch(name):
    model, inputs = build(name).bfloat16(), FAMILIES[name].inputs
    halves = {k: x.bfloat16() if x.is_floating_point() else x for k, x in tensors(inputs).items()}
    apply, weights = jh.interop.from_torch(model)
    ours = jax.jit(lambda w: apply(w, **halves).logits)(weights)
    theirs = model(**halves).logits
    assert str(ours.dtype) == str(theirs.dtype).removeprefix("torch.") == "bfloat16"
    close(ours, theirs, 0.04)


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_implementation_of_experts_can_be_vmapped_and_exported(experts):
    model = build("mixtral", experts_implementation=experts)
    apply, weights = jh.interop.from_torch(model)
    each = jax.jit(jax.vmap(lambda w, ids: apply(w, ids[None]).logits[0], (None, 0)))
    close(jax.export.export(each)(weights, IDS).call(weights, IDS), model(tensors(IDS)).logits)
    assert model.config._experts_implementation == experts


def test_outputs_keep_their_class_and_all_their_fields():
    model, options = shared("llama"), dict(output_attentions=True, output_hidden_states=True)
    labels = np.where(IDS > 10, IDS, -100)
    theirs = model(tensors(IDS), labels=tensors(labels), **options)  # This leaves hooks on it.
    apply, weights = jh.interop.from_torch(model)
    ours = jax.jit(lambda w, ids, y: apply(w, ids, labels=y, **options))(weights, IDS, labels)
    assert len(ours.hidden_states) == len(theirs.hidden_states)
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    close(ours[0], theirs.loss)
    close(ours.attentions[1], theirs.attentions[1])
    close(ours["hidden_states"][2], theirs.hidden_states[2])


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    ("name", "keyword"), [("mistral", "input_ids"), ("t5", "decoder_input_ids")]
)
def test_a_cache_leaves_jit_and_goes_back_in(name, keyword):
    model, inputs = shared(name), dict(input_ids=IDS)
    apply, weights = jh.interop.from_torch(model)
    cache = jax.jit(apply)(weights, **inputs | {keyword: IDS[:, :5]}).past_key_values
    expected = model(**tensors(inputs | {keyword: IDS})).logits[:, 5:]
    for _ in range(2):  # The call leaves its argument as it was.
        out = jax.jit(apply)(weights, **inputs | {keyword: IDS[:, 5:]}, past_key_values=cache)
        close(out.logits, expected)


def static(model):
    return hf.StaticCache(model.config, 6)


def unwindowed(model):
    return hf.Cache([hf.StaticLayer(6) for _ in range(model.config.num_hidden_layers)])


@pytest.mark.parametrize(
    ("name", "changes", "new_cache"),
    [
        ("llama", {}, static),
        ("mistral", dict(sliding_window=8), static),
        ("mistral", {}, unwindowed),
    ],
)
def test_a_static_cache_is_a_carry_and_gives_nan_when_it_is_full(name, changes, new_cache):
    model = build(name, **changes)
    apply, weights = jh.interop.from_torch(model)

    @jax.jit
    def logits(w, cache, ids):
        def step(cache, token):
            out = apply(w, token[:, None], cache=cache)
            return out.cache, out.logits[:, 0]

        cache = apply(w, ids[:, :2], cache=cache).cache
        return jax.lax.scan(step, cache, ids[:, 2:].T)[1].swapaxes(0, 1)

    found = logits(weights, new_cache(model), np.pad(IDS, [(0, 0), (0, 1)]))
    close(found[:, :-1], model(tensors(IDS)).logits[:, 2:])
    assert np.isnan(found[:, -1]).all()


@pytest.mark.slow
def test_the_real_smollm2():
    name, site = "HuggingFaceTB/SmolLM2-135M-Instruct", "model/layers/20/mlp"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = hf.AutoTokenizer.from_pretrained(name)(
        ["The capital of France is"], return_tensors="pt"
    )
    apply, weights = jh.interop.from_torch(model)
    tapped = jh.tap(lambda w: apply(w, **batch).logits, site)
    scaled = jax.jit(lambda w, factor: jh.plant(tapped)({site: lambda h: factor * h}, w))
    for factor in (1.0, 0.0):
        with torch.no_grad(), hooked(model, site.replace("/", "."), lambda h, k=factor: k * h):
            close(scaled(weights, factor), model(**batch).logits)
