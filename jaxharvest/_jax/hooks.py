"""Declares, installs and checks the patches that we make to JAX.

A patch that a new JAX no longer calls would fail silently. So patches come in hooks, each of which
has a tiny program that shows whether it works. A hook is either installed whole and working, or
not installed at all, and then the programs that need it are refused.
"""

import concurrent.futures
import contextlib
import dataclasses
import enum
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from .._base import UnsupportedError
from . import versions
from .jaxprs import Params
from .traces import option_set


class Monkeypatch(NamedTuple):
    """Replaces an attribute of `owner`, or its entry if it is a dict, with `wrap(original)`."""

    owner: Any
    key: Any
    wrap: Callable[[Any], Any]

    @classmethod
    def around(cls, owner: Any, key: Any, f: Callable[..., Any]) -> "Monkeypatch":
        """Has calls of the target go to `f(original, *args, **kwargs)`."""

        def wrap(original: Any) -> Any:
            def patched(*args: Any, **kwargs: Any) -> Any:
                return f(original, *args, **kwargs)

            return functools.update_wrapper(patched, original)

        return cls(owner, key, wrap)

    def get(self) -> Any:
        is_table = isinstance(self.owner, dict)
        return self.owner[self.key] if is_table else getattr(self.owner, self.key)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)


def apply_patches(patches: Iterable[Monkeypatch]) -> contextlib.ExitStack:
    """Applies all of them, or none if one fails. Closing the result takes them back."""
    changes = [(patch, old := patch.get(), patch.wrap(old)) for patch in patches]
    with contextlib.ExitStack() as undo:
        for patch, old, new in changes:
            patch.set(new)
            undo.callback(patch.set, old)
        return undo.pop_all()


class NeededBy(enum.Enum):
    NOTHING = enum.auto()  # Without the hook, programs are slower or fail loudly, but never wrong.
    EVERYTHING = enum.auto()  # Every use of the feature that installs the hook.


@dataclasses.dataclass(eq=False)
class Hook:
    """Patches that only work together.

    Attributes:
        subject: What they change in JAX, for error messages.
        patches: Finds their targets. It is called at installation, and may raise.
        check: Traces a tiny program that needs them, and says whether that came out right. A
            refusal of the program counts as right.
        needed_by: Which programs would be wrong without them. A function is shown each primitive
            that is bound, with its parameters, and returns the site to refuse, True or False.
        is_temporary: Whether the patches would slow plain JAX, and so hold only inside `applied`.
        works: None until it has been installed.
        failure: Why it does not work.
    """

    subject: str
    patches: Callable[[], Iterable[Monkeypatch]]
    check: Callable[[], bool]
    needed_by: Callable[[Primitive, Params], object] | NeededBy
    is_temporary: bool = False
    works: bool | None = None
    failure: str = ""
    _undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    _users: int = 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keeps a temporary hook's patches in place while any thread is in this block."""
        install(self)
        with _lock:
            self._undo = self._undo if self._users else apply_patches(self.patches())
            self._users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _install(self) -> None:
        self._undo.close()  # An earlier attempt may have been interrupted.
        try:
            self._undo = apply_patches(self.patches())
        except Exception as error:
            self.failure = f"has lost its target ({error.__cause__ or error!r})"
        else:
            if jax.__version__ not in versions.TESTED and not _passes(self.check):
                self.failure = "has no effect"
        if self.failure or self.is_temporary:
            self._undo.close()
        if self.failure and callable(self.needed_by):
            self._undo = apply_patches([Monkeypatch(Primitive, "bind", self._refusing)])
            if not _passes(self.check):  # This JAX also hides which programs need the hook.
                self._undo.close()
                self.needed_by = NeededBy.EVERYTHING
        self.works = not self.failure

    def _refusing(self, bind: Callable[..., Any]) -> Callable[..., Any]:
        def checked_bind(primitive: Primitive, /, *args: Any, **params: Any) -> Any:
            if callable(self.needed_by) and (site := self.needed_by(primitive, params)):
                raise self.refusal(site)
            return bind(primitive, *args, **params)

        return checked_bind

    def refusal(self, site: object = True) -> UnsupportedError:
        cause = f"it needs jaxharvest's hook into {self.subject}, which {self.failure}"
        return versions.unsupported("This program" if site is True else site, cause)


class _Checking(threading.local):
    is_running = False


_lock, _checking = threading.Lock(), _Checking()


def install(*hooks: Hook) -> None:
    """Installs those that are new. Raises if one has failed that `EVERYTHING` needs."""
    for hook in hooks:
        if hook.works or _checking.is_running:
            continue
        with _lock:
            if hook.works is None:
                _hide_our_frames()
                hook._install()
        if not hook.works and hook.needed_by is NeededBy.EVERYTHING:
            raise hook.refusal()


def _hide_our_frames() -> None:
    """Patches are on the stack of plain JAX code too, and must not pass for the user's line."""
    folder = os.path.dirname(__file__)
    for path in (folder, os.path.join(os.path.dirname(folder), "_host", "shadows.py")):
        source_info_util.register_exclusion(path)
        with contextlib.suppress(UnsupportedError):
            versions.private("traceback_util", "register_exclusion")(path)


def _passes(check: Callable[[], bool]) -> bool:
    """Runs it on a new thread, where none of the user's transformations or settings are active."""

    def run() -> bool:
        _checking.is_running = True
        with contextlib.ExitStack() as stack:
            for flag in ("disable_jit", "custom_jvp3", "custom_vjp3", "remat3", "scan3"):
                stack.enter_context(option_set(flag, False))
            try:
                return check()
            except Exception as error:
                return isinstance(error, UnsupportedError)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
