"""What the planner asks of an operation's rule, and what it gets back.

An element is *known* once the inverse can compute it. It has *credit* if it is an output or was
solved for, and has not yet been used to solve for another. See `planner/plan.py`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from .graph import Op, Var
from .links import Axes, Link
from .masks import ALL, NONE, Mask, TangledError

# Some elements of a variable.
Part = tuple[Var, Mask]
Known = Callable[[Var], Mask]


class State(Protocol):
    """What a rule may ask the planner."""

    def known(self, var: Var) -> Mask:
        """The elements that have been solved for, or can be computed from some that have."""

    def credit(self, var: Var) -> Mask:
        """The elements that were solved for, and have not yet served to solve for others."""


@dataclasses.dataclass(eq=False)
class Step:
    """Solves for some elements from as many others.

    Attributes:
        ops: The operations that it undoes. The last one is where it stands in the program.
        spends: The credited elements that it starts from.
        solves: The elements that it determines, which inherit the credit.
        solve: Given a `Run`, computes those elements, and records the log-determinant.
        measure: Given a `Run`, evaluates the last of `ops`, and records the log-determinant.
        reads: The other elements that it needs.
        consults: Elements that it needs although the solution does not depend on them.
        gives: Elements that it computes on the way, which get no credit.
        mixes: Whether its Jacobian block is more than a permuted diagonal.
        wastes: Whether it spends more credit than it hands on.
        keeps_order: If it may jump, says whether it is monotone between its operands in two runs.
        forwards: Smaller steps that do the work of `measure`, if it needs only some of the `ops`
            and `reads`. The other operations are then evaluated as they are anywhere else.
        is_silent: Whether `solve` leaves out the effects of its operation, which must run later.
    """

    ops: list[Op]
    spends: list[Part]
    solves: list[Part]
    solve: Callable[[Any], None]
    measure: Callable[[Any], None]
    reads: Sequence[Part] = ()
    consults: Sequence[Part] = ()
    gives: Sequence[Part] = ()
    mixes: bool = False
    wastes: bool = False
    keeps_order: Callable[[Sequence[Any]], Any] | None = None
    forwards: Sequence["Step"] = ()
    is_silent: bool = False


# Remedies that several refusals suggest.
CUSTOM = "Give that part of the function its inverse with `jh.custom_inverse`."
OR_CUSTOM = ", or give that part of the function its inverse with `jh.custom_inverse`."
BATCH_AXES = "If some axes are batch axes, say so with `event_ndims`" + OR_CUSTOM
ONE_BRANCH = "Pass a constant `domain=(low, high)` on which it is monotone" + OR_CUSTOM


class Obstacle(NamedTuple):
    """Why an operation cannot be undone.

    Attributes:
        lossy: Whether it surely maps different values to one. If not, we only lack a proof.
        expandable: A `scan` or `cond` that may be undone once it is unrolled, or made a select.
    """

    op: Op
    lossy: bool
    reason: str
    remedy: str = CUSTOM
    expandable: Any = None

    @staticmethod
    def partly_known(op: Op) -> "Obstacle":
        return Obstacle(op, False, "only a part of its result is known")


class InverseRule:
    """How elements pass through one kind of operation, and how to undo it.

    The defaults are safe for any operation: each result depends on every operand, and there is no
    inverse. Such an operation may still compute the coefficients of others.
    """

    # Whether operands may be smaller than the result. Those that may be unknown are expanded.
    broadcasts = False
    # Whether its steps are plain formulas, which hold no loop.
    is_formula = False
    # What to put in place of unknown elements of its operands, so that no NaN enters a gradient.
    filler: float | None = 0.5
    # The fields of the `Obstacle` that `backward` yields, unless it is overridden.
    refusal: tuple[Any, ...] = (False, "no rule inverts it")

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        """Yields the index of an operand, that of a result that it affects, and how it does."""
        for i, operand in enumerate(op.ins):
            for j, result in enumerate(op.outs):
                yield i, j, Axes.dense(operand.shape, result.shape)

    def links(self, op: Op) -> list[tuple[int, int, Link]]:
        if "links" not in op.memo:
            op.memo["links"] = list(self.link(op))
        return op.memo["links"]

    def forward(self, op: Op, known: Known) -> list[Mask]:
        """The elements of each result that can be computed."""
        results = [ALL] * len(op.outs)
        for i, j, link in self.links(op):
            if results[j]:
                results[j] &= link.push(known(op.ins[i]))
        return results

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        """The elements of each operand that the `wanted` elements of the results depend on."""
        operands = [NONE] * len(op.ins)
        for i, j, link in self.links(op):
            operands[i] |= link.pull(wanted[j])
        return operands

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        """Whether the operation is affine in these elements of its operands."""
        return False

    def linear(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """Evaluates the operation so that autodiff gives its true slopes, past `stop_gradient`."""
        return op.evaluate(args)

    def is_movement(self, op: Op, unknown: Sequence[Mask]) -> bool:
        """Whether the operation only copies these elements of its operands."""
        return False

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        """Yields steps that spend the results' credit. Each is applied before the next is made."""
        yield Obstacle(op, *self.refusal)


# By name. Each module in `rules` adds a family.
RULES: dict[str, InverseRule] = {}
_OPAQUE = InverseRule()
_OPAQUE.refusal += (f"{CUSTOM} If the primitive is your own, see docs/extending.md.",)


def rule_of(op: Op) -> InverseRule:
    return RULES.get(op.name, _OPAQUE)


def live_masks(variables: Sequence[Var]) -> list[Mask]:
    """The elements of each variable that are unknown before anything has been solved for."""
    return [ALL if var.live else NONE for var in variables]


def only_moves(op: Op) -> bool:
    """Whether an operation only copies the elements of its live operands."""
    return rule_of(op).is_movement(op, live_masks(op.ins))


def forward(op: Op, known: Known) -> list[Mask]:
    """The elements of an operation's results that can be computed."""
    if all(known(var) is ALL for var in op.ins):
        return [ALL] * len(op.outs)
    try:
        return rule_of(op).forward(op, known)
    except TangledError:
        return InverseRule.forward(rule_of(op), op, lambda var: known(var).surely)


def register(rule: InverseRule, names: str) -> None:
    """Makes this the rule of the primitives with these names, separated by spaces."""
    RULES.update(dict.fromkeys(names.split(), rule))
