"""Computes the keys that a sampler uses, by running only the equations that lead to them.

Where the branch that is taken is unknown, one run covers them all. Every branch runs, and what they
return is merged. Keys that differ count as used up, and a fresh key takes their place. That is
sound if nothing else uses them, which `reuse.py` checks.

A number, such as a user's counter, cannot be merged unless the branches agree on it. So a run may
instead *follow* the branches that traced arguments choose, and be given a *case*, whose digits say
which branch each draw that chooses a number takes.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from .. import _jax
from .._interpreter import chosen
from .._jax import Jaxpr
from .._program import (
    Call,
    Cond,
    Environment,
    Scan,
    bodies_of,
    higher_order,
    scan_operands,
    variables,
)
from .draws import draw_of, draws_in
from .extraction import Source, inputs_of, sources_in
from .refusals import DensityError, described

_DERIVING = {"random_split", "random_fold_in"}
_ALTERING = {"add", "while", "xor"}
# Any other primitive could throw a key's randomness away.
_KEEPING = {*_DERIVING, *_ALTERING} | set(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    gather random_clone random_seed random_unwrap random_wrap reshape rev scatter select_n slice sow
    split squeeze stack stop_gradient tile transpose unstack""".split()  # noqa: SIM905
)
_FRESH = np.uint32(0x9E3779B1)  # Folded into a key. A program that does so too is only refused.
MOST_SEQUENCES = 1024
CURE = "Give each draw a key of its own, from `jax.random.split`."


class KeyRole(enum.Enum):
    """What an equation does with a key."""

    DRAWN = enum.auto()
    DERIVED = enum.auto()  # It is split or folded.
    ALTERED = enum.auto()  # It gives other keys in some other way.
    RETURNED = enum.auto()  # A branch returns it, where another returns a different one.
    UNKNOWN = enum.auto()  # It is no key, but a number that leads to one and differs by branch.


class Turn(NamedTuple):
    """The way into a body: the equation's position, the branch, and the loops around the choice."""

    position: int
    branch: int
    loops: int


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["words", "runs"],
    meta_fields=["role", "user", "turns"],
)
@dataclasses.dataclass(frozen=True)
class KeyUse:
    """The keys of all executions of one equation, with an axis for each loop in front.

    Attributes:
        words: The first two words of each key.
        runs: Whether each execution may happen.
        user: The number of a draw, or the description of a choice.
        turns: The way to it from the top of the program.
    """

    words: Any
    runs: Any
    role: KeyRole
    user: Any
    turns: tuple[Turn, ...]


class _SlicedEquation(NamedTuple):
    """An equation that leads to keys.

    Attributes:
        merges: Whether it chooses by a predicate that is unknown.
        bodies: The slices of its bodies.
        choices: In how many ways that predicate can choose numbers.
    """

    eqn: Any
    merges: bool
    bodies: list["KeySlice"]
    choices: int

    @property
    def cases(self) -> int:
        """Its choices, with those in its bodies."""
        inner = max((body.cases for body in self.bodies), default=1)
        is_loop = isinstance(higher_order(self.eqn.primitive), Scan)
        return self.choices * _power(inner, self.eqn.params["length"] if is_loop else 1)


def _power(base: int, exponent: int) -> int:
    """It is exact up to `MOST_SEQUENCES`."""
    return int(min(base ** min(exponent, MOST_SEQUENCES.bit_length()), MOST_SEQUENCES + 1))


class KeySlice(NamedTuple):
    """The part of a jaxpr that leads to keys, and which of its inputs and outputs are used."""

    jaxpr: Jaxpr
    sources: Any
    eqns: list[_SlicedEquation]
    inputs: list[bool]
    outputs: Sequence[bool]
    cases: int


