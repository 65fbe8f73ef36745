"""Traces a call with whatever arguments it takes, and later runs it from the edited jaxpr."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._compat import Jaxpr
from .._errors import NEEDS_VALUES, UnsupportedError, caller
from .._frameworks.layers import mask_of, with_mask
from .._frameworks.loans import Loan
from .._frameworks.reach import reachable
from .._harvest.site import can_hold
from .._interpreter.frame import as_jax_array
from .._trees import is_jax_array, is_numpy_array, pairs_of_containers, partition


class Traced:
    """A call of `f`.

    Attributes:
        ages: For each input of the jaxpr, a key that sorts likelier activations last.
    """

    jaxpr: Jaxpr
    ages: tuple[Any, ...]

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._loan = Loan(f, args, kwargs)
        self._call = lambda xs: f(
            *xs[: len(args)], **dict(zip(kwargs, xs[len(args) :], strict=True))
        )
        # The last positional argument is the likeliest to be data. Keywords are masks and the like.
        self._values = [*args, *kwargs.values()]
        self._ranks = [*range(len(args)), *range(-1, -1 - len(kwargs), -1)]

        # Arithmetic on NumPy arrays and Python numbers leaves no equation, so they are traced too
        # if `f` allows. Integers are sizes and axes, unless there is nothing else to compute on.
        arrays, _ = partition(self._values, _is_array)
        kinds = [_kind_of_number(x) for x in self._values]
        traced = "fc" if arrays or {"f", "c"} & set(kinds) else "iu"
        numbers = [kind is not None and kind in traced for kind in kinds]
        if any(numbers) or any(map(is_numpy_array, arrays)):
            with contextlib.suppress(
                TypeError, ValueError, IndexError, AttributeError, AssertionError
            ):
                self._trace(_is_array, numbers)
                return
        try:
            self._trace(is_jax_array, [False] * len(kinds))
        except NEEDS_VALUES as error:
            raise _untraceable(error) from error

    def _trace(self, wanted: Callable[[Any], bool], numbers: Sequence[bool]) -> None:
        loan, values = self._loan, self._values
        parts = [
            partition(x, (lambda _: True) if is_number else wanted, loan.holds)
            for x, is_number in zip(values, numbers, strict=True)
        ]
        self._operands = [leaf for leaves, _ in parts for leaf in leaves]
        self.ages = tuple(
            (not is_number, leaf is x, -len(leaves), rank, i)  # Parameters come in large trees.
            for x, is_number, rank, (leaves, _) in zip(
                values, numbers, self._ranks, parts, strict=True
            )
            for i, leaf in enumerate(leaves)
        )

        def flat(*leaves: Any) -> list[Any]:
            remaining = map(with_mask, leaves, map(mask_of, self._operands))
            copies = [rebuild(remaining) for _, rebuild in parts]
            pairs = itertools.chain(*map(pairs_of_containers, copies, values))
            result = loan.call(lambda: self._call(copies), pairs)
            outs, self._rebuild = partition(result, _is_tracer, loan.holds)
            masks, self._rebuild_masks = partition([*map(mask_of, outs)], _is_tracer)
            return [*masks, *outs]

        with _compat.keeping_scopes(True):
            self.jaxpr = _with_room(_compat.trace, flat, [jax.typeof(x) for x in self._operands])

    def run(self, jaxpr: Jaxpr) -> Any:
        """Evaluates a jaxpr of the same type, and gives models their updates."""
        with self._loan.pending():
            outs = map(as_jax_array, _with_room(_compat.evaluate, jaxpr, *self._operands))
        out, updates = self._rebuild([with_mask(next(outs), m) for m in self._rebuild_masks(outs)])
        self._loan.repay(updates)
        if any(_is_tracer(x) and not _compat.is_alive(x) for x in reachable(out)):
            raise UnsupportedError(
                "The tapped function returns arrays inside an object that is no pytree, where "
                "`tap` cannot put their values. Return them in a tuple or a dict, or register the "
                f"class with `jax.tree_util`. (Called at {caller()}.)"
            )
        return out


def _with_room(f: Callable[..., Any], *args: Any) -> Any:
    return f(*args)


# CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that calls cross the
# end of another. A model's deep calls may do that for every operation, which doubles the time to
# trace it. A frame of just over 128 KiB gets a chunk of 256 KiB, with room for all of those.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**14)


def _kind_of_number(x: Any) -> str | None:
    """NumPy's letter for the dtype of a Python or NumPy scalar."""
    is_number = type(x) in (int, float, complex) or isinstance(x, np.generic | np.ndarray)
    return np.asarray(x).dtype.kind if is_number and np.ndim(x) == 0 and _fits(x) else None


def _fits(x: Any) -> bool:
    """Whether JAX's dtype keeps its integers, and the units of a float such as a timestamp."""
    dtype = np.asarray(x).dtype
    if dtype.kind not in "iuf" or (narrow := jax.dtypes.canonicalize_dtype(dtype)) == dtype:
        return True
    if dtype.kind in "iu":
        return can_hold(narrow, x)
    return np.ndim(x) > 0 or abs(x) < 2 ** (np.finfo(narrow).nmant + 1)


def _is_array(x: Any) -> bool:
    return is_jax_array(x) or (is_numpy_array(x) and _fits(x))


def _is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_jax_array(x)


def _untraceable(error: Exception) -> Exception:
    """A refusal that is also JAX's own error, which code written for `jit` may catch."""
    kind = type("UntraceableError", (UnsupportedError, type(error)), {"__init__": _plain_init})
    return kind(
        "`tap` has to trace its function, as `jit` does, but this one needs the value of an array. "
        "Use `jax.lax.cond` and the like, or tap only the part that can be traced. "
        f"(Called at {caller()}.) JAX said: {error}"
    )


def _plain_init(self: Exception, message: str) -> None:
    Exception.__init__(self, message)
