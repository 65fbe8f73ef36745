"""How a write to a view reaches the tensor that it is a view of."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from .tensors import Lens

aten = torch.ops.aten
_RESHAPES = (aten.view, aten.squeeze, aten.unsqueeze, aten.alias)
_OWN_INVERSES = (aten.transpose, aten.t, aten._conj, aten._neg_view)


def lens(op: Any, args: Any, get: Callable[[Any], Any]) -> Lens:
    """`args` are those of the operation `op` after the tensor, and `get` applies it to an array."""
    packet = op.overloadpacket

    def put(parent: Any, view: Any) -> Any:
        if op is aten.view.dtype:
            return view.view(parent.dtype)
        if packet in _RESHAPES:
            return view.reshape(parent.shape)
        if packet in _OWN_INVERSES:
            return get(view)
        if packet is aten.detach:  # Autograd does not see the write.
            return unseen(parent, view) if jnp.issubdtype(view.dtype, jnp.inexact) else view
        if packet is aten.permute:
            return view.transpose(np.argsort(np.mod(args[0], view.ndim)))
        if packet in (aten.slice, aten.select):
            index = slice(*args[1:]) if packet is aten.slice else args[1]
            return parent.at[(*[slice(None)] * (args[0] % parent.ndim), index)].set(view)
        if packet is aten.view_as_real:
            return lax.complex(view[..., 0], view[..., 1])
        if packet is aten.view_as_complex:
            return jnp.stack([view.real, view.imag], -1)
        positions = get(jnp.arange(parent.size).reshape(parent.shape))
        return parent.ravel().at[positions].set(view).reshape(parent.shape)

    return Lens(get, put)


@jax.custom_jvp
def unseen(old: Any, new: Any) -> Any:
    """`new`, with the derivative of `old`."""
    return new


unseen.defjvp(lambda primals, tangents: (unseen(*primals), tangents[0]))
