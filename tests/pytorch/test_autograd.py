"""What a module tells autograd is followed, or its derivative is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import IDS, Calling, as_jax, close, floats, hooked, tensors

import jaxharvest as jh
from jaxharvest.interop import from_torch

pytestmark = pytest.mark.unoptimised
X = floats(5, 3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.scale, context.mask = scale, x > 0
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -context.scale * grad * context.mask, None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, shift):
        context.mark_dirty(x)
        return x.add_(shift).round_()

    @staticmethod
    def backward(context, grad):
        return grad, 2 * grad


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x * x).exp(), x.argmax()

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.save_for_backward(*inputs, outputs[0])

    @staticmethod
    def backward(context, grad, _):
        x, y = context.saved_tensors
        return 3 * grad * x * y


reverse = Reversed.apply


@pytest.mark.parametrize(
    "f",
    [
        lambda x: reverse(x, 0.5),
        lambda x: Rounded.apply(y := 3 * x, x[0]) + y,
        lambda x: Exp.apply(x / 2)[0],
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_function_runs_its_own_backward(f):
    x = tensors(X).requires_grad_()
    (y := f(x)).sin().sum().backward()
    close(jax.jit(as_jax(f))(X), y)
    close(jax.grad(lambda x: jnp.sin(jax.jit(as_jax(f))(x)).sum())(X), x.grad)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_second_derivatives_and_traced_numbers():
    def f(x, scale):
        return Exp.apply(x / 2)[0].sum() + reverse(x, scale).sin().sum()

    x = tensors(X).requires_grad_()
    (first,) = torch.autograd.grad(f(x, 0.5), x, create_graph=True)
    second = jax.grad(lambda x, scale: (jax.grad(as_jax(f))(x, scale) ** 2).sum())
    close(jax.jit(second)(X, 0.5), torch.autograd.grad((first**2).sum(), x)[0])


def test_a_backward_that_cannot_run_is_named():
    class Clipped(Reversed):
        @staticmethod
        def backward(context, grad):
            return grad if grad.norm() < 1 else 0 * grad, None

    with pytest.raises(jh.HarvestError, match=r"`Clipped\.backward` in JAX, at .*test_autograd"):
        jax.jit(jax.grad(as_jax(lambda x: Clipped.apply(x, 1).sum())))(X)


def test_bloom_has_gradients():
    model = hf.BloomForCausalLM(hf.BloomConfig(vocab_size=40, hidden_size=8, n_layer=1, n_head=2))
    apply, weights = from_torch(model.eval())
    site, seen = "transformer/h/0/mlp/dense_h_to_4h", []
    tapped = jh.tap(lambda w: (apply(w, IDS).logits ** 2).sum())
    with hooked(model, site.replace("/", "."), lambda h: seen.append(h) or h):
        (expected,) = torch.autograd.grad((model(tensors(IDS)).logits ** 2).sum(), seen)
    close(jax.jit(jh.reap_grads(tapped))(weights)[2][site], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: nn.Linear(3, 3), "`register_hook`"), (nn.Tanh, "`requires_grad` the module reads")],
)
@pytest.mark.parametrize("is_used_before", [False, True])
def test_a_guarded_hook_is_not_dropped(make, message, is_used_before):
    def forward(self, x):
        early = (y := self.inner(x)).sum()
        if y.requires_grad:
            y.register_hook(torch.neg)
        return early if is_used_before else y.sum()

    apply, weights = from_torch(module := Calling(forward, inner=make()))
    close(apply(weights, X), module(tensors(X)))
    for f in (apply, jax.jit(apply)):
        with pytest.raises(jh.HarvestError, match=rf"{message}, at .*test_autograd\.py"):
            jax.grad(f, 1)(weights, X)


def test_requires_grad_and_retain_grad():
    def forward(self, x):
        (y := self.inner(x)).retain_grad()
        asked = y, y.detach(), torch.ones_like(y), y > 0, *self.parameters()
        return y.sum() * sum(2**i * t.requires_grad for i, t in enumerate(asked))

    module = Calling(forward, inner=nn.Linear(3, 2))
    module.inner.bias.requires_grad_(False)
    apply, weights = from_torch(module)
    (expected,) = torch.autograd.grad(module(x := tensors(X).requires_grad_()), x)
    close(jax.grad(apply, 1)(weights, X), expected)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_bad_index_in_a_custom_function_survives_an_argmax(in_backward):
    class Best(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, index):
            ctx.save_for_backward(x, index)
            return x.sum() if in_backward else x[index].argmax().float()

        @staticmethod
        def backward(ctx, grad):
            x, index = ctx.saved_tensors
            return grad * x[index].argmax() * torch.ones_like(x), None

    f = as_jax(Best.apply)
    run, x = jax.jit(jax.grad(f) if in_backward else f), jnp.arange(3.0)
    np.testing.assert_array_equal(run(x, jnp.array([0, 2])), 1)
    assert np.isnan(run(x, jnp.array([0, 7]))).all()
