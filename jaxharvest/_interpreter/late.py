"""Counts back from the end of an axis whose length is known only once tracing has ended.

A Python loop makes an append axis longer with each step, so a traced index cannot be wrapped around
it where it is first used. But the compiler needs the length only later. So the equation that wraps
the index holds a `Length`, which is filled in when the function returns.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .extent import Size


class Length:
    """The final length of an axis, or None if that depends on data.

    Attributes:
        is_final: Whether `size` has been filled in.
        read_early: Whether an index was evaluated before that, as it is outside `jit`.
        missed: Whether such an index may have been negative, and so was left wrong.
    """

    def __init__(self) -> None:
        self.size: Size = None
        self.is_final = self.read_early = self.missed = False

    def finish(self, size: Size) -> None:
        self.size, self.is_final = size, True

    def wrap(self, index: Any) -> Any:
        """An int32 index, counted from the start. It is negative if it is out of range."""
        return _wrap_p.bind(index, length=self)

    def __repr__(self) -> str:
        return str(self.size) if self.is_final else "?"


def may_be_negative(index: Any) -> bool:
    """Looks at the values behind a tracer that has some, such as that of an un-jitted `vmap`."""
    length = Length()
    length.wrap(index)
    length.finish(None)
    return length.missed


def _wrap(index: Any, *, length: Length) -> Any:
    if not length.is_final:
        length.read_early = True
        length.missed |= isinstance(index, jax.core.Tracer) or bool(np.any(np.less(index, 0)))
    if length.size is None:
        return jnp.asarray(index)
    size = jnp.asarray(length.size, index.dtype)
    return jnp.where(index < 0, index + size, jnp.where(index < size, index, -1))


_wrap_p = Primitive("wrap_index")
_wrap_p.def_impl(_wrap)
_wrap_p.def_abstract_eval(lambda index, length: index)
mlir.register_lowering(_wrap_p, mlir.lower_fun(_wrap, multiple_results=False))
batching.defvectorized(_wrap_p)
ad.defjvp(_wrap_p, None)
