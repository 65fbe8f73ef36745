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
from .._wrapping import call_or_explain, checked_callable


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
        if callable(example) and not callable(f):
            raise UsageError(f"The function comes first: `{taker}(f, example)`.")
        checked_callable(f, taker)
        parsed, x = parse({"on_invalid": "-inf", **options}, taker), _event(example, taker)
        advice = f"`{taker}` calls its function with one array. Close over what else it takes."
        y = jax.eval_shape(lambda x: call_or_explain(f, [x], {}, advice), x)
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

    # NumPyro asks for an inverse and its log-determinant in two calls, and may pass the second a
    # `y` that it made anew. So the `x` of an invalid value must itself show that it is one.

    def inverse_or_token(self, y: Any) -> Any:
        x, log_det = self.inverse_and_log_det(y)
        invalid = jnp.expand_dims(log_det == -jnp.inf, _last(self.static.x_shape))
        return jnp.where(invalid, _token(x.dtype), x) if self.static.on_invalid == "-inf" else x

    def log_det_between(self, x: Any, y: Any) -> Any:
        """log|det dy/dx| at a pair that came from either direction.

        A density subtracts it, so it is plus infinity if `x` is only the token.
        """
        x, x_axes = self._events(x, self.static.x_shape), _last(self.static.x_shape)
        invalid = (x == _token(x.dtype)).all(x_axes)
        if y is not None and self.static.on_invalid == "-inf":
            # Earlier transforms may have rounded the token, on its way back and forth.
            y, slack = self._events(y, self.static.y_shape), float(jnp.finfo(x.dtype).eps) ** 0.5
            fits = jnp.abs(self.forward(x) - y) <= slack * jnp.maximum(jnp.abs(y), 1)
            strays = (jnp.isfinite(y) & ~fits).any(_last(self.static.y_shape))
            invalid |= (jnp.abs(x) <= slack).all(x_axes) & strays
        event = jax.ShapeDtypeStruct(self.static.x_shape, x.dtype)
        (harmless,) = Domain(self._options["domain"], (event,)).point()
        x = jnp.where(jnp.expand_dims(invalid, x_axes), harmless, x)
        return jnp.where(invalid, jnp.inf, self.forward_and_log_det(x)[1])


def _token(dtype: Any) -> Any:
    """Floats lie so close here that no sample is ever this one."""
    return np.asarray(19.75 * float(jnp.finfo(dtype).tiny), dtype)


def _last(event: Shape) -> tuple[int, ...]:
    return tuple(range(-len(event), 0))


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
