"""Counts the operations that a compiled replay has executed. That count is the *time*.

Given a target time, it also notes which operation ran then, and at which step of each loop.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._base import UnsupportedError
from .._interpreter import brought_here
from .labels import LAST_TIME
from .report import Origin

_MOST_LOOPS = 63


class Reading(NamedTuple):
    """What a loop carries of a clock.

    Attributes:
        found: The index of the origin that ran at the target time, then the indices of its loops,
            padded with -1.
    """

    now: Any
    found: Any

    @classmethod
    def at(cls, now: int) -> "Reading":
        return cls(np.int32(now), np.full(1 + _MOST_LOOPS, -1, np.int32))

    def decoded(self, origins: Sequence[Origin]) -> tuple[Origin, tuple[int, ...]] | None:
        number, *steps = np.asarray(self.found).tolist()
        return None if number < 0 else (origins[number], tuple(i for i in steps if i >= 0))


@dataclasses.dataclass
class Clock:
    """The clock of one body.

    Operations in straight-line code are counted while tracing, so the compiled program updates the
    time only once for each such stretch.

    Attributes:
        origins: Every operation that has been traced, in any body.
        steps: The indices of the loops around the body.
        stride: The number of devices. Their times interleave, so that no two are equal.
    """

    origins: list[Origin]
    target: Any
    reading: Reading
    steps: tuple[Any, ...] = ()
    stride: int = 1
    _ticks: int = 0

    def tick(self, origin: Origin) -> Any:
        """The time of the next operation."""
        self.origins.append(origin)
        self._ticks += 1
        now = brought_here(self.reading.now)
        return jnp.minimum(now + (self._ticks - 1) * self.stride, LAST_TIME)

    def read(self) -> Reading:
        """Adds the operations since the last reading to the time, and looks for the target."""
        self.reading = brought_here(self.reading)
        if self._ticks:
            target, steps = brought_here((self.target, self.steps))
            (now, found), first = self.reading, len(self.origins) - self._ticks
            if len(self.steps) > _MOST_LOOPS:
                raise UnsupportedError(f"`first_nan` follows at most {_MOST_LOOPS} nested loops.")
            span, offset = self._ticks * self.stride, target - now
            is_here = (offset >= 0) & (offset < span) & (offset % self.stride == 0)
            here = jnp.stack([first + offset // self.stride, *steps]).astype(np.int32)
            here = jnp.pad(here, (0, _MOST_LOOPS - len(self.steps)), constant_values=-1)
            now = jnp.minimum(now + span, LAST_TIME)
            self.reading, self._ticks = Reading(now, jnp.where(is_here, here, found)), 0
        return self.reading

    def inside(self, reading: Reading, *step: Any) -> "Clock":
        return Clock(self.origins, self.target, reading, (*self.steps, *step), self.stride)
