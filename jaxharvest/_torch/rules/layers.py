"""Matrix products, attention, convolution and pooling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from ..arrays import RefusedError
from ..tensors import TensorLayout
from .table import LAYOUTS, aten, rewrite, rule

# PyTorch would merge the batch axes of these, which hides them from sites and from shardings.
rule(aten.matmul, aten.dot, aten.mv)(lambda out, x, y: x @ y)
rule(aten.einsum)(lambda out, equation, operands, **_: jnp.einsum(equation, *operands))


@rule(aten.linear)
def _linear(out: TensorLayout, x: Any, weight: Any, bias: Any) -> Any:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + bias


@rule(aten.addmm)
def _addmm(out: TensorLayout, bias: Any, x: Any, y: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@rule(aten.scaled_dot_product_attention)
def _attention(
    out: TensorLayout,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -jnp.inf)
    if mask is None:
        return jax.nn.softmax(scores) @ v
    scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    is_blind = (scores == -jnp.inf).all(-1, keepdims=True)  # Such a row gives zeros, and not NaN.
    return jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, scores))) @ v


@rewrite(aten.scaled_dot_product_attention)
def _attention_with_dropout(*args: Any, **kwargs: Any) -> Any:
    if len(args) < 5 or not args[4]:
        return NotImplemented
    q, k, v, mask, *rest = args
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    return aten._scaled_dot_product_attention_math(q, k, v, mask, *rest, **kwargs)[0]


# `nn.TransformerEncoder` asks this before it packs a padded batch for its fused kernel.
rewrite(aten._nested_tensor_from_mask_left_aligned)(lambda x, mask: False)


@rule(aten._grouped_mm)
def _grouped_product(out: TensorLayout, x: Any, weights: Any, ends: Any, bias: Any, _: Any) -> Any:
    """Multiplies each group of rows by its own matrix, as a mixture of experts does.

    The groups are cut into tiles of one size, so this costs at most about twice the ideal.
    `lax.ragged_dot` cannot be vmapped over the rows alone, as a sweep needs.
    """
    if (x.ndim, weights.ndim) != (2, 3) or bias is not None:
        raise RefusedError("`grouped_mm` is translated only for groups of rows, without a bias.")
    rows, groups = len(x), len(weights)
    size = -(-rows // groups)
    sizes = jnp.diff(ends, prepend=0)
    tiles = -(-sizes // size)
    shifts = (tiles.cumsum() - tiles) * size - (ends - sizes)  # From a row to its place in a tile.
    tile, row = jnp.arange(min(rows, rows // size + groups)), jnp.arange(rows)
    owner = (tile[:, None] >= tiles.cumsum()[:-1]).sum(1)
    sources = (tile * size - shifts[owner])[:, None] + jnp.arange(size)
    products = jnp.take(x, sources, 0, mode="clip") @ weights[owner]
    places = row + shifts[(row[:, None] >= ends[:-1]).sum(1)]
    return jnp.take(products.reshape(-1, out.shape[1]), places, 0, mode="clip")


LAYOUTS[aten._grouped_mm.default] = lambda x, w, *_: x.new_empty(len(x), w.shape[-1])


def _per_axis(rank: int, *options: Any) -> list[tuple[int, ...]]:
    """PyTorch lets one number stand for all axes."""
    return [tuple(np.broadcast_to(option, rank).tolist()) for option in options]


@rule(aten.convolution)
def _convolution(out: TensorLayout, x: Any, kernel: Any, bias: Any, *options: Any) -> Any:
    stride, low, gaps, is_transposed, extra, groups = options
    rank = kernel.ndim - 2
    stride, low, gaps, extra = _per_axis(rank, stride, low, gaps, extra)
    edges, spread = [(p, p) for p in low], None
    if is_transposed:  # The same as a convolution of the spread-out input with the mirrored kernel.
        window = kernel.shape[2:]
        kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(kernel.reshape(-1, *kernel.shape[2:]), tuple(range(2, rank + 2)))
        margins = (g * (w - 1) - p for g, w, p in zip(gaps, window, low, strict=True))
        edges = [(m, m + e) for m, e in zip(margins, extra, strict=True)]
        stride, spread = (1,) * rank, stride
    y = lax.conv_general_dilated(x, kernel, stride, edges, spread, gaps, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _pool(out: TensorLayout, x: Any, start: Any, combine: Any, *options: Any) -> Any:
    """Reduces as many windows as PyTorch has, which with `ceil_mode` may pass the padding."""
    window, stride, low, gaps = options
    ones = (1,) * (x.ndim - (rank := len(window)))
    axes = zip(x.shape[-rank:], out.shape[-rank:], window, stride, low, gaps, strict=True)
    edges = [(p, max((m - 1) * s + (w - 1) * g + 1 - n - p, 0)) for n, m, w, s, p, g in axes]
    edges = [(0, 0)] * len(ones) + edges
    return lax.reduce_window(
        x, start, combine, ones + window, ones + stride, edges, window_dilation=ones + gaps
    )


def _max_pool(rank: int, out: TensorLayout, x: Any, window: Any, stride: Any, *options: Any) -> Any:
    least = -jnp.inf if out.dtype.is_floating_point else x.dtype.type(jnp.iinfo(x.dtype).min)
    return _pool(out, x, least, lax.max, *_per_axis(rank, window, stride or window, *options[:2]))


def _average_pool(
    rank: int, out: TensorLayout, x: Any, window: Any, stride: Any, *options: Any
) -> Any:
    low, _, counts_padding, divisor = options
    window, stride, low, gaps = _per_axis(rank, window, stride or window, low, 1)
    total = _pool(out, x, x.dtype.type(0), lax.add, window, stride, low, gaps)
    if divisor is None:
        divisor = np.ones((), int)
        for n, m, w, s, p in zip(
            x.shape[-rank:], out.shape[-rank:], window, stride, low, strict=True
        ):
            starts, margin = np.arange(m) * s - p, p * counts_padding
            sizes = np.minimum(starts + w, n + margin) - np.maximum(starts, -margin)
            divisor = divisor[..., None] * sizes
    return total / np.asarray(divisor, np.float32)


def _adaptive_windows(size: int, count: int) -> list[tuple[int, int]]:
    return [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(out: TensorLayout, x: Any, counts: Any) -> Any:
    rank, places = len(counts), np.zeros((), int)
    for axis, (size, count) in enumerate(zip(x.shape[-rank:], counts, strict=True)):
        starts, ends = np.array(_adaptive_windows(size, count)).T[..., None]
        own = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)  # Repeats the last.
        others = [i for i in range(2 * rank) if i % rank != axis]
        places = places * size + np.expand_dims(own, others)
    places = places.reshape(*counts, -1)  # Of the elements of each window, in the flat image.
    windows = x.reshape(*x.shape[:-rank], -1)[..., places]
    best = windows.argmax(-1, keepdims=True)
    pair = windows, jnp.broadcast_to(places, windows.shape)
    return [jnp.take_along_axis(y, best, -1)[..., 0] for y in pair]


@rule(aten._adaptive_avg_pool3d)
def _adaptive_average_pool(out: TensorLayout, x: Any, _: Any) -> Any:
    for axis in range(x.ndim - 3, x.ndim):
        windows = _adaptive_windows(x.shape[axis], out.shape[axis])
        x = jnp.stack([lax.slice_in_dim(x, *w, axis=axis).mean(axis) for w in windows], axis)
    return x


for _rank in (1, 2, 3):
    rule(getattr(aten, f"max_pool{_rank}d"))(functools.partial(_max_pool, _rank))
for _rank in (2, 3):
    rule(getattr(aten, f"avg_pool{_rank}d"))(functools.partial(_average_pool, _rank))
