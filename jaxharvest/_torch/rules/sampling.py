"""The random operations. Each takes a key, its result's shape and its positional arguments."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import random

from .table import aten, rewrite


def _bernoulli(key: Any, shape: Any, x: Any, p: Any = None) -> Any:
    return random.bernoulli(key, jnp.asarray(x if p is None else p, float), shape)


def _randint(key: Any, shape: Any, *args: Any) -> Any:
    *_, low, high = 0, *(x for x in args if isinstance(x, int))
    return random.randint(key, shape, low, high)


def _normal(key: Any, shape: Any, mean: Any, std: Any, *_: Any) -> Any:
    return mean + std * random.normal(key, shape)


def _multinomial(key: Any, shape: Any, p: Any, count: int, replace: bool) -> Any:
    logits = jnp.log(p.astype(float))
    return random.categorical(key, logits, shape=(count, *p.shape[:-1]), replace=replace).T


SAMPLERS: dict[Any, Callable[..., Any]] = {
    aten.bernoulli: _bernoulli,
    aten.exponential: lambda key, shape, _, rate: random.exponential(key, shape) / rate,
    aten.multinomial: _multinomial,
    aten.normal: _normal,
    aten.normal_functional: lambda key, shape, _, mean, std: _normal(key, shape, mean, std),
    aten.rand: lambda key, shape, *_: random.uniform(key, shape),
    aten.rand_like: lambda key, shape, *_: random.uniform(key, shape),
    aten.randint: _randint,
    aten.randint_like: _randint,
    aten.randn: lambda key, shape, *_: random.normal(key, shape),
    aten.randn_like: lambda key, shape, *_: random.normal(key, shape),
    aten.randperm: lambda key, shape, n: random.permutation(key, n),
    aten.uniform: lambda key, shape, _, low, high: random.uniform(key, shape, float, low, high),
}

rewrite(aten.normal_)(lambda x, *args, **kw: x.copy_(aten.normal_functional(x, *args, **kw)))


@rewrite(aten.bernoulli_)
def _fill_with_bernoulli(x: Any, p: Any = 0.5, **kwargs: Any) -> Any:
    return x.copy_(torch.bernoulli(torch.zeros(x.shape) + p, **kwargs))


@rewrite(aten.dropout)
def _idle_dropout(x: Any, p: float, train: bool) -> Any:
    """PyTorch's decomposition makes a copy, where its kernel returns the very same tensor."""
    return aten.dropout.default.decompose(x, p, train) if train and p else x


@rewrite(aten.native_dropout)
def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = torch.rand(x.shape) >= p
    return x * keep * (1 / (1 - p) if p < 1 else 0), keep
