"""The interface of a framework's adapter, and which of them are in use."""

import contextlib
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

# From the module whose import shows that a framework is in use, to ours.
_ADAPTERS = {
    "equinox": "equinox",
    "flax.linen": "linen",
    "flax.nnx": "nnx",
    "haiku": "haiku",
    "keras": "keras",
    "ninjax": "ninjax",
}

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Update(NamedTuple):
    """A change to a model: `apply(value)` makes it. The value is a pytree.

    For a variable, `swap(other)` puts any object in the place of its value, and returns that.
    """

    apply: Callable[[Any], Any]
    value: Any
    swap: Callable[[Any], Any] | None = None


class Terms(NamedTuple):
    """What an adapter is given for one trace.

    Attributes:
        holders: Those of its mutable objects that the call can reach.
        outside: The state of the trace around the new one.
        watch: Has writes to a dict or a list, and to those in it, become updates.
    """

    holders: Sequence[Any]
    outside: Any
    updates: list[Update]
    watch: Callable[[Any], None]


class Framework:
    """The defaults are those of a library without state.

    Attributes:
        errors: What it raises for an update from inside a transformation.
        cure: The form that works instead.
        holders: The classes of its mutable objects. Those that a call can reach are lent to the
            trace as they are, and never rebuilt as pytrees.
    """

    errors: tuple[type[Exception], ...] = ()
    cure = ""
    holders: tuple[type, ...] = ()

    def install(self, rehearsed: Wrapper) -> None:
        """Runs once. `rehearsed(f)` is `f` without sites, for a run whose result is discarded."""

    def borrow(self, terms: Terms) -> contextlib.AbstractContextManager[Any]:
        """Lets code in a new trace update models, then undoes that and lists the updates."""
        return contextlib.nullcontext()

    def sharing_updates(self, original: Any, copy: Any) -> contextlib.AbstractContextManager[Any]:
        """Passes updates on from a pytree that JAX has rebuilt to the one that it was given."""
        return contextlib.nullcontext()

    def mask_of(self, array: Any) -> Any:
        return None

    def set_mask(self, array: Any, mask: Any) -> None:
        pass

    def check_returned(self, args: Any) -> Callable[[Any], None]:
        """Returns a check that a call's result holds every update to the models in `args`."""
        return lambda result: None

    def add_scopes(self, model: Any) -> Any:
        return model


def frameworks() -> list[Framework]:
    return [_adapter(theirs) for theirs in _ADAPTERS if sys.modules.get(theirs)]


@functools.cache
def _adapter(library: str) -> Framework:
    with tolerating(library):
        return importlib.import_module(f"{__package__}.{_ADAPTERS[library]}").ADAPTER
    return Framework()


@contextlib.contextmanager
def tolerating(library: str) -> Iterator[None]:
    """A release that we do not know must not break the harvests of programs that only import it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        message = f"jaxharvest does not know this release of {library}, and cannot guard its state"
        warnings.warn(f"{message}: {error}", stacklevel=1)


def folders() -> tuple[str, ...]:
    """Where the frameworks' own code is. A line of the model that calls it says more."""
    modules = (sys.modules.get(name.partition(".")[0]) for name in _ADAPTERS)
    files = (getattr(module, "__file__", None) for module in modules)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)
