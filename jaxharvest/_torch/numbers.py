"""Python numbers that `jax.jit` has traced, as in `jax.jit(apply)(weights, ids, scale=0.5)`.

A module may ask `isinstance(scale, float)`, so a tensor cannot stand for one. A `TracedNumber`
answers as the number would, does arithmetic, and refuses all that needs its value.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import torch

from .._frameworks import callees, is_users
from .._host import compared_with_types, compares_unnamed_types
from .arrays import RefusedError, jax_dtype
from .schemas import leaves, mapped
from .tensors import varying, wrap

_KINDS = {"b": bool, "i": int, "f": float, "c": complex}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# What gives the same for a number as for a tensor without axes.
_ARITHMETIC = {*_BINARY, *_COMPARISONS, "div", "true_divide", "floor_divide", "remainder"}
_ARITHMETIC |= {"where", "masked_fill", "fill", "getitem", "setitem"}
_NEED_VALUES = ("bool", "index", "int", "float", "complex", "hash", "array", "str", "format")


class Parameter(NamedTuple):
    """An argument of `apply`, by its keyword or its position among the module's."""

    place: int | str
    declared: inspect.Parameter | None

    def refusal(self, kind: type, why: str = "the module needs its value") -> RefusedError:
        name = self.declared.name if self.declared else self.place
        if isinstance(self.place, str):
            static = f"static_argnames={self.place!r}"
        else:  # The weights come first.
            static = f"static_argnums={self.place + 1}"
        array = "give it an axis" if kind is bool else f"pass `jnp.{_dtype_name(kind)}(...)`"
        return RefusedError(
            f"its argument {name!r} is a Python {kind.__name__} that JAX has traced, and {why}. "
            f"Use `jax.jit(apply, {static})`, or close over the value, as `functools.partial` "
            f"does. If you mean a tensor, {array}."
        )

    @property
    def hint(self) -> str:
        return str(self.declared.annotation) if self.declared else ""

    def number(self, x: Any) -> "TracedNumber | None":
        """What stands for the array `x`, if that may have been a Python number."""
        if not isinstance(x, jax.core.Tracer) or x.ndim or x.dtype.kind not in _KINDS:
            return None
        # JAX does not mark Python's booleans, and no object can stand in for one in `x is True`.
        if x.dtype == bool and ("Tensor" not in self.hint or "bool" in self.hint):
            raise self.refusal(bool, "the module may test it in Python")
        return TracedNumber(x, self) if jax.typeof(x).weak_type else None


def _dtype_name(kind: type) -> str:
    return jax.dtypes.canonicalize_dtype(kind).name


class _NoAttributeError(RefusedError, AttributeError):
    """A refusal that `hasattr` takes for a no."""


class TracedNumber:
    was_needed = False

    def __init__(self, array: Any, parameter: Parameter) -> None:
        self.array, self.parameter, self.kind = array, parameter, _KINDS[array.dtype.kind]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def refusal(self) -> RefusedError:
        self.was_needed = True
        return self.parameter.refusal(self.kind)

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.kind, name) and not name.startswith("_"):
            raise self.refusal()
        raise _NoAttributeError(*self.parameter.refusal(self.kind, f"has no `{name}`").args)

    def __neg__(self) -> "TracedNumber":
        return TracedNumber(-self.array, self.parameter)

    def __abs__(self) -> "TracedNumber":
        return TracedNumber(abs(self.array), self.parameter)

    def __repr__(self) -> str:
        return f"<traced {self.kind.__name__}>"

    @classmethod
    def __torch_function__(cls, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this makes PyTorch pass the call to `with_tensors`, and not reject it."""
        return NotImplemented


def _refuse(self: TracedNumber, *_: Any, **__: Any) -> Any:
    raise self.refusal()


def _binary(f: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            own = _tensor(self, [other])
            return f(other, own) if swapped else f(own, other)
        if not isinstance(other, int | float | complex):
            is_repeat = f is operator.mul and isinstance(other, list | tuple | str)
            return _refuse(self) if is_repeat else NotImplemented
        value = other.array if isinstance(other, TracedNumber) else other
        a, b = (value, self.array) if swapped else (self.array, value)
        is_whole_power = f is operator.pow and isinstance(self, int) and isinstance(other, int)
        if is_whole_power and not (type(b) is int and b >= 0):  # The sign decides the type.
            raise self.refusal()
        if (result := f(a, b)).dtype == bool:
            raise self.refusal()
        return TracedNumber(result, self.parameter)

    return method


for _name in _BINARY:
    setattr(TracedNumber, f"__{_name}__", _binary(getattr(operator, _name)))
    setattr(TracedNumber, f"__r{_name}__", _binary(getattr(operator, _name), swapped=True))
for _name in _COMPARISONS:
    setattr(TracedNumber, f"__{_name}__", _binary(getattr(operator, _name)))
for _name in (*_NEED_VALUES, "round", "trunc", "floor", "ceil"):
    setattr(TracedNumber, f"__{_name}__", _refuse)


def _tensor(number: TracedNumber, others: list[Any]) -> torch.Tensor:
    """A number never widens a tensor of its own kind, even one without axes."""
    dtype = torch.result_type(others[0] if others else number.kind(), number.kind())
    if len(others) != 1 or others[0].ndim:
        dtype = torch.result_type(number.kind(), number.kind())
    return varying(wrap(number.array.astype(jax_dtype(dtype)), dtype))


def with_tensors(f: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a PyTorch function, with a tensor for each traced number."""
    if not (numbers := leaves((args, kwargs), TracedNumber)):
        return args, kwargs
    name = getattr(f, "__name__", "").strip("_")
    is_listed = name in _ARITHMETIC or (name[:1] in "ri" and name[1:] in _ARITHMETIC)
    # A list of numbers is no tuple of indices, and `alpha` must be a number.
    if not is_listed or "alpha" in kwargs or any(isinstance(x, list) for x in args):
        raise numbers[0].refusal()
    others = [] if name.endswith("item") else leaves((args, kwargs))

    def convert(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(convert, x))
        return _tensor(x, others) if isinstance(x, TracedNumber) else x

    return convert(args), mapped(convert, kwargs, TracedNumber)


def check_exact_types(numbers: list[TracedNumber], modules: Iterable[torch.nn.Module]) -> None:
    """Refuses the numbers for which `type(x) is int` or the like would give another answer."""
    held = (x for module in modules for x in (type(module).forward, *vars(module).values()))
    functions = [x for x in held if inspect.isfunction(x)] if numbers else []
    for f in {*functions, *callees(functions)}:
        code = inspect.unwrap(f).__code__
        names = compared_with_types(code, False)
        is_any = is_users(f) and compares_unnamed_types(code)
        for number in (x for x in numbers if is_any or x.kind.__name__ in names):
            raise number.parameter.refusal(number.kind, f"`{f.__qualname__}` may test its `type`")


@contextlib.contextmanager
def blaming(numbers: list[TracedNumber]) -> Iterator[None]:
    """PyTorch's parser of arguments drops our refusal, and complains of the class."""
    try:
        yield
    except (TypeError, IndexError) as error:
        if not numbers or TracedNumber.__name__ not in str(error):
            raise
        raise next((x for x in numbers if x.was_needed), numbers[0]).refusal() from error