def sliced(
    jaxpr: Jaxpr, inputs: tuple[Source, ...], outputs: Sequence[bool], follows: bool
) -> KeySlice:
    sources, inner, eqns = sources_in(jaxpr, inputs), _jax.parts(jaxpr)[0], []
    needed = set(variables(chosen(outputs, inner.outvars)))
    for eqn in reversed(inner.eqns):
        wanted, operands = [v in needed for v in eqn.outvars], sources.of(eqn.invars)
        if not (any(wanted) or draws_in(eqn)):
            continue
        how, name = higher_order(eqn.primitive), eqn.primitive.name
        reads, slices = [*range(len(operands))], []
        if draw_of(eqn):
            if any(wanted):
                raise DensityError(f"the key of a later draw depends on {described(eqn)}. {CURE}")
            reads = [0]
        elif isinstance(how, Call | Cond | Scan):
            bodies = bodies_of(eqn)
            slices = [
                _body_slice(body, inputs_of(body, operands), wanted, follows) for body in bodies
            ]
            given = (
                chosen(s.inputs, body.operands) for s, body in zip(slices, bodies, strict=True)
            )
            reads = [*[0] * isinstance(how, Cond), *itertools.chain(*given)]
        elif name not in _KEEPING and any(Source.KEY in own for own in operands):
            raise DensityError(f"{described(eqn)} makes a key by arithmetic. {CURE}")
        merges, choices = _merges(eqn, sources, follows), 1
        if merges and any(_is_number(v, sources) for v in chosen(wanted, eqn.outvars)):
            choices = _power(len(slices or operands[1:]), eqn.invars[0].aval.size)
        needed.update(variables(eqn.invars[i] for i in reads[merges:]))
        eqns.append(_SlicedEquation(eqn, merges, slices, choices))
    used, cases = [v in needed for v in inner.invars], math.prod(eqn.cases for eqn in eqns)
    return KeySlice(jaxpr, sources, eqns[::-1], used, outputs, cases)


def _body_slice(
    body: Any, inputs: tuple[Source, ...], wanted: list[bool], follows: bool
) -> KeySlice:
    """The slice of a body. In a loop, the carry that one step needs is wanted of the one before."""
    while True:
        found = sliced(body.jaxpr, inputs, wanted, follows)
        carried = [found.inputs[i] or want for i, want in zip(body.carry, wanted, strict=False)]
        if carried == wanted[: len(carried)]:
            used = dict(zip(body.carry, carried, strict=True))
            return found._replace(inputs=[used.get(i, own) for i, own in enumerate(found.inputs)])
        wanted = [*carried, *wanted[len(carried) :]]


def _merges(eqn: Any, sources: Any, follows: bool) -> bool:
    if isinstance(higher_order(eqn.primitive), Cond):
        (index,) = sources.of(eqn.invars[:1])
        return Source.DRAW in index if follows else bool(index)
    return eqn.primitive is lax.select_n_p and (
        Source.DRAW in sources.of(eqn.invars)[0] or _is_counter(eqn.outvars[0], sources)
    )


def _is_key(var: Any, sources: Any) -> bool:
    """Whether a variable holds typed keys, or the words of keys that derive from the sampler's."""
    if jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
        return True
    if Source.KEY not in sources[var] or var.aval.dtype != np.uint32:
        return False
    return bool(var.aval.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape)


def _is_counter(var: Any, sources: Any) -> bool:
    is_integer = jnp.issubdtype(var.aval.dtype, jnp.integer)
    return is_integer and sources[var] & (Source.KEY | Source.COUNTER) is Source.COUNTER


def _is_number(var: Any, sources: Any) -> bool:
    return not (_is_key(var, sources) or _is_counter(var, sources))


def _words(key: Any) -> Any:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(key) if is_typed else key


class _KeyPlace(NamedTuple):
    """Where in the program an equation is, whether it may run, and the digits of the case."""

    case: Any
    turns: tuple[Turn, ...] = ()
    loops: int = 0
    runs: Any = np.True_

    def into(self, position: int, branch: int = 0) -> "_KeyPlace":
        return self._replace(turns=(*self.turns, Turn(position, branch, self.loops)))

    def past(self, cases: Any) -> "_KeyPlace":
        return self if self.case is None else self._replace(case=self.case // cases)

    def use(self, key: Any, role: KeyRole, user: Any = None, where: Any = np.True_) -> KeyUse:
        words = _words(key)[..., :2]
        runs = jnp.broadcast_to(self.runs & where, words.shape[:-1])
        return KeyUse(words, runs, role, user, self.turns)


def uses_of_keys(code: KeySlice, args: Sequence[Any], case: Any) -> list[KeyUse]:
    """`case` is below `code.cases`, or is None to merge numbers too."""
    return _run(code, args, _KeyPlace(case))[1]


def _run(code: KeySlice, args: Sequence[Any], place: _KeyPlace) -> tuple[list[Any], list[KeyUse]]:
    """The wanted outputs, and the uses of keys."""
    env, uses, sources = Environment.of(code.jaxpr, args), [], code.sources

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if type(x) is Literal else env.get(x) for x in atoms]

    for i, own in enumerate(code.eqns):
        eqn, merges, bodies, _ = own
        operands, draw, name = read(eqn.invars), draw_of(eqn), eqn.primitive.name
        how = higher_order(eqn.primitive)
        if draw:
            uses.append(place.use(operands[0], KeyRole.DRAWN, draw.number))
        elif merges or isinstance(how, Cond):
            outs, inner = _choose(own, sources, operands, place, i)
            env.write(eqn.outvars, outs)
            uses += inner
        elif bodies:
            here = place.into(i)
            is_loop = isinstance(how, Scan)
            outs, inner = (_scan if is_loop else _call)(eqn, bodies[0], operands, here)
            env.write(eqn.outvars, outs)
            uses += inner
        elif name == "sow":
            env.update(zip(eqn.outvars, operands, strict=False))
        else:
            env.run([eqn])
            if name in _DERIVING:
                uses.append(place.use(operands[0], KeyRole.DERIVED))
            # The first key of a stream equals the root that its later keys are added to.
            elif name in _ALTERING and Source.COUNTER not in sources[eqn.outvars[0]]:
                keys = (v for v in variables(eqn.invars) if v in sources and _is_key(v, sources))
                uses += [place.use(env[v], KeyRole.ALTERED) for v in keys]
        place = place.past(own.cases) if own.cases > 1 else place
    outs = read(_jax.parts(code.jaxpr)[0].outvars)
    return [x if want else None for x, want in zip(outs, code.outputs, strict=True)], uses


