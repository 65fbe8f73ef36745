"""Streams of random keys.

Each stream has a root key and a counter. A draw mixes the counter into the root, and then its index
on each enclosing `vmap` or `shard_map`. Broadcast draws have a root and a counter of their own,
since lanes may have made different numbers of other draws. An initialiser's roots come from its
variable's path, so making a variable changes no other draw.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import StateError, UsageError
from .._interpreter import Extent

DEFAULT_STREAM = "default"
INITIALISER = "an initialiser"  # The source of its draws, which are the same in every lane.
_JACFWD = jax.jacfwd(abs).__code__


class Streams:
    """The keys that were given to `pure`, by stream."""

    def __init__(self, keys: Any) -> None:
        given = (
            keys if isinstance(keys, Mapping) else {} if keys is None else {DEFAULT_STREAM: keys}
        )
        self._keys = {stream: _as_key(stream, key) for stream, key in given.items()}

    @property
    def types(self) -> frozenset[Any]:
        return frozenset((stream, key.shape, key.dtype) for stream, key in self._keys.items())

    def given(self, stream: str, source: str) -> Any:
        """The key that a stream derives from."""
        key = self._keys.get(stream, self._keys.get(DEFAULT_STREAM))
        if key is None:
            have = f"only {sorted(self._keys)}" if self._keys else "none"
            raise StateError(
                f"`next_key` (at {source}) needs a key for the stream {stream!r}, but `pure` was "
                f"given {have}. Pass a seed or a key as `keys`, or a dict that has {stream!r}"
                f"{f' or {DEFAULT_STREAM!r}' * (stream != DEFAULT_STREAM)}."
            )
        return key

    def root(self, stream: str, source: str, *purpose: str) -> Any:
        digest = hashlib.sha256(ascii((stream, *purpose)).encode()).digest()
        return folded(self.given(stream, source), np.frombuffer(digest[:8], "<u4"))


def with_keys(f: Callable[..., Any], *args: Any) -> Any:
    """Calls `f`, and marks on the stack where its streams begin."""
    return f(*args)


def check_not_in_jacfwd(source: str) -> None:
    """Refuses a draw for each lane of `jacfwd`, whose columns would then be of unlike functions.

    Its `vmap` looks like any other, so this searches the stack, up to `with_keys`.
    """
    frame: Any = sys._getframe()
    while source != INITIALISER and frame is not None and frame.f_code is not with_keys.__code__:
        if frame.f_code is _JACFWD:
            raise StateError(
                f"`next_key` (at {source}) is under `jax.jacfwd` or `jax.hessian`, whose `vmap` "
                "would give each column another key. Draw with `broadcast=True`, draw "
                "before the derivative, or use `jax.jacrev`."
            )
        frame = frame.f_back


def folded(key: Any, numbers: Sequence[Any] | np.ndarray) -> Any:
    for number in numbers:
        key = jax.random.fold_in(key, number)
    return key


class LongCount(NamedTuple):
    """A count of 64 bits, in two uint32 words."""

    high: Any
    low: Any

    def max(self) -> "LongCount":
        """The largest over lanes. The interpreter calls this as it would an array's `max`."""
        high = self.high.max()
        return LongCount(high, jnp.where(self.high == high, self.low, np.uint32(0)).max())


def most_draws(extent: Extent) -> float:
    """How far some code can move a counter. It is infinite if that depends on data."""
    shapes = [(extent.rows, *inner) for inner in extent.inner]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return math.inf
    return max(map(math.prod, shapes), default=0)


def _keys_drawn_at_first() -> Any:
    """It is called through `jit`, which leaves its name in the jaxpr."""
    return jnp.zeros((), np.int32)


def starts_a_counter(eqn: Any) -> bool:
    """Whether an equation's result is a counter, which is only ever moved on past a draw."""
    return bool(eqn.params.get("name") == _keys_drawn_at_first.__name__)


def counter(most: float, count: Any = None) -> Any:
    """A counter with room for `most` draws in all, which goes on from `count`.

    It is an int32 if that has room, so that XLA can merge it with a scan's own index.
    """
    count = jax.jit(_keys_drawn_at_first)() if count is None else count
    if most < 2**31 or isinstance(count, LongCount):
        return count
    return LongCount(jnp.zeros_like(count, np.uint32), count.astype(np.uint32))


def following(count: Any) -> Any:
    if not isinstance(count, LongCount):
        return count + np.int32(1)
    low = count.low + np.uint32(1)
    return LongCount(count.high + (low == 0).astype(np.uint32), low)


def nth(root: Any, count: Any) -> Any:
    """The key of a stream's draw. A root is a hash already, so two streams' draws do not meet."""
    impl, data = jax.random.key_impl(root), jax.random.key_data(root)

    def like_root(data: Any) -> Any:
        return data if root.dtype == np.uint32 else jax.random.wrap_key_data(data, impl=impl)

    if isinstance(count, LongCount):  # Each 2**32 draws have a root of their own.
        data, count = data + count.high * np.eye(data.size, dtype=np.uint32)[0], count.low
    count = count.astype(np.uint32)
    if impl != "threefry2x32":
        return jax.random.fold_in(like_root(data), count)
    # To Threefry, neighbouring keys are as independent as seeds are, and `fold_in` slows a loop.
    return like_root(data + count * np.array([0, 1], np.uint32))


def _as_key(stream: Any, key: Any) -> Any:
    if not isinstance(stream, str):
        raise UsageError(f"The streams of `keys` are named by strings, but got {stream!r:.60}.")
    array: Any = key if isinstance(key, jax.Array) else np.asarray(key)
    if jnp.issubdtype(array.dtype, np.integer) and not array.ndim:
        return jax.random.key(key)
    is_typed = jnp.issubdtype(array.dtype, jax.dtypes.prng_key) and not array.ndim
    legacy = jax.eval_shape(jax.random.PRNGKey, 0)
    if is_typed or (array.shape, array.dtype) == (legacy.shape, legacy.dtype):
        return jnp.asarray(array)
    raise UsageError(
        f"`keys` must be one key, an integer seed, a dict of those or None, but got {key!r:.60}. "
        "The order is `pure(f)(variables, keys, *args)`, or `init(keys, *args)` after `unzip`."
    )
