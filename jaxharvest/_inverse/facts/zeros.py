"""Finds the factors that are zero, and so stop one element from depending on another.

Zeros come from constants, from traced boolean masks, and from *buried* elements: those that a mask
has set to a huge negative number, or added one to, so that their exponential underflows. That a
buried element vanishes is not proved, since the other scores may be huge too. So each use of it is
noted as a *claim*, which `execution/claims.py` checks when the program runs.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..graph.graph import Graph, Op, Var, is_float
from ..graph.links import Copies, along
from ..graph.masks import ALL, NONE, Mask, compress, ranked
from ..graph.rule import rule_of
from .bounds import bounds, is_real
from .constants import cases, fixed
from .intervals import array_module

# The exponential of a number this far below zero underflows in every precision.
_DEEP = 1000
# How many operations are searched, from a factor back to its mask.
_DEPTH = 12
VANISHING = ("exp", "exp2", "logistic")


class Reach(enum.IntEnum):
    """How far masks are followed. Each level includes those before it."""

    # Into known factors, as in a masked linear layer. That makes no claims.
    KNOWN = 0
    # Into factors that depend on the unknown, as attention weights do.
    WEIGHTS = 1
    # Buried scores also have no effect on a maximum or an exponential, as an added mask needs.
    SCORES = 2


class ZeroClaim(NamedTuple):
    """An operation gives the same result if these `elements` of an operand are set to `value`."""

    operand: int
    elements: Any
    value: float


class Zeros:
    """Finds where variables may be nonzero, as boolean arrays. None stands for anywhere.

    A traced float is never looked at, since its zeros have gradients. Which masks are consulted,
    and which operations get claims, does not depend on the masks' values.

    Attributes:
        masks: The traced boolean variables that this needs, with their values. If none were given,
            they are collected, and each is taken to be `guess` throughout.
        known: Whether a variable that depends on the input has been solved for.
        claims: What the answers so far have taken for granted, by operation and operand.
        bodies: For each `scan` that was followed, its body and what was found there.
    """

    def __init__(
        self,
        masks: Mapping[Var, Any] | None = None,
        known: Callable[[Var], bool] = lambda var: False,
        reach: Reach = Reach.KNOWN,
        guess: bool = True,
    ) -> None:
        self.masks, self.known, self.reach = dict(masks or {}), known, reach
        self._guess = None if masks else np.array(guess)
        self.claims: dict[Op, dict[int, ZeroClaim]] = {}
        self.bodies: dict[Op, tuple[Graph, Zeros]] = {}
        self._unproved = set[Var]()
        self._support = functools.cache(self._find_support)
        self._buried = functools.cache(self._find_buried)
        self.predicate = functools.cache(self._find_predicate)

    @property
    def claimed(self) -> list[Op]:
        """The operations that have claims, or whose bodies do."""
        return [*self.claims, *(op for op, (_, inner) in self.bodies.items() if inner.claimed)]

    def with_masks(self, values: Sequence[Any]) -> "Zeros":
        """The same search again, with these values of the traced `masks` in place of a guess."""
        masks = dict(zip(self.masks, map(jnp.asarray, values), strict=True))
        return Zeros(masks, self.known, self.reach)

    def factor(self, op: Op, i: int) -> Any:
        """Where an operand of a product may be nonzero."""
        support = self._support(op.ins[i], _DEPTH)
        if op.ins[i] in self._unproved:
            self.claims.setdefault(op, {}).setdefault(i, ZeroClaim(i, ~support, 0))
        return support

    def ignored(self, op: Op) -> Any:
        """The elements that have no effect on a maximum or an exponential, if there are any."""
        if self.reach < Reach.SCORES or (buried := self._buried(op.ins[0], _DEPTH)) is None:
            return None
        if op.name == "reduce_max" and not self._is_guessing:
            buried = ranked(buried, len(op.ins[0].shape))
            buried = buried & ~buried.all(op.params["axes"], keepdims=True)
        self.claims.setdefault(op, {0: ZeroClaim(0, buried, -np.inf)})
        return buried

    def inside(self, op: Op, body: Graph) -> "Zeros":
        if op not in self.bodies:
            self.bodies[op] = body, _InBody(self)
        return self.bodies[op][1]

    @property
    def _is_guessing(self) -> bool:
        """A guess may bury whole rows, which a real mask is not expected to do."""
        return self._guess is not None and bool(self.masks)

    def _is_visible(self, var: Var) -> bool:
        return not var.live or self.known(var)

    def _find_predicate(self, var: Var) -> Any:
        """The exact value of a boolean variable, if it is known."""
        if (value := fixed(var)) is not None or var.dtype != bool or not self._is_visible(var):
            return value
        return self.masks[var] if self._guess is None else self.masks.setdefault(var, self._guess)

    # Zeros

    def _find_support(self, var: Var, depth: int) -> Any:
        if not is_real(var):
            return None
        if (value := fixed(var)) is not None:
            return value != 0
        zero = bounds(var).zero
        followed = depth and (self.reach > Reach.KNOWN or self._is_visible(var))
        masked = self._masked(var, depth - 1) if followed else None
        if masked is None:
            return np.asarray(~zero) if zero.any() else None
        return masked & ~zero

    def _masked(self, var: Var, depth: int) -> Any:
        if var.dtype == bool:
            return self.predicate(var)
        if (op := var.producer) is None:
            return self._imported(var, Zeros._find_support, depth)
        if op.name in VANISHING and self.reach > Reach.KNOWN:
            if (buried := self._buried(op.ins[0], _DEPTH)) is None:
                return None
            self._unproved.add(var)
            return ~buried
        found = self._through(op, var, lambda v: self._support(v, depth))
        if found is not None and not self._unproved.isdisjoint(op.ins):
            self._unproved.add(var)
        return found

    def _through(self, op: Op, var: Var, support: Callable[[Var], Any]) -> Any:
        if op.name == "select_n":
            return self._selected(op, support, np.True_)
        if op.name in ("mul", "div"):
            factors = [s for s in map(support, op.ins[: 1 + (op.name == "mul")]) if s is not None]
            return functools.reduce(lambda a, b: a & b, factors) if factors else None
        if op.name in ("add", "sub") and self.reach > Reach.KNOWN:
            a, b = map(support, op.ins)
            return None if a is None or b is None else a | b
        if op.name in ("neg", "abs", "convert_element_type"):
            return support(op.ins[0])
        zero = _copied(op, var, lambda v: None if (s := support(v)) is None else ~s)
        return None if zero is None else ~zero

    def _selected(self, op: Op, fact: Callable[[Var], Any], default: Any) -> Any:
        if op.ins[0].dtype != bool or not self._is_visible(op.ins[0]):
            return None
        no, yes = map(fact, op.ins[1:])
        if (no is None and yes is None) or (which := self.predicate(op.ins[0])) is None:
            return None
        choices = [default if own is None else own for own in (yes, no)]
        return array_module(which, *choices).where(which, *choices)

    def _imported(self, var: Var, find: Callable[..., Any], depth: int) -> Any:
        """What holds for an input of the graph, because of the operand that feeds it."""
        return None

    # Buried elements. These are only candidates, so a mistake here fails a check.

    def _find_buried(self, var: Var, depth: int, sign: int = 1) -> Any:
        if not depth or not is_float(var):
            return None
        if not var.live and (table := cases(var)) is not None:
            deep = Mask.of(sign * table.table.astype(float) <= -_DEEP, table.key, table.at)
            return self._elements(deep)
        if (op := var.producer) is None:
            return self._imported(var, functools.partial(Zeros._find_buried, sign=sign), depth)

        def buried(operand: Var, sign: int = sign) -> Any:
            return self._buried(operand, depth - 1, sign)

        if op.name == "select_n":
            return self._selected(op, buried, np.False_)
        if op.name in ("add", "mul", "min"):
            return _either(*map(buried, op.ins))
        if op.name == "sub":
            found, cancels = _either(buried(op.ins[0]), buried(op.ins[1], -sign)), buried(op.ins[1])
            return found if found is None or cancels is None else found & ~cancels
        if op.name in ("div", "convert_element_type"):
            return buried(op.ins[0])
        if op.name == "max":
            a, b = map(buried, op.ins)
            return None if a is None or b is None else a & b
        if op.name == "reduce_max":
            if (found := buried(op.ins[0])) is None:
                return None
            whole = ranked(found, len(op.ins[0].shape)).all(op.params["axes"])
            return whole & (not self._is_guessing)
        return _copied(op, var, buried)

    def _elements(self, mask: Mask) -> Any:
        if mask.key is None:
            return mask.table[..., 0] if mask else None
        if (key := self.predicate(mask.key)) is None:
            return None
        if key.size == 1:
            return array_module(key).where(key.reshape(()), mask.table[..., 1], mask.table[..., 0])
        return mask.array(lambda var: array_module(key).broadcast_to(key, var.shape))


class _InBody(Zeros):
    """Inside a `scan`, a traced mask counts if it is the same at every step."""

    def __init__(self, outer: Zeros) -> None:
        super().__init__(reach=outer.reach)
        self._outer = outer

    @property
    def _is_guessing(self) -> bool:
        return self._outer._is_guessing

    def _find_predicate(self, var: Var) -> Any:
        if (value := fixed(var)) is not None or var.dtype != bool:
            return value
        if (op := var.producer) is None:
            return self._outer.predicate(var.outer) if var.outer and var.is_copy else None
        if op.name in _LOGIC:
            operands = list(map(self.predicate, op.ins))
            return None if any(x is None for x in operands) else _LOGIC[op.name](*operands)
        return _copied(op, var, self.predicate) if len(op.ins) == 1 else None

    def _imported(self, var: Var, find: Callable[..., Any], depth: int) -> Any:
        if not (var.outer and var.is_copy):
            return None
        found = find(self._outer, var.outer, depth)
        if var.outer in self._outer._unproved:
            self._unproved.add(var)
        return found


_LOGIC: dict[str, Callable[..., Any]] = {
    "not": lambda a: ~a,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
}


def _either(*found: Any) -> Any:
    arrays = [array for array in found if array is not None]
    return functools.reduce(lambda a, b: a | b, arrays) if arrays else None


def _copied(op: Op, var: Var, fact: Callable[[Var], Any]) -> Any:
    """The elements of a result that are mere copies of elements for which a fact is true."""
    rule, found = rule_of(op), []
    if op.name == "select_n" or not rule.is_movement(op, [ALL] + [NONE] * (len(op.ins) - 1)):
        return None
    for i, j, link in rule.links(op):
        is_copy = isinstance(link, Copies) or len(op.ins) == 1
        if op.outs[j] is var and is_copy and (own := fact(op.ins[i])) is not None:
            found.append(along(link, ranked(own, len(op.ins[i].shape))))
    either = _either(*found)
    return compress(either) if isinstance(either, np.ndarray) else either
