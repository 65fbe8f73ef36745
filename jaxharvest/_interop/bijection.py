"""What the three adapters share: a function of one event, run either way over any batch.

An invalid result that is returned alone is NaN. One that comes with a log-determinant is a finite
*stand-in*, marked by a log-determinant of minus infinity, so that a density is zero there.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import UsageError, call_or_explain, checked_callable, like
from .._inverse import (
    Shape,
    call_and_ldj,
    domain_of,
    inverter,
    inverting,
    is_float,
    is_numbers,
    name_of,
    parse,
)
from .stand_ins import drops_log_det


class _Static(NamedTuple):
    """All of a `Bijection` but its arrays. It is hashable, so an adapter can be passed to `jit`.

    Attributes:
        tree: The structure of the function and its traced bounds.
        leaves: Their leaves, with None for each array.
        shapes: Each array's shape when the adapter was made, and None for each other leaf.
        domain: The bounds that are not traced.
    """

    name: str
    tree: Any
    leaves: tuple[Any, ...]
    shapes: tuple[Shape | None, ...]
    x_shape: Shape
    y_shape: Shape
    dtype: Any
    assume: frozenset[str]
    on_invalid: Any
    domain: tuple[Any, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bijection:
    """An invertible function with its options, as a pytree of the function's own arrays.

    A `scan` or a `vmap` that returns an adapter adds axes in front of those arrays. They are batch
    axes, which broadcast against the batch axes of a value.
    """

    arrays: tuple[Any, ...]
    static: _Static = dataclasses.field(metadata=dict(static=True))

    @classmethod
    def of(
        cls, f: Callable[..., Any], example: Any, options: Mapping[str, Any], taker: str
    ) -> Self:
        if callable(example) and not callable(f):
            raise UsageError(f"The function comes first: `{taker}(f, example)`.")
        name = name_of(checked_callable(_unwrapped(f), taker))
        parsed, x = parse({"on_invalid": "-inf", **options}, taker), _event(example, taker)
        advice = f"`{taker}` calls its function with one array. Close over what else it takes."
        y = jax.eval_shape(lambda x: call_or_explain(_unwrapped(f), [x], {}, advice), x)
        if not isinstance(y, jax.ShapeDtypeStruct):
            raise UsageError(f"`{taker}` needs a function from one array to one array.")
        if not parsed.reduce_ildj or parsed.event_ndims not in (None, x.ndim, y.ndim):
            raise UsageError(
                f"`{taker}` gives a log-determinant for each event, and its example is one event. "
                "For one per element, pass a scalar example, and leave out `event_ndims` and "
                "`reduce_ildj`."
            )
        domain_of(parsed, (x,))
        bounds = (None, None) if parsed.domain is None else parsed.domain
        low, high = (None if _is_traced(b) else _frozen(b) for b in bounds)
        shapes, how = (x.shape, y.shape, x.dtype), (parsed.assume, parsed.on_invalid, (low, high))
        static = _Static(name, None, (), (), *shapes, *how)
        bijection = cls._holding(f, [b if _is_traced(b) else None for b in bounds], static)
        jax.eval_shape(bijection.inverse_and_log_det, y)  # To refuse now, and not in a sampler.
        return bijection

    @classmethod
    def _holding(cls, f: Any, bounds: Sequence[Any], static: _Static) -> Self:
        leaves, tree = jax.tree.flatten((f, bounds))
        arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
        rest = tuple(leaf if a is None else None for leaf, a in zip(leaves, arrays, strict=True))
        shapes = tuple(None if a is None else a.shape for a in arrays)
        return cls(tuple(arrays), static._replace(tree=tree, leaves=rest, shapes=shapes))

    def contents(self) -> tuple[Any, list[Any]]:
        """The function as it was given, and the bounds of its domain that are traced."""
        pairs = zip(self.static.leaves, self.arrays, strict=True)
        return jax.tree.unflatten(
            self.static.tree, [a if leaf is None else leaf for leaf, a in pairs]
        )

    def with_closure(self) -> Self:
        """Makes leaves of the tracers that the function closes over, so a `scan` can return it."""
        x = jax.typeof(jnp.zeros(self.static.x_shape, self.static.dtype))

        def trace(places: list[int]) -> tuple[Any, list[Any]]:
            """Traces the function of `x` and of the arrays in these places."""

            def flat(x: Any, *given: Any) -> list[Any]:
                arrays = dict(enumerate(self.arrays)) | dict(zip(places, given, strict=True))
                return [dataclasses.replace(self, arrays=tuple(arrays.values())).f(x)]

            with inverting(True):
                avals = [x, *(jax.typeof(self.arrays[i]) for i in places)]
                return _jax.hoist_consts(_jax.trace(flat, avals))

        _, consts = trace([i for i, a in enumerate(self.arrays) if _is_traced(a)])
        if not any(map(_is_traced, consts)):
            return self
        places = [i for i, a in enumerate(self.arrays) if _is_traced(a) or _is_float_array(a)]
        (jaxpr, consts), own = trace(places), [self.arrays[i] for i in places]
        closure = _ClosureConverted(self.f, jaxpr, consts, own)
        f = jax.tree_util.Partial(closure, own, list(filter(_is_traced, consts)))
        return self._holding(f, self.contents()[1], self.static)

    @property
    def f(self) -> Callable[..., Any]:
        f = self.contents()[0]
        return like(f, lambda x: _unwrapped(f)(x))

    @property
    def domain(self) -> tuple[Any, ...]:
        fixed = (np.array(b) if type(b) is tuple else b for b in self.static.domain)
        return tuple(a if b is None else b for a, b in zip(fixed, self.contents()[1], strict=True))

    @property
    def gives_stand_ins(self) -> bool:
        """Whether an invalid value has density zero, and not NaN."""
        return self.static.on_invalid == "-inf"

    @property
    def options(self) -> Any:
        return dict(
            assume=self.static.assume, on_invalid=self.static.on_invalid, domain=self.domain
        )

    # Batches

    def _batch_shapes(self) -> list[Shape]:
        pairs = zip(self.arrays, self.static.shapes, strict=True)
        return [_before(jnp.shape(a), own) or () if own is not None else () for a, own in pairs]

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(*self._batch_shapes())

    def with_batch_axes(self, count: int) -> Self:
        """Adds axes of size 1 after the batch axes of the arrays that have some."""
        arrays = (
            jnp.expand_dims(a, range(len(batch), len(batch) + count)) if batch else a
            for a, batch in zip(self.arrays, self._batch_shapes(), strict=True)
        )
        return dataclasses.replace(self, arrays=tuple(arrays))

    def over_events(self, use: Callable[[Self, Any], Any], array: Any, shape: Shape) -> Any:
        """Maps `use(bijection, event)` over the batch axes of the bijection and of an array."""
        array = jnp.asarray(array)
        if (own := _before(array.shape, shape)) is None:
            raise UsageError(
                f"The events of {self.static.name} have the shape {shape}, but the array's shape, "
                f"{array.shape}, does not end in that. The example describes one event."
            )
        try:
            batch = jnp.broadcast_shapes(own, self.batch_shape)
        except ValueError:
            raise UsageError(
                f"The arrays of {self.static.name} have been stacked to the batch shape "
                f"{self.batch_shape}, which does not broadcast against the value's, {own}."
            ) from None
        dtype = array.dtype if is_float(array) and not array.weak_type else self.static.dtype
        array = jnp.broadcast_to(array.astype(dtype), (*batch, *shape))
        shapes = self._batch_shapes()
        # The arrays that have no batch axes stay as they are, since the plan may read constants.
        stacked = {
            i: jnp.squeeze(self.arrays[i], [axis for axis, n in enumerate(sizes) if n == 1])
            for i, sizes in enumerate(shapes)
            if sizes
        }

        def one(stacked: dict[int, Any], event: Any) -> Any:
            arrays = tuple(stacked.get(i, a) for i, a in enumerate(self.arrays))
            return use(dataclasses.replace(self, arrays=arrays), event)

        for back in range(1, len(batch) + 1):
            sizes = {i: (*[1] * back, *shapes[i])[-back] for i in stacked}
            one = jax.vmap(one, ({i: None if n == 1 else 0 for i, n in sizes.items()}, 0))
        return one(stacked, array)

    # The two directions

    def forward(self, x: Any) -> Any:
        return self.over_events(lambda one, x: one.f(x), x, self.static.x_shape)

    def measure(self, x: Any) -> tuple[Any, Any]:
        """`f(x)` or a stand-in, and log|det dy/dx|."""
        return self.over_events(
            lambda one, x: call_and_ldj(one.f, **one.options)(x), x, self.static.x_shape
        )

    def solve(self, y: Any) -> tuple[Any, Any, Any]:
        """The inverse or a stand-in, log|det dx/dy|, and whether each event is not a stand-in."""

        def event(one: Self, y: Any) -> Any:
            example = jax.ShapeDtypeStruct(self.static.x_shape, y.dtype)
            return inverter(one.f, [example], one.options, "inverse_and_ildj", tuple)(y)

        return self.over_events(event, y, self.static.y_shape)

    def inverse(self, y: Any) -> Any:
        x, _, ok = self.solve(y)
        return self._or_nan(x, ok)

    def _or_nan(self, x: Any, ok: Any) -> Any:
        failure = f"The value is not one that {self.static.name} takes, or not just once."
        _jax.check_under_checkify(jnp.all(ok), failure)
        return jnp.where(jnp.expand_dims(ok, last_axes(len(self.static.x_shape))), x, jnp.nan)

    def forward_and_log_det(self, x: Any) -> tuple[Any, Any]:
        if not drops_log_det():
            return self.measure(x)
        strict = dataclasses.replace(self, static=self.static._replace(on_invalid="nan"))
        return self.forward(x), strict.measure(x)[1]

    def inverse_and_log_det(self, y: Any) -> tuple[Any, Any]:
        x, log_det, ok = self.solve(y)
        if not drops_log_det():
            return x, log_det
        return self._or_nan(x, ok), jnp.where(ok, log_det, jnp.nan)


class _ClosureConverted:
    """A function that takes the tracers that it closed over as arguments.

    If it is passed those very tracers, the Python function runs, which works for any dtype.
    Otherwise its jaxpr does.
    """

    def __init__(self, f: Any, jaxpr: Any, consts: list[Any], own: list[Any]) -> None:
        self._f, self._jaxpr, self._consts, self._own = f, jaxpr, consts, own

    def __deepcopy__(self, memo: Any) -> Self:
        """NumPyro 0.21 copies distributions, and a jaxpr cannot be copied."""
        return self

    def __call__(self, own: list[Any], traced: list[Any], x: Any) -> Any:
        originals = [*self._own, *filter(_is_traced, self._consts)]
        if all(a is b for a, b in zip([*own, *traced], originals, strict=True)):
            return self._f(x)
        given = iter(traced)
        consts = [next(given) if _is_traced(c) else c for c in self._consts]
        dtype = self._jaxpr.invars[len(consts)].aval.dtype
        return _jax.evaluate(self._jaxpr, *consts, x.astype(dtype), *own)[0]


def last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def _before(shape: Shape, end: Shape) -> Shape | None:
    """What comes before `end` in a shape, if it ends so."""
    count = len(shape) - len(end)
    return shape[:count] if count >= 0 and shape[count:] == end else None


def _unwrapped(f: Any) -> Any:
    """Applies paramax's wrappers. There are none unless it has been imported."""
    paramax = sys.modules.get("paramax")
    if paramax is None:
        return f
    nodes = jax.tree.leaves(f, lambda node: isinstance(node, paramax.AbstractUnwrappable))
    wraps = any(isinstance(node, paramax.AbstractUnwrappable) for node in nodes)
    return paramax.unwrap(f) if wraps else f


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_float_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and is_float(x)


def _event(example: Any, taker: str) -> jax.ShapeDtypeStruct:
    if not (hasattr(example, "shape") or is_numbers(example) or isinstance(example, int | float)):
        raise UsageError(f"The example for `{taker}` must be one array, not {example!r:.60}.")
    x = jax.eval_shape(jnp.asarray, example)
    return jax.ShapeDtypeStruct(x.shape, x.dtype if is_float(x) else jnp.result_type(float))


def _frozen(bound: Any) -> Any:
    """A bound as nested tuples, which are hashable."""
    if bound is None:
        return bound
    array = np.asarray(bound, float)
    return tuple(map(_frozen, array)) if array.ndim else array.item()
