"""Records the results of callbacks, so that a replay does not repeat their effects."""

import collections
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class CallbackRecord(NamedTuple):
    """One call of a callback. It has no `results` if it raised."""

    callback: Any
    digest: bytes
    results: list[Any] | None


def _digest(args: Sequence[Any]) -> bytes:
    return hashlib.blake2b(b"".join(np.asarray(x).tobytes() for x in args), digest_size=16).digest()


def logged(calls: list[CallbackRecord], callback: Any, run: Callable[..., Any], *args: Any) -> Any:
    """Calls `run`, which is `callback` or a wrapper of it, and adds a record to `calls`."""
    copies = None
    try:
        results = run(*args)
        copies = [np.array(x) for x in results or ()]
        return results
    finally:
        calls.append(CallbackRecord(callback, _digest(args), copies))


class _Queue:
    """The calls of one callback. Devices run in any order, so calls are matched by operands."""

    def __init__(self, calls: Sequence[CallbackRecord]) -> None:
        self._left = collections.OrderedDict(enumerate(calls))
        self._like: dict[bytes, list[int]] = collections.defaultdict(list)
        for i, call in reversed(self._left.items()):
            self._like[call.digest].append(i)

    def take(self, digest: bytes) -> CallbackRecord | None:
        while self._like.get(digest):
            if call := self._left.pop(self._like[digest].pop(), None):
                return call
        # The replay may round the operands differently. Then the order of calls decides.
        return self._left.popitem(last=False)[1] if self._left else None


class Playback:
    """Answers for the callbacks of the equation that is being replayed.

    Attributes:
        missed: Whether a callback with effects was asked for more answers than it gave.
    """

    def __init__(self) -> None:
        self.start(())

    def start(self, calls: Sequence[CallbackRecord]) -> None:
        self.missed, self._calls = False, calls
        self._queues: dict[int, _Queue] = {}

    def answer(self, eqn: Any, *args: Any) -> Any:
        callback = eqn.params["callback"]
        if id(callback) not in self._queues:
            # Outside `jit`, JAX may have run the executable of an equal callback.
            own = [call for call in self._calls if call.callback is callback]
            own = own or [call for call in self._calls if call.callback == callback]
            self._queues.setdefault(id(callback), _Queue(own))
        call = self._queues[id(callback)].take(_digest(args))
        if call is None and not eqn.effects:  # The compiler had dropped it.
            return callback(*args)
        if call is None:
            self.missed |= bool(eqn.outvars)
            return [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        if call.results is None:
            raise RuntimeError("This is the call at which the callback raised.")
        return call.results
