"""Operations that make tensors, or move their elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from ..arrays import RefusedError, jax_dtype
from ..tensors import TensorLayout
from .table import aten, rewrite, rule


def _full(out: TensorLayout, value: Any) -> Any:
    return jnp.full(out.shape, value, jax_dtype(out.dtype))


_EMPTY = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided
rule(*_EMPTY, aten.empty_permuted)(lambda out, *_, **__: _full(out, 0))
rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)(lambda out, *_, **__: _full(out, 0))
rule(aten.ones, aten.ones_like, aten.new_ones)(lambda out, *_, **__: _full(out, 1))
rule(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)(
    lambda out, *args, **_: _full(out, args[-1])
)
rule(aten.clone, aten.alias, aten._to_copy, aten.lift_fresh_copy)(lambda out, x, **_: x)
rule(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)(
    lambda out, x, *_: x.reshape(out.shape)
)
rule(aten.detach)(lambda out, x: lax.stop_gradient(x))
rule(aten.copy)(lambda out, x, y, _: jnp.broadcast_to(y, out.shape))
rule(aten.stack)(lambda out, xs, dim: jnp.stack(xs, dim))
rule(aten.tril)(lambda out, x, k: jnp.tril(x, k))
rule(aten.triu)(lambda out, x, k: jnp.triu(x, k))
rule(aten.unbind)(lambda out, x, dim: jnp.unstack(x, axis=dim))
rule(aten.masked_fill)(lambda out, x, mask, value: jnp.where(mask, value, x))


@rule(aten.view.dtype)
def _bitcast(out: TensorLayout, x: Any, dtype: torch.dtype) -> Any:
    return x.view(jax_dtype(dtype))


@rule(aten.arange)
def _arange(out: TensorLayout, *args: Any, **options: Any) -> Any:
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if not all(isinstance(x, int) for x in args):  # PyTorch computes these in float64.
        return start + step * np.arange(out.shape[0])
    steps = jnp.arange(out.shape[0])
    steps = steps if step == 1 else steps * step
    return steps + start if start else steps


@rule(aten.cat)
def _cat(out: TensorLayout, xs: Any, dim: int) -> Any:
    """A tensor of shape `[0]` fits any other."""
    return jnp.concatenate([x for x in xs if x.shape != (0,)] or xs, dim if out.shape[1:] else 0)


@rule(aten.constant_pad_nd)
def _pad(out: TensorLayout, x: Any, widths: Any, value: Any) -> Any:
    edges = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2], strict=True)]
    edges += [(0, 0, 0)] * (x.ndim - len(edges))
    return lax.pad(x, np.asarray(value).astype(x.dtype), edges[::-1])


@rewrite(aten.as_strided)
def _check_memory(x: Any, size: Any, strides: Any, offset: int | None = None) -> Any:
    last = (offset or 0) + sum((n - 1) * step for n, step in zip(size, strides, strict=True))
    if not x.is_contiguous() or x.storage_offset() or (last >= x.numel() and 0 not in size):
        raise RefusedError("`as_strided` reads the memory behind a view. Call `.clone()` first.")
    return NotImplemented


@rule(aten.as_strided)
def _as_strided(out: TensorLayout, x: Any, *_: Any) -> Any:
    steps = (lax.broadcasted_iota(int, out.shape, i) * n for i, n in enumerate(out.strides))
    return x.ravel()[sum(steps, out.offset)] if x.size else _full(out, 0)
