"""Where an operation is in the user's program, and the report that `first_nan` returns."""

import dataclasses
import linecache
from typing import Any, NamedTuple

from .. import _jax
from .._base import is_installed

_RECOMPUTED = "rematted_computation"  # JAX's scope for a forward pass that runs again.


class Origin(NamedTuple):
    """An operation that may make a NaN.

    Attributes:
        lines: `file:line` of the calls around it, innermost first, without JAX's and ours.
        backward: Whether it is in a backward pass, or None if only its callers can tell.
    """

    primitive: str = ""
    lines: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    backward: bool | None = None
    argument: str | None = None

    @classmethod
    def of(cls, eqn: Any) -> "Origin":
        """The origin of an equation, relative to the jaxpr that holds it."""
        scopes = tuple(entry.name for entry in _jax.name_stack(eqn) if _jax.is_scope(entry))
        if eqn.primitive.name == "remat2" and eqn.params["differentiated"]:
            scopes = _said_once(scopes)
        backward = False if _RECOMPUTED in scopes else _jax.is_transposed(eqn) or None
        scopes = tuple(scope for scope in scopes if scope != _RECOMPUTED)
        return cls(eqn.primitive.name, _jax.own_lines(eqn), scopes, backward)

    def source(self, call: str) -> str:
        """The user's innermost line. `call` stands in if there is none."""
        return next((line for line in self.lines if not is_installed(line)), call)

    def within(self, outer: "Origin") -> "Origin":
        lines, scopes = self.lines + outer.lines, outer.scopes + self.scopes
        backward = outer.backward if self.backward is None else self.backward
        return Origin(self.primitive, lines, scopes, backward)


def _said_once(scopes: tuple[str, ...]) -> tuple[str, ...]:
    """Under a derivative, JAX lists a checkpoint's scopes twice. This drops the second copy."""
    for size in range(len(scopes) // 2, 0, -1):
        for end in range(len(scopes) - size, size - 1, -1):
            if scopes[end - size : end] == scopes[-size:]:
                return scopes[:end]
    return scopes


@dataclasses.dataclass(frozen=True, repr=False)
class NanReport:
    """Where a NaN was made. It prints as a few lines.

    Attributes:
        primitive: The name of the operation, such as `"log"`. It is `"argument"` for a NaN that was
            passed in, and `"constant"` for one that is written in the code or closed over.
        source: `"file:line"` of the operation: the innermost line outside installed libraries.
        scope: The `jax.named_scope`s around it, joined by slashes.
        steps: The index of each `scan` and `while_loop` around it, outermost first.
        backward: Whether it is in a backward pass. `source` is then the line being differentiated.
        argument: Which argument holds it, as `"args[0]['w']"`, or None.
        error: What the function raised, or None.
    """

    primitive: str
    source: str
    scope: str
    steps: tuple[int, ...]
    backward: bool
    argument: str | None
    error: Exception | None
    _what: str
    _reaches: str
    _innermost: str
    _last: str = ""

    def __repr__(self) -> str:
        if self.argument:
            title = f"{self._what} was passed in: the argument {self.argument} holds it."
        elif self.primitive == "constant":
            title = f"{self._what} is a constant: a function's answer to invalid input, or a value "
            title += "that is written in the code, closed over, or from NumPy."
        else:
            title = f"{self._what} was made by `{self.primitive}`"
            title += ", in the backward pass." if self.backward else "."
        file, _, number = self.source.rpartition(":")
        rows = {
            "source": self.source,
            "code": linecache.getline(file, int(number)).strip() if number.isdigit() else "",
            "inside": self._innermost * (self._innermost != self.source),
            "scope": self.scope,
            "steps": ", ".join(map(str, self.steps)),
            "reaches": self._reaches,
            "last": self._last,
        }
        return "\n".join([title, *(f"  {name:8} {text}" for name, text in rows.items() if text)])

    def with_last(self, last: "NanReport") -> "NanReport":
        """Adds the last NaN to reach the same check, which shows if a loop got over this one."""
        steps = f", at steps {', '.join(map(str, last.steps))}" * bool(last.steps)
        other = f"made by `{last.primitive}` at {last.source}{steps}"
        alone = "this one: no later step made another that reaches the check"
        return dataclasses.replace(self, _last=alone if last == self else other)


def report(
    origin: Origin,
    steps: tuple[int, ...],
    what: str,
    reaches: str,
    error: Exception | None,
    call: str,
) -> NanReport:
    source, scope = origin.source(call), "/".join(origin.scopes)
    fields = (origin.primitive, source, scope, steps, bool(origin.backward), origin.argument, error)
    return NanReport(*fields, what, reaches, next(iter(origin.lines), source))
