"""Operations where JAX's habits differ from PyTorch's: values, dtypes and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import fails_at_run_time
from torch.nn import functional as fn
from torch_models import as_jax, close, floats, tensors

import jaxharvest as jh

pytestmark = pytest.mark.unoptimised
X = floats(2, 4, 3, 6)
X[0, 0, 0, :4] = 0, 0, 1, 1  # Kinks and ties.
X[1, 1, 1] = 0
INDEX = np.array([2, 0, 2])
attention = fn.scaled_dot_product_attention


def writing(write):
    """Writes to a copy, and returns that and a view of it from before the write."""

    def f(x, i):
        y = x.clone()
        early = y.transpose(1, 2)[1]
        write(y, i)
        return y, early

    return f


def without_gradient(x, i):
    y = x * 2
    with torch.no_grad():
        z = x.sin()
        y.mul_(3)
    return y + z * x + x.detach() * x.data


def reshaped_in_place(x, i):
    y = x.clone()
    y.unsqueeze_(0).transpose_(1, 2)
    return y, y.reshape(4, -1)


def matrices(x, i):
    a, linalg = x[..., :3] / 4 + 2 * torch.eye(3), torch.linalg
    solved = [linalg.solve(a, b) for b in (x, x[..., 0], x[0, 1, :, 0])]
    return (
        *(a.inverse(), linalg.inv(a), a.det() / 8, a.logdet(), *linalg.slogdet(-a)),
        *(*solved, linalg.solve(a, x.mT, left=False), linalg.svdvals(a)),
        *(linalg.cholesky(a), linalg.cholesky(a, upper=True), linalg.eigvalsh(a, "U")),
    )


CASES = {
    "matrices": matrices,
    "attention with groups": lambda x, i: attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    "causal attention": lambda x, i: attention(x[:, :, :2], x, x, is_causal=True, scale=0.3),
    "attention with blind rows": lambda x, i: attention(x, x, x, x[:, :1, :, :3] > 0.5),
    "attention with a bias": lambda x, i: attention(x, x, x, x[:, :1, :1, :3]),
    "write to a reshape": writing(lambda y, i: y.view(8, -1)[5:, ::2].mul_(3)),
    "write to a permutation": writing(
        lambda y, i: y.permute(3, 0, 1, 2)[1].add_(y[..., 0].clone())
    ),
    "write to a copy": writing(lambda y, i: y.transpose(0, 1).reshape(-1).zero_()),
    "write to a diagonal": writing(lambda y, i: y.diagonal(1, 2, 3).fill_(7)),
    "write to data": writing(lambda y, i: y.data[1].clamp_(min=0.5)),
    "write to rows": writing(lambda y, i: y[1].index_add_(1, i, y[0].clone(), alpha=2)),
    "write by a mask": writing(lambda y, i: y.__setitem__(y[..., 0] > 0, torch.arange(6.0))),
    "write by a number": writing(lambda y, i: y.__setitem__((..., i[0], slice(2)), 5.0)),
    "write with a cast": writing(lambda y, i: y[1, :, :, 0].copy_(i)),
    "reshape in place": reshaped_in_place,
    "no gradient": without_gradient,
    "traced numbers": lambda x, i: (x[i[1], None, :, i[0]], x[..., i[0], i], x[0, -i, 1:]),
    "a list of tensors": lambda x, i: torch.tensor([i[0], i[1] + 1]),
    "integer promotion": lambda x, i: (i / 2, i * 0.5, i.exp(), i**2, i + True, (i > 0).sum()),
    "half promotion": lambda x, i: (x.half()[0, 0, :, 0] + i, x.detach().bfloat16() * x.max()),
    "comparisons": lambda x, i: (i < 1.5, i.to(torch.uint8) - 1 > i.to(torch.int8), x == i[1]),
    "division": lambda x, i: (-i // 3, torch.div(-i, 3, rounding_mode="trunc"), -i % 3, x.fmod(1)),
    "kinks": lambda x, i: (x.abs(), x.clamp(0, 1), x.relu(), fn.leaky_relu(x), fn.hardtanh(x)),
    "ties": lambda x, i: (*x.max(-1), x.amax(-1), *x.sort(stable=True, descending=True)),
    "norms": lambda x, i: (x.norm(dim=-1), x.norm(1), x.std((0, 2)), *torch.var_mean(x, 1)),
    "normalisation": lambda x, i: (fn.group_norm(x, 2), fn.rms_norm(x, (3, 6)), x.log_softmax(1)),
    "activations": lambda x, i: (
        fn.gelu(x),
        fn.silu(x),
        fn.softplus(x, 2, 1),
        fn.elu(x),
        fn.glu(x),
    ),
    "smallest": lambda x, i: (*x[0, 1:].topk(2, 1, largest=False), x.argmin()),
    "embedding": lambda x, i: fn.embedding(i, x[0, 0], padding_idx=0),
    "bags": lambda x, i: [
        fn.embedding_bag(i, x[0, 1], torch.tensor([0, 0, 1]), mode=mode, padding_idx=padding)
        for mode, padding in [("sum", None), ("mean", 0), ("max", None)]
    ],
    "adaptive pooling": lambda x, i: (
        *fn.adaptive_max_pool2d(x, (2, 4), return_indices=True),
        fn.adaptive_max_pool3d(x, (3, 2, 5)),
        fn.adaptive_avg_pool3d(x, (3, 2, 5)),
    ),
    "scatters": lambda x, i: (
        x[0, 1].scatter_add(0, i[None], x[0, 2, :1, :3]),
        x[0, 1].scatter_reduce(1, i[:, None], x[0, 2, :, :1], "mean", include_self=False),
        x[0, 1].gather(1, i[None]),
    ),
    "pooling": lambda x, i: (
        fn.max_pool2d(x, 2, padding=1, ceil_mode=True),
        fn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        fn.avg_pool2d(x, 2),
        fn.avg_pool3d(x, 2, ceil_mode=True, divisor_override=3),
        fn.adaptive_avg_pool2d(x, (2, 4)),
    ),
    "resizing": lambda x, i: [fn.interpolate(x, (4, 5), mode=m) for m in ("nearest", "bilinear")],
    "padding": lambda x, i: (fn.pad(x, (-1, 2), value=3), fn.pad(x, (1, 2, 0, 1), "replicate")),
    "complex numbers": lambda x, i: torch.view_as_real(
        torch.view_as_complex(x.view(-1, 2)).conj() * torch.polar(x.exp(), x).view(-1)[::2]
    ),
    "loss": lambda x, i: fn.cross_entropy(x[0, 0], i, ignore_index=0, label_smoothing=0.1),
    "searches": lambda x, i: (torch.bucketize(x, torch.arange(2.0)), fn.one_hot(i, 4)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_dtypes_and_gradients(name):
    def f(x, i):
        out = CASES[name](x, i)
        return list(out) if isinstance(out, tuple | list) else [out]

    def total(results, sin):
        return sum(sin(y).sum() for y in results if "float32" in str(y.dtype)) + 0.0

    def run(x, i):
        results = as_jax(f)(x, i)
        return total(results, jnp.sin), results

    grad, ours = jax.jit(jax.grad(run, has_aux=True))(X, INDEX)
    theirs = f(x := tensors(X).requires_grad_(), tensors(INDEX))
    for found, expected in zip(ours, theirs, strict=True):
        assert f"torch.{found.dtype}" == str(expected.dtype).replace("int64", "int32")
        close(found, expected, 1e-5)
    close(grad, *torch.autograd.grad(total(theirs, torch.sin) + 0 * x.sum(), x))


@pytest.mark.parametrize("wrong", [3, -4])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x[i],
        lambda x, i: fn.embedding(i, x),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.index_copy(0, i, x[:2]),
    ],
)
def test_an_index_that_is_out_of_range_raises_or_gives_nan(f, wrong):
    x, index = X[0, 0], np.array([0, wrong])
    with pytest.raises(jh.HarvestError, match=f"out of range for a size of 3: {wrong}"):
        as_jax(f)(x, index)
    assert np.isnan(jax.jit(as_jax(f))(x, index)).any()
    with fails_at_run_time("out of range for a size of 3"):
        jax.block_until_ready(jax.jit(as_jax(f))(x.astype(int), index))
    with fails_at_run_time("out of range for a size of 3"):
        jax.block_until_ready(jax.jit(as_jax(lambda x, i: f(x, i).argmax()))(x, index))
    share = jax.jit(as_jax(lambda x, i: (f(x, i) > 0).float().mean()))
    assert np.isnan(share(x, index))
    assert np.isfinite(share(x, 0 * index))
