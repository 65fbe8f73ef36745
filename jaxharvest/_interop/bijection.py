"""A function of one event, in both directions and over any batch. The adapters only rename it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._errors import UsageError
from .._inverse.api import call_and_ldj, inverse_and_ildj
from .._inverse.arguments import is_float, is_numbers
from .._inverse.domain import Domain
from .._inverse.masks import Shape
from .._inverse.options import parse
from .._inverse.refusals import name_of
from .._wrapping import checked_function


class _Static(NamedTuple):
    """All but the function's arrays. It is hashable, so that an adapter can be passed to `jit`."""

    tree: Any
    leaves: tuple[Any, ...]
    x_shape: Shape
    y_shape: Shape
    dtype: Any
    assume: frozenset[str]
    on_invalid: Any
    domain: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bijection:
    """If the function is a pytree, such as an Equinox module, its arrays are the leaves."""

    arrays: tuple[Any, ...]
    static: _Static = dataclasses.field(metadata=dict(static=True))

    @classmethod
    def of(
        cls, f: Callable[..., Any], example: Any, options: Mapping[str, Any], taker: str
    ) -> Self:
        checked_function(f, taker)
        parsed, x = parse({"on_invalid": "-inf", **options}, taker), _event(example, taker)
        y = jax.eval_shape(lambda x: f(x), x)
        if not isinstance(y, jax.ShapeDtypeStruct):
            raise UsageError(f"`{taker}` needs a function from one array to one array.")
        if not parsed.reduce_ildj or parsed.event_ndims not in (None, x.ndim, y.ndim):
            raise UsageError(
                f"`{taker}` gives a log-determinant for each event, and its example is one event. "
                "For one per element, pass a scalar example, and leave out `event_ndims` and "
                "`reduce_ildj`."
            )
        Domain(parsed.domain, (x,))
        domain = None if parsed.domain is None else tuple(map(_frozen, parsed.domain))
        leaves, tree = jax.tree.flatten(f)
        arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
        rest = tuple(leaf if a is None else None for leaf, a in zip(leaves, arrays, strict=True))
        static = _Static(
            tree, rest, x.shape, y.shape, x.dtype, parsed.assume, parsed.on_invalid, domain
        )
        bijection = cls(tuple(arrays), static)
        jax.eval_shape(bijection.inverse_and_log_det, y)  # To refuse now, and not in a sampler.
        return bijection

    @property
    def f(self) -> Callable[..., Any]:
        pairs = zip(self.static.leaves, self.arrays, strict=True)
        return jax.tree.unflatten(
            self.static.tree, [a if leaf is None else leaf for leaf, a in pairs]
        )

    @property
    def _options(self) -> Any:
        static = self.static
        domain = static.domain and tuple(
            np.array(b) if type(b) is tuple else b for b in static.domain
        )
        return dict(assume=static.assume, on_invalid=static.on_invalid, domain=domain)

    def _events(self, array: Any, shape: Shape) -> Any:
        array = jnp.asarray(array)
        if array.ndim < len(shape) or array.shape[array.ndim - len(shape) :] != shape:
            raise UsageError(
                f"The events of {name_of(self.f)} have the shape {shape}, but the array's shape, "
                f"{array.shape}, does not end in that. The example describes one event."
            )
        return array.astype(
            array.dtype if is_float(array) and not array.weak_type else self.static.dtype
        )

    def forward(self, x: Any) -> Any:
        x, f = self._events(x, self.static.x_shape), self.f
        batch = range(x.ndim - len(self.static.x_shape))
        return functools.reduce(lambda g, _: jax.vmap(g), batch, lambda x: f(x))(x)

    def forward_and_log_det(self, x: Any) -> tuple[Any, Any]:
        shape = self.static.x_shape
        return call_and_ldj(self.f, event_ndims=len(shape), **self._options)(self._events(x, shape))

    def inverse_and_log_det(self, y: Any) -> tuple[Any, Any]:
        y = self._events(y, self.static.y_shape)
        example = jax.ShapeDtypeStruct(self.static.x_shape, y.dtype)
        rank = len(self.static.y_shape)
        return inverse_and_ildj(self.f, example, event_ndims=rank, **self._options)(y)

    def log_det_between(self, x: Any, y: Any) -> Any:
        """log|det dy/dx| at a pair that came from either direction.

        A density subtracts it, so it is plus infinity if `x` only stands in for a preimage.
        """
        x, y = self._events(x, self.static.x_shape), self._events(y, self.static.y_shape)
        again, log_det = self.forward_and_log_det(x)
        event = jax.ShapeDtypeStruct(self.static.x_shape, x.dtype)
        (stand_in,) = Domain(self._options["domain"], (event,)).point()

        def throughout(holds: Any, shape: Shape) -> Any:
            return holds.all(tuple(range(-len(shape), 0)))

        tolerance = float(jnp.finfo(y.dtype).eps) ** 0.5 * jnp.abs(again).max(
            tuple(range(-len(self.static.y_shape), 0)), keepdims=True
        )
        fits = throughout(jnp.abs(again - y) <= tolerance, self.static.y_shape)
        invalid = throughout(x == stand_in, self.static.x_shape) & ~(fits & (log_det > -jnp.inf))
        return jnp.where(invalid, jnp.inf, log_det)


def _event(example: Any, taker: str) -> jax.ShapeDtypeStruct:
    if not (hasattr(example, "shape") or is_numbers(example) or isinstance(example, int | float)):
        raise UsageError(f"The example for `{taker}` must be one array, not {example!r:.60}.")
    x = jax.eval_shape(jnp.asarray, example)
    return jax.ShapeDtypeStruct(x.shape, x.dtype if is_float(x) else jnp.result_type(float))


def _frozen(bound: Any) -> Any:
    if bound is None or isinstance(bound, jax.core.Tracer):
        return bound
    array = np.asarray(bound, float)
    return tuple(map(_frozen, array)) if array.ndim else array.item()
