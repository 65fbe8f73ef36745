"""Models of many families, against PyTorch's own hooks and autograd."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
import torch
from torch_models import FAMILIES, close, shared, tensors

import jaxharvest as jh


def first(out):
    return out[0] if isinstance(out, tuple) else out


@contextlib.contextmanager
def hooked(model, name, edit):
    """Replaces a submodule's first result by `edit` of it."""

    def hook(module, args, out):
        return (edit(out[0]), *out[1:]) if isinstance(out, tuple) else edit(out)

    with model.get_submodule(name).register_forward_hook(hook):
        yield


def metric(logits):
    return (logits**2).mean()


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2", "bert", "t5", "vit"])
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