def _call(eqn: Any, body: KeySlice, operands: list[Any], place: _KeyPlace) -> Any:
    return _run(body, operands, place)


def _scan(eqn: Any, body: KeySlice, operands: list[Any], place: _KeyPlace) -> Any:
    used = [x if is_used else None for x, is_used in zip(operands, body.inputs, strict=True)]
    consts, first, xs = scan_operands(eqn.params, used)

    def step(carry: Any, row: Any) -> Any:
        here = place._replace(loops=place.loops + 1).past(row[0])
        outs, uses = _run(body, [*consts, *carry, *row[1]], here)
        return outs[: len(first)], (outs[len(first) :], uses)

    length = eqn.params["length"]
    before = None if place.case is None else body.cases ** np.arange(length, dtype=np.int32)
    last, (ys, uses) = lax.scan(step, first, (before, xs), length, eqn.params["reverse"])
    return [*last, *ys], uses


def _choose(
    own: _SlicedEquation, sources: Any, operands: list[Any], place: _KeyPlace, position: int
) -> tuple[list[Any], list[KeyUse]]:
    """Runs a `cond` or a `select_n`."""
    (eqn, merges, bodies, choices), (index, *args) = own, operands
    count = len(bodies or args)
    if choices > 1 and place.case is not None:
        aval = eqn.invars[0].aval
        index = place.case // count ** np.arange(aval.size).reshape(aval.shape) % count
        merges, place = False, place.past(choices)
    if not bodies:  # Each element has a choice of its own, as each step of a loop has.
        out = eqn.outvars[0]
        is_raw = _is_key(out, sources) and out.aval.dtype == np.uint32
        place = place._replace(loops=place.loops + out.aval.ndim - is_raw)
    places = [place.into(position, i) for i in range(count)]
    if bodies and not merges:
        places = [p._replace(runs=p.runs & (index == i)) for i, p in enumerate(places)]
    ran = list(map(_run, bodies, itertools.repeat(args), places)) or [([x], []) for x in args]
    outs, uses = list[Any](), [use for _, inner in ran for use in inner]
    for var, *values in zip(eqn.outvars, *(results for results, _ in ran), strict=True):
        if values[0] is None:
            outs.append(None)
        elif not merges:
            outs.append(lax.select_n(index, *values))
        elif _is_counter(var, sources):  # A stream may skip keys, and still repeats none.
            outs.append(functools.reduce(jnp.maximum, values))
        elif _is_key(var, sources):
            words = jnp.stack(list(map(_words, values)))
            differ = (words != words[0]).any((0, -1))
            pairs = zip(places, values, strict=True)
            uses += [p.use(key, KeyRole.RETURNED, described(eqn), differ) for p, key in pairs]
            outs.append(_fresh_where(differ, values[0]))
        else:
            differ, blank = (jnp.stack(values) != values[0]).any(), jnp.zeros(2, np.uint32)
            uses.append(place.use(blank, KeyRole.UNKNOWN, described(eqn), differ))
            outs.append(values[0])
    return outs, uses


def _fresh_where(differ: Any, keys: Any) -> Any:
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        return _words(_fresh_where(differ, jax.random.wrap_key_data(keys)))
    fresh = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), _FRESH)
    return lax.select(differ, fresh.reshape(keys.shape), keys)
