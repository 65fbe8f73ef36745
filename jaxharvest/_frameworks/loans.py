"""A model that updates itself gets its updates, or the call is refused. None is ever lost.

A harvest has no tracers of its own, so under it a model behaves as it does outside. `tap`, `sites`
and `reap_grads` do trace, and take a `Loan` of the models: inside the trace a model updates itself,
that is undone, and the new values leave the trace as further results, to be assigned outside.
"""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from .. import _jax
from .._base import Setting, UnsupportedError, caller
from .containers import Containers
from .reach import reachable
from .registry import (
    Framework,
    Terms,
    Update,
    Wrapper,
    folders,
    frameworks,
    refusing_unknown,
    tolerating,
)

# Whether a harvest is running.
guarded = contextvars.ContextVar("guarded", default=False)

_installed: set[Framework] = set()
_installing = threading.Lock()


def install_adapters(rehearsed: Wrapper) -> None:
    """Patches the frameworks that have been imported since the last call."""
    for framework in set(frameworks()) - _installed:
        with _installing:
            if framework not in _installed:
                with tolerating(framework.library):
                    _jax.apply_patches(framework.patches(rehearsed))
                _installed.add(framework)


def trace_state() -> Any:
    return get_opaque_trace_state(convention="jaxharvest")


def refusal(cause: str, cure: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model updates its own state where the update cannot be kept: {cause.rstrip('.')}. "
        f"(Called at {caller(folders())}.) {cure}"
    )


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    """Around a harvest: refuses an update that would be lost or leave a tracer in a model."""
    try:
        with Setting(guarded, True), refusing_unknown():
            yield
    except Exception as error:
        for framework in frameworks():
            if isinstance(error, framework.errors):
                raise refusal(str(error).split(" (http")[0], framework.cure) from error
        raise


def watched(f: Callable[..., Any]) -> Callable[..., Any]:
    """If JAX calls `f`, it passes copies of models. This checks that `f` returns their updates."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _jax.is_transforming(sys._getframe(1)):
            return f(*args, **kwargs)
        checks = [framework.check_returned((args, kwargs)) for framework in frameworks()]
        result = f(*args, **kwargs)
        for check in checks:
            check(result)
        return result

    return wrapper


class _Pending:
    """Stands in for the value of a variable whose update is still being computed."""

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise refusal(
            "a plant uses a variable that the tapped function updates",
            "Give the plant a layer of its own, or read the variable before the call.",
        )

    __getattr__ = __getitem__ = __array__ = __neg__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __rpow__ = refuse


_PENDING = _Pending()


class Loan:
    """The models that a call can reach from its function and arguments. Made outside the trace."""

    def __init__(self, f: Any, args: Any, kwargs: Any) -> None:
        kinds = tuple(kind for framework in frameworks() for kind in framework.holders)
        reached = reachable((f, args, kwargs), kinds, functions=True) if kinds else ()
        self._holders = {id(node): node for node in reached if issubclass(type(node), kinds)}
        self._roots, self._outside = (f, *args, *kwargs.values()), trace_state()
        self._restored: set[int] = set()
        self._updates: list[Update] = []

    def holds(self, node: Any) -> bool:
        """Whether it is updated in place, and so must not be rebuilt."""
        return id(node) in self._holders or id(node) in self._restored

    def call(
        self, f: Callable[[], Any], copies: Iterable[tuple[Any, Any]] = (), closures: bool = False
    ) -> tuple[Any, list[Any]]:
        """Returns the result and the updates, inside the trace. The models stay as they were.

        `copies` are the containers that `f` gets in the place of others, each with its original.
        With `closures`, writes to what the user's functions close over count as updates too.
        """
        updates: list[Update] = []
        containers = Containers()
        for copy, original in copies:
            containers.watch(copy, original)
        containers.watch(self._roots)
        containers.watch_closures(self._roots if closures else ())
        with guarding(), containers.collecting(updates), contextlib.ExitStack() as stack:
            for framework in frameworks():
                own = [x for x in self._holders.values() if issubclass(type(x), framework.holders)]
                terms = Terms(own, self._outside, updates, containers.watch)
                stack.enter_context(framework.borrow(terms))
            out = f()
        self._restored = containers.restored
        self._updates = [update._replace(value=None) for update in updates]
        return out, [update.value for update in updates]

    def replaced(self) -> list[Any]:
        """For each update, the value that would change nothing, or None."""
        return [update.old for update in self._updates]

    @contextlib.contextmanager
    def pending(self) -> Iterator[None]:
        """While the traced call runs, refuses a plant that reads a variable that it updates."""
        swaps = [(u.swap, u.swap(_PENDING)) for u in self._updates if u.swap]
        try:
            yield
        finally:
            found = [swap(value) for swap, value in swaps]
        if any(value is not _PENDING for value in found):
            _PENDING.refuse()

    def repay(self, values: Sequence[Any]) -> None:
        """Makes the updates, outside the trace."""
        with guarding():
            for update, value in zip(self._updates, values, strict=True):
                update.apply(value)


@contextlib.contextmanager
def sharing_updates(original: Any, copy: Any) -> Iterator[None]:
    """Passes the updates of a model that JAX has rebuilt on to the original."""
    with contextlib.ExitStack() as stack:
        for framework in frameworks():
            stack.enter_context(framework.sharing_updates(original, copy))
        yield


@contextlib.contextmanager
def unchanged(state: Callable[[], Any], cause: str, cure: str) -> Iterator[None]:
    """Refuses code that puts a tracer in `state()`, for libraries whose state we cannot update."""
    before = jax.tree.leaves(state())
    yield
    kept = set(map(id, before))
    if any(isinstance(x, jax.core.Tracer) and id(x) not in kept for x in jax.tree.leaves(state())):
        raise refusal(cause, cure)
