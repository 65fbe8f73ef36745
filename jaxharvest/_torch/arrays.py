"""Converts dtypes and concrete values between PyTorch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .._base import caller
from .._frameworks import folders

_INTEGERS = {1: torch.uint8, 2: torch.int16}
X64 = 'Run `jax.config.update("jax_enable_x64", True)` first'


class RefusedError(Exception):
    """A cause and a cure. The running module turns it into our error, and adds its own path."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.line = caller(folders())


def _exact_dtype(dtype: torch.dtype) -> Any:
    try:
        return jnp.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise RefusedError(f"JAX has no {dtype}. Use a model that is not quantised.") from None


def jax_dtype(dtype: torch.dtype) -> Any:
    return jax.dtypes.canonicalize_dtype(_exact_dtype(dtype))


def torch_dtype(dtype: Any) -> torch.dtype:
    """JAX's default integer stands for PyTorch's, which its indices and labels must have."""
    return torch.int64 if dtype == jax_dtype(torch.int64) else getattr(torch, dtype.name)


def loses_digits(dtype: torch.dtype) -> bool:
    return dtype in (torch.float64, torch.complex128) and jax_dtype(dtype) != _exact_dtype(dtype)


def to_numpy(tensor: torch.Tensor) -> Any:
    """The values of an ordinary tensor, in its own memory if that is the CPU's."""
    dtype = _exact_dtype(tensor.dtype)
    with torch._C._DisableTorchDispatch():
        tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        if dtype.isbuiltin == 1:
            return tensor.numpy()
        return tensor.view(_INTEGERS[dtype.itemsize]).numpy().view(dtype)  # Such as bfloat16.


def narrowed(array: Any) -> Any:
    """A copy of a NumPy array, in the dtype that JAX would give it."""
    copy = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
    if copy.dtype != array.dtype and copy.dtype.kind in "iu" and np.any(copy != array):
        raise RefusedError(f"it has integers that need 64 bits. {X64}.")
    return copy


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """A concrete copy, even while JAX is tracing."""
    with jax.core.eval_context():
        return jax.device_put(narrowed(to_numpy(tensor))).block_until_ready()


def to_torch(array: Any, dtype: torch.dtype) -> torch.Tensor:
    values = np.array(array)
    with torch._C._DisableTorchDispatch():
        if values.dtype.isbuiltin == 1:
            return torch.from_numpy(values).to(dtype)
        return torch.from_numpy(values.astype(np.float32)).to(dtype)
