"""Finds the way to run an operation: a rule of ours, other PyTorch operations, or torchax's rule.

Our rules are for the operations that torchax lacks, or where its values differ from PyTorch's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch._decomp import core_aten_decompositions, decomposition_table

from .arrays import jax_dtype
from .tensors import Layout
from .torchax import translations

aten, Tag = torch.ops.aten, torch.Tag
Rule = Callable[..., Any]

# Each takes the layout of the first result, and then the operation's arguments with arrays.
RULES: dict[Any, Rule] = {}
# Each takes tensors and calls other operations, or returns `NotImplemented`.
REWRITES: dict[Any, Rule] = {}
IGNORED = {aten._assert_tensor_metadata.default}


def _adding_to(table: dict[Any, Rule], *ops: Any) -> Callable[[Rule], Rule]:
    def add(f: Rule) -> Rule:
        table.update(dict.fromkeys(ops, f))
        return f

    return add


rule, rewrite = functools.partial(_adding_to, RULES), functools.partial(_adding_to, REWRITES)


_TORCHAX, _CORE = translations(), core_aten_decompositions()


def _find(table: Any, op: Any) -> Any:
    return table.get(op) or table.get(op.overloadpacket)


@functools.cache
def rewrite_of(op: Any) -> Rule | None:
    """PyTorch's own definitions come before torchax's, since they are right by construction."""
    if ours := _find(REWRITES, op):
        return ours
    if _find(RULES, op):
        return None
    if op._can_decompose():
        return op.decompose
    if op._schema.is_mutable or Tag.nondeterministic_seeded in op.tags:
        return None
    if _find(_TORCHAX, op) and (op.is_view or Tag.core in op.tags or op not in _CORE):
        return None
    return _CORE.get(op) or decomposition_table.get(op)


@functools.cache
def rule_of(op: Any) -> Rule | None:
    theirs = _find(_TORCHAX, op)
    return _find(RULES, op) or (theirs and (lambda _, *args, **kwargs: theirs(*args, **kwargs)))


def needs_values(op: Any, args: Any, kwargs: Any) -> bool:
    if op.overloadpacket is aten.index or kwargs.get("output_size") is not None:
        return False
    return Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags


def checked_indices(op: Any, args: Any, arrays: list[Any]) -> list[Any]:
    return arrays


def _filled(value: Any) -> Rule:
    return lambda out, *_, **__: jnp.full(out.shape, value, jax_dtype(out.dtype))


for _name in ("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "zero"):
    RULES[getattr(aten, _name)] = _filled(0)
rule(aten.ones, aten.ones_like, aten.new_ones)(_filled(1))
rule(aten.clone, aten.alias, aten._to_copy)(lambda out, x, **_: x)
rule(aten.detach)(lambda out, x: lax.stop_gradient(x))
rule(aten.matmul)(lambda out, x, y: x @ y)
rule(aten.copy)(lambda out, x, y, _: jnp.broadcast_to(y, out.shape))
rule(aten.scalar_tensor)(lambda out, x, **_: _filled(x)(out))
rule(aten.full, aten.full_like, aten.fill)(lambda out, _, x, **__: _filled(x)(out))


@rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def _reshape(out: Layout, x: Any, *_: Any) -> Any:
    return x.reshape(out.shape)


@rule(aten.arange)
def _arange(out: Layout, *args: Any, **_: Any) -> Any:
    steps = jnp.arange(out.shape[0])
    steps = steps * args[2] if len(args) > 2 and args[2] != 1 else steps
    return steps + args[0] if len(args) > 1 and args[0] else steps


@rule(aten.linear)
def _linear(out: Layout, x: Any, weight: Any, bias: Any) -> Any:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + bias


@rule(aten.scaled_dot_product_attention)
def _attention(
    out: Layout,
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


rewrite(aten.normal_)(lambda x, *args, **kw: x.copy_(aten.normal_functional(x, *args, **kw)))
rewrite(aten.bernoulli_)(lambda x, p=0.5, **kw: x.copy_(torch.bernoulli(x * 0.0 + p, **kw)))
rewrite(aten.native_dropout)(
    lambda x, p, train: (x * (keep := torch.rand(x.shape) >= p) * (p < 1 and 1 / (1 - p)), keep)
)
rewrite(aten.native_batch_norm)(decomposition_table[aten.native_batch_norm.default])
