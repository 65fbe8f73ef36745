"""Python numbers and flags that `jit` has traced take their own branch, or are refused."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch_models import IDS, Calling, as_jax, close, floats, shared, tensors

import jaxharvest as jh
from jaxharvest.interop import from_torch

pytestmark = pytest.mark.unoptimised
X = floats(4, 3)


def with_option(f):
    inner = Calling(lambda _, x, n: f(x, n))
    return from_torch(Calling(lambda self, x, n: self.inner(x, n), inner=inner))


@pytest.mark.parametrize(
    ("f", "n"),
    [
        (lambda x, n: n * x + x / n - (1 - n) * x.abs() ** n + torch.mul(x, -n), 0.5),
        (lambda x, n: x.clone().mul_(n**2).masked_fill(x > n, n), 0.5),
        (lambda x, n: x.half().sum() * n, 0.5),
        (lambda x, n: x * n if isinstance(n, float) else -x, 0.5),
        (lambda x, n: -x if torch.is_tensor(n) or hasattr(n, "shape") else x * (n / 4), 2),
        (lambda x, n: x[:, n - 1] + x[n].sum() if isinstance(n, int) else x, 2),
    ],
)
def test_arithmetic_and_tests_of_the_type(f, n):
    apply, weights = with_option(f)
    found, expected = jax.jit(apply)(weights, X, n=n), f(tensors(X), n)
    close(found, expected, 1e-3 if expected.dtype == torch.half else 1e-5)
    assert f"torch.{found.dtype}" == str(expected.dtype)


def test_a_number_has_a_gradient_and_is_no_layers_input():
    inner = Calling(lambda _, n, x: (n * x).sum())
    apply, weights = from_torch(Calling(lambda self, x, n: self.inner(n, x), inner=inner))
    close(jax.grad(apply, 2)(weights, X, 0.5), tensors(X).sum())
    close(jax.jit(jh.reap(jh.tap(apply, "inner:in")))(weights, X, 0.5)["inner:in"], tensors(X))
    with pytest.raises(jh.HarvestError, match="'arg0'"):
        jax.jit(jh.reap(jh.tap(apply, "inner:arg0")))(weights, X, 0.5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x if n else -x,
        lambda x, n: x if n == 2 else -x,
        lambda x, n: x if type(n) is int else -x,
        lambda x, n: x if type(n) is type(x.ndim) else -x,
        lambda x, n: x[-n:],
        lambda x, n: x.view(n, -1),
        lambda x, n: x.topk(n).values,
        lambda x, n: torch.zeros(n),
        lambda x, n: torch.stack([x] * n),
        lambda x, n: x * {2: 1.0}.get(n, 0.0),
        lambda x, n: x * len(range(n)),
    ],
)
def test_what_needs_the_value_is_refused(f):
    apply, weights = with_option(f)
    with pytest.raises(jh.HarvestError, match=r"argument 'n' is a Python int.*static_argnames='n'"):
        jax.jit(apply)(weights, X, n=2)
    close(jax.jit(apply, static_argnames="n")(weights, X, n=2), f(tensors(X), 2))


def test_a_tensor_without_axes_needs_a_dtype():
    f = jax.jit(as_jax(lambda t: t.sin()))
    with pytest.raises(jh.HarvestError, match=r"has no `sin`.*static_argnums=1.*jnp\.float32"):
        f(1.0)
    close(f(jnp.float32(1)), torch.tensor(1.0).sin())


def test_a_boolean_is_a_tensor_where_the_signature_says_so():
    class Choose(nn.Module):
        def forward(self, x, keep: torch.Tensor):
            return torch.where(keep, x, -x)

    apply, weights = from_torch(Choose())
    close(jax.jit(apply)(weights, X, False), -tensors(X))


@pytest.mark.parametrize(
    ("name", "value"), [("logits_to_keep", 1), ("output_hidden_states", True), ("use_cache", False)]
)
def test_hugging_faces_options(name, value):
    apply, weights = from_torch(shared("gpt2"))
    with pytest.raises(jh.HarvestError, match=f"argument '{name}'.*static_argnames='{name}'"):
        jax.jit(apply)(weights, IDS, **{name: value})


def test_a_symbolic_shape_is_refused_and_vmap_takes_one():
    apply, weights = from_torch(module := nn.Linear(3, 2))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), jnp.float32)
    with pytest.raises(jh.HarvestError, match=r"symbolic shape \(b, 3\).*jax\.vmap"):
        jax.eval_shape(apply, weights, batch)
    exported = jax.export.export(jax.jit(jax.vmap(apply, (None, 0))))(weights, batch)
    close(exported.call(weights, X), module(tensors(X)))
