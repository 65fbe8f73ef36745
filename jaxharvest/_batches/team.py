"""The processes of a `jax.distributed` job that share some batches, and how they keep in step."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from .. import _jax
from .._base import BatchError
from .reaping import END

_CALLS = itertools.count()
# In seconds: for the others to start, to finish a step, and to stop after a failure.
_START, _STEP, _STOP = 600, 7 * 24 * 3600, 60


class Team:
    """The processes that call `taker` with one `goal`, such as a folder. Alone, each is a team.

    Attributes:
        rank: This process's place. The first shows the progress, and writes a store's manifest.
    """

    def __init__(self, taker: str, goal: str) -> None:
        self._taker = taker
        self._members: Sequence[int] = range(jax.process_count())
        self._call, self._round, self._broken = next(_CALLS), 0, False
        goals = self.exchange(goal, _START)
        self._members = [i for i, other in enumerate(goals) if other == goal]
        self.rank, self.size = self._members.index(jax.process_index()), len(self._members)

    def exchange(self, value: Any, seconds: int = _STEP) -> list[Any]:
        """Every member's value, once all have one. Raises if one has failed instead."""
        messages = self._swap({"value": value}, seconds)
        for member, message in zip(self._members, messages, strict=True):
            if "error" in message:
                self._broken = True
                raise BatchError(f"`{self._taker}` failed in process {member}: {message['error']}")
        return [message["value"] for message in messages]

    def all_have(self, batch: Any, news: Any = None) -> tuple[bool, list[Any]]:
        """Whether there is another batch, and every member's `news`."""
        ended, told = zip(*self.exchange([batch is END, news]), strict=True)
        if len(set(ended)) > 1:
            raise BatchError("Some processes have run out of batches before the others.")
        return batch is not END, list(told)

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Has a failure in this block end the others' next `exchange`, so none waits for ever."""
        try:
            yield
        except BaseException as error:
            if not self._broken:
                self._broken = True
                with contextlib.suppress(Exception):
                    self._swap({"error": repr(error)}, _STOP)
            raise

    def leave(self, count: int = 0) -> list[int]:
        """Waits for the others, though not for long after a failure.

        Returns each member's count, or zeros where that cannot be learnt.
        """
        with contextlib.suppress(*[Exception] * self._broken):
            messages = self._swap({"count": count}, _STOP if self._broken else _STEP)
            return [message.get("count", 0) for message in messages]
        return [0] * self.size

    def _swap(self, message: Any, seconds: int) -> list[Any]:
        if len(self._members) == 1:
            return [message]
        keys, self._round = _jax.shared_keys(), self._round + 1

        def key(member: int, age: int = 0) -> str:
            return f"jaxharvest/{self._call}/{self._round - age}/{member}"

        keys.key_value_set(key(jax.process_index()), json.dumps(message))
        try:
            texts = [keys.blocking_key_value_get(key(i), 1000 * seconds) for i in self._members]
        except jax.errors.JaxRuntimeError as error:
            self._broken = True
            raise BatchError(
                f"Under `jax.distributed` every process must call `{self._taker}`, but one did not "
                "answer."
            ) from error
        if self._round > 2:  # All have read the last round. The first stays, for other teams.
            keys.key_value_delete(key(jax.process_index(), age=1))
        return list(map(json.loads, texts))
