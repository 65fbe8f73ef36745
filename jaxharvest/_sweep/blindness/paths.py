"""Finds the paths from a site to a metric's results that a gradient cannot follow.

A *choice* is a value without a derivative that is computed from one with it: a comparison, an
`argmax`, a `floor`. In `where(h > 0, h, 0)` or `p[argmax(p)]`, it picks among pieces that are
computed from the value that it tested. The gradient follows the piece that was picked, as in a
ReLU. Whether the pieces meet is for `continuity.py` to tell. Any other choice makes the metric jump
by an amount of which no gradient holds a trace.

A *switch* is a ranking whose winners pick something other than themselves, as a router's do. Its
pieces need not meet, so a score that has no slope may yet decide the metric.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from ... import _jax
from ..._interpreter import is_inexact
from ..._program import (
    Body,
    BodyAddress,
    BodyPath,
    EquationAddress,
    bodies_of,
    called_jaxpr,
    has_custom_rule,
)
from .switches import Switching

_ROUNDING = ("floor", "ceil", "round", "sign")
_SUMS = ("add", "add_any", "sub", "concatenate")
_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_RESCALING = ("mul", "add", "max", "broadcast_in_dim", "reshape", "convert_element_type")
_EXPONENTIALS = ("exp", "exp2", "logistic", "pow", "cumlogsumexp")  # Of their last operand.
_RANKINGS = (
    "reduce_max",
    "reduce_min",
    "cummax",
    "cummin",
    "argmax",
    "argmin",
    "sort",
    "top_k",
    "approx_top_k",
)
_CONTESTS = (
    "max",
    "min",
    "gt",
    "ge",
    "lt",
    "le",
    "eq",
)  # Rankings, if the site reaches both sides.
_READS = ("gather", "dynamic_slice")
_COPIES = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type")
_THRESHOLDS = (*_ROUNDING, "gt", "ge", "lt", "le", "convert_element_type")


class Dependence(NamedTuple):
    """How a value depends on the site. The integers are sets of values or choices, a bit for each.

    Attributes:
        is_reached: Whether it does at all.
        is_raw: Whether it does on a path with no normalisation, so that it can be as large.
        may_mask: The same, or on a path with no matrix product after its first normalisation.
        root: If it is a `sqrt` or `rsqrt` but for constants, that name and its size.
        ancestors: The values in which it has a derivative.
        origins: The nearest of those. Elementwise operations and reshapes make no new value.
        choices: The choices that it depends on.
        arrays: The array that it is, or those that it may be after a branch or a loop.
    """

    is_reached: bool = False
    is_raw: bool = False
    may_mask: bool = False
    root: frozenset[tuple[str, Any]] = frozenset()
    ancestors: int = 0
    origins: int = 0
    choices: int = 0
    arrays: frozenset[Hashable] = frozenset()


class _Ranking(NamedTuple):
    at: EquationAddress
    scores: frozenset[Hashable]
    reached: Switching


def _join(*parts: Dependence) -> Dependence:
    fields = zip(Dependence(), *parts, strict=True)
    return Dependence(*(functools.reduce(operator.or_, field) for field in fields))


def _normalises(eqn: Any, ins: Sequence[Dependence]) -> bool:
    """Whether this is `x * rsqrt(y)` or `x / sqrt(y)`, where `y` is a reduction of `x`."""
    if (wanted := {"mul": "rsqrt", "div": "sqrt"}.get(eqn.primitive.name)) is None:
        return False
    return any(
        name == wanted and size != eqn.outvars[0].aval.size and x.origins & norm.ancestors
        for x, norm in ([ins, ins[::-1]] if wanted == "rsqrt" else [ins])
        for name, size in norm.root
    )


def _with_sizes(eqn: Any, ins: Sequence[Dependence], joined: Dependence) -> Dependence:
    """Follows whether the result of an operation could carry a mask that the site holds."""
    name = eqn.primitive.name
    if name in ("sqrt", "rsqrt"):
        return joined._replace(root=frozenset([(name, eqn.outvars[0].aval.size)]))
    if _normalises(eqn, ins):
        joined = joined._replace(is_raw=False)
    if name in _PRODUCTS:
        joined = joined._replace(may_mask=joined.is_raw)
    keeps_root = name in _RESCALING and sum(x.is_reached for x in ins) == 1
    return joined if keeps_root else joined._replace(root=frozenset())


class SitePaths:
    """The paths from a jaxpr's last input to its results. It is a share of a patch, or an index.

    Attributes:
        exponentials: Those to which the site could carry a mask, as scores do to a softmax.
        may_rank: Whether it could carry one to a maximum, a sort or the like.
        switches: The switches on which some result depends, and how the site reaches each.
        thresholds: The comparisons and roundings of the site on which some result depends.
        collectives: The axes of the collectives that it reaches.
        has_remainder: Whether it reaches a remainder of floats, which holds a rounding.
        has_no_slope: Whether some result depends on the site, and yet has no derivative in it.
        jump: The equation of a choice that makes a result jump, if there is one.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.exponentials: dict[EquationAddress, None] = {}
        self.may_rank = self.has_remainder = False
        self.collectives: set[Hashable] = set()
        self._thresholds: dict[int, EquationAddress] = {}
        self._rankings: dict[int, _Ranking] = {}
        self._picking = 0  # The choices that pick from an array that they did not rank.
        self._in_rules = 0  # The choices in the user's functions with custom derivatives.
        self._bits: dict[Hashable, int] = {"site": 1}
        self._unexplained: dict[int, tuple[int, Any]] = {}  # What a choice tested, and where.
        self._explained = 0
        others = [Dependence()] * (len(jaxpr.invars) - 1)
        site = Dependence(is_reached=True, is_raw=True, may_mask=True, ancestors=1, origins=1)
        outs = self._follow(jaxpr, [*others, site], ())
        self.has_no_slope = any(out.is_reached and not out.ancestors for out in outs)
        choices = _join(*outs).choices
        used = choices | self._in_rules
        self.thresholds = {at for bit, at in self._thresholds.items() if bit & used}
        picking = choices & self._picking
        self.switches = {x.at: x.reached for bit, x in self._rankings.items() if bit & picking}
        self.jump = next(
            (eqn for bit, (_, eqn) in self._unexplained.items() if bit & choices), None
        )

    @property
    def may_jump(self) -> bool:
        return bool(self.thresholds) or self.has_remainder

    @property
    def switching(self) -> Switching:
        return max(self.switches.values(), default=Switching.NEVER)

    def _follow(self, jaxpr: Any, ins: Sequence[Dependence], path: BodyPath) -> list[Dependence]:
        jaxpr = _jax.parts(jaxpr)[0]
        env = dict(zip(jaxpr.invars, ins, strict=True))

        def read(atoms: Sequence[Any]) -> list[Dependence]:
            return [env.get(v, Dependence()) if isinstance(v, Var) else Dependence() for v in atoms]

        for i, eqn in enumerate(jaxpr.eqns):
            operands = read(eqn.invars)
            if any(operand.is_reached for operand in operands):
                results = self._results(eqn, operands, EquationAddress(path, i))
                env.update(zip(eqn.outvars, results, strict=True))
                if eqn.primitive.name in ("swap", "addupdate"):
                    env[eqn.invars[0]] = _join(*operands)
        return read(jaxpr.outvars)

    def _results(self, eqn: Any, ins: list[Dependence], at: EquationAddress) -> list[Dependence]:
        name, joined = eqn.primitive.name, _join(*ins)

        def inside(body: int) -> BodyPath:
            return (*at.path, BodyAddress(at.eqn, body))

        if name == "stop_gradient":
            return [Dependence(is_reached=True)]
        if has_custom_rule(eqn.primitive):  # Its rule answers for the slopes inside.
            count = len(self.exponentials)
            outs = self._follow(called_jaxpr(eqn), ins, inside(0))
            if len(self.exponentials) > count and not bodies_of(eqn):  # `softplus` is one step.
                self.exponentials = dict.fromkeys([*list(self.exponentials)[:count], at])
            if not _jax.is_jax_code(called_jaxpr(eqn)):
                self._in_rules |= _join(*outs).choices & ~joined.choices
            return [
                joined._replace(is_raw=x.is_raw, may_mask=x.may_mask, root=x.root, arrays=x.arrays)
                for x in outs
            ]
        if name != "custom_linear_solve" and (bodies := bodies_of(eqn)):  # That one is smooth.
            each = [self._body(body, ins, inside(i)) for i, body in enumerate(bodies)]
            if bodies[0].kind == "test":
                steering = each.pop(0)
            else:
                steering = ins[:1] if bodies[0].kind == "branch" else []
            outs = list(map(_join, *each))
            self._explain([*steering, _join(*outs)])
            self._picking |= _join(*steering).choices
            return [_join(out, *steering) for out in outs]

        if name not in _SUMS:
            self._explain(ins)
        is_sealed = called_jaxpr(eqn) is not None  # It may hold an exponential.
        if (name in _EXPONENTIALS and ins[-1].may_mask) or (is_sealed and joined.may_mask):
            self.exponentials[at] = None
        self.collectives |= _jax.named_axes(eqn) if joined.ancestors and name != "pvary" else set()
        self.has_remainder |= name == "rem" and bool(joined.ancestors)
        masked = sum(x.may_mask for x in ins)
        ranks = (name in _RANKINGS and masked > 0) or (name in _CONTESTS and masked > 1)
        self.may_rank |= ranks
        self._note_picks(eqn, ins)
        joined = _with_sizes(eqn, ins, joined)
        outs = [self._result(eqn, v, ins, joined, at) for v in eqn.outvars]
        if name == "sort":  # It only moves an operand that is no key, by a choice from the keys.
            keys = _join(*ins[: (count := eqn.params["num_keys"])])
            for i, var in [*enumerate(eqn.outvars)][count:] if keys.ancestors else ():
                self._explain(parts := [ins[i], self._choice(eqn, var, keys, at)])
                outs[i] = _join(*parts)
                self._picking |= parts[1].choices if is_inexact(var.aval) else 0
        reached = Switching.DIRECTLY if ranks else Switching.BEHIND_A_NORM
        is_tie = name == "eq" and all(x.ancestors for x in ins)
        for var in eqn.outvars if name in _RANKINGS or is_tie else ():
            if bit := self._bits.get((at, var)):
                self._rankings[bit] = _Ranking(at, ins[0].arrays, reached)
        return [
            out._replace(arrays=ins[0].arrays if name in _COPIES else frozenset([(at, var)]))
            for out, var in zip(outs, eqn.outvars, strict=True)
        ]

    def _note_picks(self, eqn: Any, ins: Sequence[Dependence]) -> None:
        """Notes the choices that here turn from indices or masks into floats."""
        if not any(is_inexact(v.aval) for v in eqn.outvars):
            return
        pairs = zip(eqn.invars, ins, strict=True)
        choices = functools.reduce(
            operator.or_, (x.choices for v, x in pairs if not is_inexact(v.aval)), 0
        )
        is_read = choices and eqn.primitive.name in _READS and ins[0].ancestors
        for bit, ranking in self._rankings.items() if is_read else ():
            if bit & choices:  # It has a piece, even if it ranked only a slice of that.
                self._accept(bit)
            if ranking.scores == ins[0].arrays and len(ranking.scores) == 1:
                choices &= ~bit
        self._picking |= choices

    def _result(
        self, eqn: Any, var: Any, ins: list[Dependence], joined: Dependence, at: EquationAddress
    ) -> Dependence:
        name, aval = eqn.primitive.name, var.aval
        if not joined.ancestors or not hasattr(aval, "dtype"):
            return joined
        sources = [v.aval for v, x in zip(eqn.invars, ins, strict=True) if x.ancestors]
        is_choice = name in _ROUNDING or (not is_inexact(aval) and any(map(is_inexact, sources)))
        if not is_choice and name not in _PRODUCTS and aval.size >= max(x.size for x in sources):
            return joined
        if is_choice:
            return self._choice(eqn, var, joined, at)
        bit = self._bits.setdefault((at, var), 1 << len(self._bits))
        return joined._replace(ancestors=joined.ancestors | bit, origins=bit)

    def _choice(self, eqn: Any, var: Any, joined: Dependence, at: EquationAddress) -> Dependence:
        bit = self._bits.setdefault((at, var), 1 << len(self._bits))
        if eqn.primitive.name in _THRESHOLDS:
            self._thresholds[bit] = at
        if not bit & self._explained:
            self._unexplained[bit] = joined.origins, eqn
        return Dependence(is_reached=True, choices=joined.choices | bit)

    def _body(self, body: Body, operands: list[Dependence], path: BodyPath) -> list[Dependence]:
        ins = [operands[i] for i in body.operands]
        while True:  # A loop's carry takes in more paths at each step, until it has them all.
            outs, before = self._follow(body.jaxpr, ins, path), list(ins)
            for position, i in enumerate(body.carry if body.kind == "step" else ()):
                ins[i] = outs[position] = _join(ins[i], outs[position])
            if ins == before:
                return outs

    def _explain(self, operands: Sequence[Dependence]) -> None:
        """Accepts each choice that here meets a piece computed from the value that it tested."""
        for bit, (tested, _) in list(self._unexplained.items()):
            for chosen, piece in itertools.product(operands, repeat=2):
                if chosen.choices & bit and piece.ancestors & tested & ~chosen.ancestors:
                    self._accept(bit)

    def _accept(self, choice: int) -> None:
        self._explained |= choice
        self._unexplained.pop(choice, None)
