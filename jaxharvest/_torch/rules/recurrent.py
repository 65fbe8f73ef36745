"""Recurrent layers, as scans. PyTorch's own decompositions would unroll every step."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from ..tensors import TensorLayout
from .table import LAYOUTS, aten, rewrite, rule

# A cell takes the input and the hidden state, each after its affine map, and the old state.


def _lstm(x: Any, h: Any, state: Any) -> Any:
    keep_new, keep_old, new, show = jnp.split(x + h, 4, -1)
    memory = lax.logistic(keep_old) * state[1] + lax.logistic(keep_new) * jnp.tanh(new)
    return lax.logistic(show) * jnp.tanh(memory), memory


def _gru(x: Any, h: Any, state: Any) -> Any:
    n = 2 * state[0].shape[-1]
    reset, keep = jnp.split(lax.logistic(x[..., :n] + h[..., :n]), 2, -1)
    new = jnp.tanh(x[..., n:] + reset * h[..., n:])
    return (new + keep * (state[0] - new),)


_CELLS = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda x, h, _: (jnp.tanh(x + h),),
    aten.rnn_relu.input: lambda x, h, _: (jnp.where(x + h <= 0, 0, x + h),),
}


def _parts(state: Any) -> list[Any]:
    """An LSTM's state has two parts, and the others' is one tensor."""
    return list(state) if isinstance(state, list | tuple) else [state]


def _one_direction(cell: Any, xs: Any, state: Any, weights: Any, biased: bool, back: bool) -> Any:
    of_input, of_hidden, *rest = weights
    (input_bias, hidden_bias), projection = (rest[:2], rest[2:]) if biased else ((0, 0), rest)

    def step(state: Any, x: Any) -> Any:
        h, *others = cell(x, state[0] @ of_hidden.T + hidden_bias, state)
        h = h @ projection[0].T if projection else h
        return [h, *others], h

    return lax.scan(step, state, xs @ of_input.T + input_bias, reverse=back)


def _layers(cell: Any, out: TensorLayout, x: Any, state: Any, weights: Any, *options: Any) -> Any:
    biased, depth, _, _, is_two_way, is_batch_first = options
    ways = 1 + is_two_way
    each = len(weights) // (depth * ways)
    x, finals = x.swapaxes(0, 1) if is_batch_first else x, []
    for layer in range(depth):
        outputs = []
        for i in range(layer * ways, (layer + 1) * ways):
            first, own = [part[i] for part in _parts(state)], weights[i * each : (i + 1) * each]
            final, ys = _one_direction(cell, x, first, own, biased, bool(i % ways))
            finals.append(final)
            outputs.append(ys)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if is_batch_first else x, *map(jnp.stack, zip(*finals, strict=True))


def _layouts(x: Any, state: Any, *args: Any) -> Any:
    *_, is_two_way, is_batch_first = args
    time, parts = int(is_batch_first), _parts(state)
    ys = x.new_empty(x.shape[time], x.shape[1 - time], parts[0].shape[-1] * (1 + is_two_way))
    return ys.transpose(0, time), *(part.new_empty(part.shape) for part in parts)


def _with_dropout(op: Callable[..., Any], x: Any, state: Any, weights: Any, *options: Any) -> Any:
    """Runs one layer at a time, with dropout between them."""
    biased, depth, rate, is_training, *rest = options
    if not (rate and is_training and depth > 1):
        return NotImplemented
    each, finals = len(weights) // depth, []
    for i in range(depth):
        first = [part.chunk(depth)[i] for part in _parts(state)]
        x = torch.dropout(x, rate, True) if i else x
        own = weights[i * each : (i + 1) * each]
        x, *final = op(x, first if first[1:] else first[0], own, biased, 1, 0.0, True, *rest)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


for _op, _cell in _CELLS.items():
    rule(_op)(functools.partial(_layers, _cell))
    rewrite(_op)(functools.partial(_with_dropout, _op))
    LAYOUTS[_op] = _layouts
