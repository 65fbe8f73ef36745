"""The interface of an adapter, and which adapters are in use.

A release that its adapter does not fit gives a warning, and a harvest that runs it is refused.
"""

import contextlib
import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .._base import UnsupportedError, UsageError, caller
from .._jax import Monkeypatch

# From the module whose import shows that a framework is in use, to ours.
_ADAPTERS = {
    "equinox": "equinox",
    "flax.linen": "linen",
    "flax.nnx": "nnx",
    "haiku": "haiku",
    "keras": "keras",
    "ninjax": "ninjax",
}
_OLDEST = {"flax.nnx": "0.12.5", "keras": "3.8"}

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Update(NamedTuple):
    """A change to a model: `apply(value)` makes it. The value is a pytree.

    For a variable, `swap(other)` puts any object in the place of its value, and returns the value.
    `old` is the value that would change nothing, or None if there is none.
    """

    apply: Callable[[Any], Any]
    value: Any
    swap: Callable[[Any], Any] | None = None
    old: Any = None


class Terms(NamedTuple):
    """What `Framework.borrow` is given for one traced call.

    Attributes:
        holders: The framework's mutable objects that the call can reach.
        outside: The state of the trace around the new one.
        updates: Where the adapter lists the updates that it has undone.
        watch: Has writes to a dict or a list, and to those in it, become updates.
    """

    holders: Sequence[Any]
    outside: Any
    updates: list[Update]
    watch: Callable[[Any], None]


class Framework:
    """The adapter of one library. The defaults suit a library without mutable state.

    Attributes:
        library: The module that it adapts.
        errors: What it raises for an update from inside a transformation.
        cure: What to write instead, for the message of that refusal.
        holders: The classes of its mutable objects. Those that a call can reach are lent to the
            trace as they are, and never rebuilt as pytrees.
    """

    library = ""
    errors: tuple[type[Exception], ...] = ()
    cure = ""
    holders: tuple[type, ...] = ()

    def patches(self, rehearsed: Wrapper) -> Iterable[Monkeypatch]:
        """What the first harvest changes in the library: all of this, or none if a target is gone.

        `rehearsed(f)` is `f` without sites, for a run whose result the library discards.
        """
        return ()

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

    def members(self, model: Any) -> Iterable[tuple[str, Any]]:
        """The modules to which `add_scopes` gives scopes, with their paths."""
        return ()


def frameworks() -> list[Framework]:
    return [_adapter(theirs) for theirs in _ADAPTERS if sys.modules.get(theirs)]


@functools.cache
def _adapter(library: str) -> Framework:
    with tolerating(library):
        version = getattr(sys.modules[library.partition(".")[0]], "__version__", "")
        if version and _numbers(version) < _numbers(oldest := _OLDEST.get(library, "0")):
            raise ImportError(f"it is {version}, and the oldest that works is {oldest}")
        adapter = importlib.import_module(f"{__package__}.{_ADAPTERS[library]}").ADAPTER
        adapter.library = library
        return adapter
    return Framework()


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


# From each library whose adapter does not work, to the reason.
_unknown: dict[str, str] = {}


@contextlib.contextmanager
def tolerating(library: str) -> Iterator[None]:
    """A release that we do not know must not break the harvests of programs that only import it."""
    try:
        yield
    except Exception as error:
        _unknown[library] = f"jaxharvest does not know this release of {library}: {error}"
        warnings.warn(f"{_unknown[library]}. A harvest that runs it is refused.", stacklevel=1)


def refusing_unknown() -> contextlib.AbstractContextManager[None]:
    """Refuses code that calls a library with no working adapter."""
    return _watching_calls() if _unknown else contextlib.nullcontext()


@contextlib.contextmanager
def _watching_calls() -> Iterator[None]:
    files = {
        getattr(sys.modules.get(name), "__file__", None): why for name, why in _unknown.items()
    }
    reasons = {os.path.dirname(file) + os.sep: why for file, why in files.items() if file}
    errors: list[Exception] = []
    prefixes, previous = tuple(reasons), sys.getprofile()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (file := frame.f_code.co_filename).startswith(prefixes):
            why = next(why for folder, why in reasons.items() if file.startswith(folder))
            error = UnsupportedError(
                f"{why}. Its models could lose updates, masks or sites under a harvest. Install "
                f"a release that it knows, or a newer jaxharvest. (Called at {caller(folders())}.)"
            )
            errors.append(error)
            raise error

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if previous is not None and not callable(previous):
            previous.enable()  # It is `cProfile`'s.
    if errors:  # The function caught it.
        raise errors[0]


def refuse_torch(model: Any) -> None:
    """Raises for a PyTorch module, or a method of one."""
    model = getattr(model, "__self__", model)
    if isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise UsageError(
            f"`{type(model).__name__}` is a PyTorch module. Make a JAX function of it with `apply, "
            "weights = jh.interop.from_torch(module)`, whose submodules have scopes."
        )


def folders() -> tuple[str, ...]:
    """Where the frameworks' own code is. A line of the model that calls it says more."""
    modules = (sys.modules.get(name.partition(".")[0]) for name in (*_ADAPTERS, "torch"))
    files = (getattr(module, "__file__", None) for module in modules)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)
