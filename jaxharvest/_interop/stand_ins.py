"""Tells an adapter whether the library that calls it will keep the log-determinant.

For an invalid value, `inverse_and_log_det` gives a finite stand-in, which only a log-determinant of
minus infinity marks. distrax and flowjax define `inverse` as the first half of that pair, and would
hand the stand-in on unmarked. So an adapter looks for such a method on the call stack, and then
gives NaN. A wrapper could not say so, since a coupling may make the first adapter inside the call.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import jax

_dropping: set[CodeType] = set()
# Its value is never read. It only keeps the traces of the two kinds of call apart in JAX's caches.
_cache_key: Any = jax.make_user_context(False)


def drops_log_det() -> bool:
    return any(frame.f_code in _dropping for frame, _ in traceback.walk_stack(sys._getframe()))


def note_dropping(owner: type, *names: str, bijector: type) -> None:
    """Records methods that drop the log-determinants of a library's `bijector` class.

    A user's subclass may call an adapter inside `jit`, which would reuse a trace that holds
    stand-ins. So while there is such a subclass, these methods trace under a cache key of their
    own. The libraries' own classes cache no traces.
    """
    known = {bijector.__module__.partition(".")[0], __name__.partition(".")[0]}

    def is_extended(cls: type) -> bool:
        foreign = cls.__module__.partition(".")[0] not in known
        return foreign or any(map(is_extended, cls.__subclasses__()))

    def keyed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _cache_key(is_extended(bijector)):
                return method(*args, **kwargs)

        return call

    for name in names:
        method = getattr(owner, name)
        _dropping.add(inspect.unwrap(method).__code__)
        setattr(owner, name, keyed(method))
