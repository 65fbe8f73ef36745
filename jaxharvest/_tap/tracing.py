"""Traces a call with whatever arguments it takes, and later runs it from the edited jaxpr."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._compat import Jaxpr
from .._errors import NEEDS_VALUES, UnsupportedError, caller
from .._frameworks.loans import Loan
from .._frameworks.reach import reachable
from .._trees import is_jax_array, is_numpy_array, partition


class Traced:
    """A call of `f`.

    Attributes:
        ages: For each input of the jaxpr, a key that sorts likelier activations last.
    """

    jaxpr: Jaxpr
    ages: tuple[Any, ...]

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]):
        # Arithmetic on NumPy arrays and Python numbers leaves no equation, so they are traced too
        # if `f` allows. Integers are sizes and axes, unless there is nothing else to compute on.
        self._loan = Loan(f, args, kwargs)
        arrays, _ = partition((args, kwargs), _is_array)
        numbers = (float, complex) if arrays or any(type(x) is float for x in args) else (int,)
        loose = [isinstance(x, np.floating) or type(x) in numbers for x in args]
        if any(loose) or any(map(is_numpy_array, arrays)):
            try:
                self._trace(f, args, kwargs, _is_array, loose)
                return
            except (TypeError, ValueError, IndexError, AttributeError, AssertionError):
                pass
        try:
            self._trace(f, args, kwargs, is_jax_array, [False] * len(args))
        except NEEDS_VALUES as error:
            raise _untraceable(error) from error

    def _trace(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        wanted: Callable[[Any], bool],
        loose: Sequence[bool],
    ) -> None:
        loan = self._loan
        parts = [
            partition(x, (lambda _: True) if traced else wanted, loan.holds)
            for x, traced in zip([*args, *kwargs.values()], [*loose, *[False] * len(kwargs)])  # noqa: B905
        ]
        self._operands = [leaf for leaves, _ in parts for leaf in leaves]
        # Parameters come in trees, and by convention before the data.
        self.ages = tuple(
            (leaves[0] is x, -len(leaves), -_precedence(i, len(args)), j)
            for i, (x, (leaves, _)) in enumerate(zip([*args, *kwargs.values()], parts, strict=True))
            for j in range(len(leaves))
        )

        def flat(*leaves: Any) -> list[Any]:
            remaining = iter(leaves)
            values = [rebuild(remaining) for _, rebuild in parts]
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            result = loan.call(lambda: f(*values[: len(args)], **keywords))
            outs, self._rebuild = partition(result, _is_tracer, loan.holds)
            return outs

        with _compat.keeping_scopes(True):
            self.jaxpr = _compat.trace(flat, [jax.typeof(x) for x in self._operands])

    def run(self, jaxpr: Jaxpr) -> Any:
        """Evaluates a jaxpr of the same type, and gives models their updates."""
        outs = _compat.evaluate(jaxpr, *self._operands)
        out, updates = self._rebuild(x if is_jax_array(x) else jax.numpy.asarray(x) for x in outs)
        self._loan.repay(updates)
        if any(_is_tracer(x) and not _compat.is_alive(x) for x in reachable(out)):
            raise UnsupportedError(
                "The tapped function returns arrays inside an object that is no pytree, where "
                "`tap` cannot put their values. Return them in a tuple or a dict, or register the "
                f"class with `jax.tree_util`. (Called at {caller()}.)"
            )
        return out


def _precedence(position: int, positional: int) -> int:
    """The last positional argument comes first, and keywords, such as masks, after all those."""
    return positional - 1 - position if position < positional else position


def _is_array(x: Any) -> bool:
    return is_jax_array(x) or is_numpy_array(x)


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
