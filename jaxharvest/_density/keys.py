"""Checks that the draws of a sampler have different keys, by computing those keys.

Only the equations that lead to keys are run, on a key of our own. If the keys depend on which
branches are taken, that is done in several *worlds*, each of which takes other branches.

Two draws may share a key if they are alternatives, as the branches of a batched `cond` are. They
are then *rivals*, and are refused only if one term of the density counts both.
"""

import collections
import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from .. import _jax
from .._interpreter import chosen, filled, fingerprint_of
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
from .draws import draw_of, draws_among, draws_in
from .extraction import Source, inputs_of, sources_in
from .refusals import DensityError, described, listed

_DERIVED = -1  # In the place of a draw's number, for the keys that are split or folded.
_MIXED_WORLDS = 12
_DERIVING = {"random_split", "random_fold_in"}
# Any other primitive could throw a key's randomness away.
_KEEPING = _DERIVING | set(
    """add broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    gather random_clone random_seed random_unwrap random_wrap reshape rev scatter select_n slice sow
    split squeeze stack stop_gradient tile transpose unstack while xor""".split()  # noqa: SIM905
)
CURE = "Give each draw a key of its own, from `jax.random.split`."

Rivals = dict[int, set[int]]


class KeyUse(NamedTuple):
    """The keys of all executions of one draw, as words, and whether each execution runs."""

    words: Any
    runs: Any


class _KeySlice(NamedTuple):
    """The part of a jaxpr that leads to keys.

    Attributes:
        eqns: Each equation, whether the world picks its branch, and the slices of its bodies.
        inputs, outputs: Which of the jaxpr's are used.
    """

    jaxpr: Jaxpr
    eqns: list[tuple[Any, bool, list["_KeySlice"]]]
    inputs: list[bool]
    outputs: Sequence[bool]


def _sliced(jaxpr: Jaxpr, inputs: tuple[Source, ...], outputs: Sequence[bool]) -> _KeySlice:
    sources, inner, eqns = sources_in(jaxpr, inputs), _jax.parts(jaxpr)[0], []
    needed = set(variables(chosen(outputs, inner.outvars)))
    for eqn in reversed(inner.eqns):
        wanted, operands = [v in needed for v in eqn.outvars], sources.of(eqn.invars)
        if not (any(wanted) or draws_in(eqn)):
            continue
        how, name = higher_order(eqn.primitive), eqn.primitive.name
        guesses = bool(operands and operands[0]) and (
            isinstance(how, Cond) or (name == "select_n" and Source.DRAW in operands[0])
        )
        reads, slices = [*range(guesses, len(operands))], []
        if draw_of(eqn):
            if any(wanted):
                raise DensityError(f"the key of a later draw depends on {described(eqn)}. {CURE}")
            reads = [0]
        elif isinstance(how, Call | Cond | Scan):
            bodies = bodies_of(eqn)
            slices = [_body_slice(body, inputs_of(body, operands), wanted) for body in bodies]
            used = (chosen(s.inputs, body.operands) for s, body in zip(slices, bodies, strict=True))
            reads = [*itertools.chain(*used), *[0] * (isinstance(how, Cond) and not guesses)]
        elif name not in _KEEPING and any(Source.KEY in own for own in operands):
            raise DensityError(f"{described(eqn)} makes a key by arithmetic. {CURE}")
        needed.update(variables(eqn.invars[i] for i in reads))
        eqns.append((eqn, guesses, slices))
    return _KeySlice(jaxpr, eqns[::-1], [v in needed for v in inner.invars], outputs)


def _body_slice(body: Any, inputs: tuple[Source, ...], wanted: list[bool]) -> _KeySlice:
    """The slice of a body. In a loop, the carry that one step needs is wanted of the one before."""
    while True:
        found = _sliced(body.jaxpr, inputs, wanted)
        carried = [found.inputs[i] or want for i, want in zip(body.carry, wanted, strict=False)]
        if carried == wanted[: len(carried)]:
            used = dict(zip(body.carry, carried, strict=True))
            return found._replace(inputs=[used.get(i, own) for i, own in enumerate(found.inputs)])
        wanted = [*carried, *wanted[len(carried) :]]


class _World(NamedTuple):
    """One choice of branches. World `n` takes branch `n` everywhere, if there are that many.

    The worlds after those choose at random, from `salt`.
    """

    number: Any
    salt: Any
    runs: Any
    branches: int

    def salted(self, more: Any) -> "_World":
        salt = (self.salt ^ (self.salt >> 15) ^ more) * np.uint32(0x9E3779B1)
        return self._replace(salt=salt)

    def guess(self, count: int) -> Any:
        fixed = jnp.minimum(self.number, count - 1)
        return jnp.where(self.number < self.branches, fixed, (self.salt >> 16) % count)


def _run(code: _KeySlice, args: Sequence[Any], world: _World) -> tuple[list[Any], list[Any]]:
    """The wanted outputs, and a number and a `KeyUse` for each use of keys."""
    env, uses = Environment.of(code.jaxpr, args), []

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if type(x) is Literal else env.get(x) for x in atoms]

    for i, (eqn, guesses, slices) in enumerate(code.eqns):
        how, operands, draw = higher_order(eqn.primitive), read(eqn.invars), draw_of(eqn)
        here = world.salted(np.uint32(i)) if guesses or slices else world
        if draw or eqn.primitive.name in _DERIVING:
            words = jax.random.key_data(operands[0])
            use = KeyUse(words, jnp.broadcast_to(world.runs, words.shape[:-1]))
            uses.append({draw.number if draw else _DERIVED: use})
        if slices:
            way = _scan if isinstance(how, Scan) else _cond if isinstance(how, Cond) else _call
            outs, inner = way(eqn, slices, [None] * guesses + operands[guesses:], here)
            env.write(eqn.outvars, outs)
            uses += inner
        elif guesses:
            env[eqn.outvars[0]] = _select(here.guess(len(operands) - 1), operands[1:])
        elif eqn.primitive.name == "sow":
            env.update(zip(eqn.outvars, operands, strict=False))
        elif not draw:
            env.run([eqn])
    outs = read(_jax.parts(code.jaxpr)[0].outvars)
    return [x if want else None for x, want in zip(outs, code.outputs, strict=True)], uses


def _select(index: Any, choices: Sequence[Any]) -> Any:
    return None if choices[0] is None else lax.select_n(jnp.int32(index), *choices)


def _call(eqn: Any, slices: list[_KeySlice], operands: list[Any], world: _World) -> Any:
    return _run(slices[0], operands, world)


def _cond(eqn: Any, slices: list[_KeySlice], operands: list[Any], world: _World) -> Any:
    index = world.guess(len(slices)) if operands[0] is None else operands[0]
    each = [
        _run(own, operands[1:], world._replace(runs=world.runs & (index == i)))
        for i, own in enumerate(slices)
    ]
    outs = [_select(index, choices) for choices in zip(*(own for own, _ in each), strict=True)]
    return outs, [use for _, uses in each for use in uses]


def _scan(eqn: Any, slices: list[_KeySlice], operands: list[Any], world: _World) -> Any:
    used = [x if is_used else None for x, is_used in zip(operands, slices[0].inputs, strict=True)]
    consts, first, xs = scan_operands(eqn.params, used)

    def step(carry: Any, row: Any) -> Any:
        outs, uses = _run(slices[0], [*consts, *carry, *row[1]], world.salted(row[0]))
        return outs[: len(first)], (outs[len(first) :], uses)

    steps = lax.iota(np.uint32, eqn.params["length"])
    last, (ys, uses) = lax.scan(step, first, (steps, xs), reverse=eqn.params["reverse"])
    return [*last, *ys], uses


class KeyCheck(NamedTuple):
    """The rivals of each draw, and whether traced arguments leave the keys distinct."""

    rivals: Rivals
    holds: Any = None


def check_keys(jaxpr: Jaxpr, inputs: Sequence[Source], args: Sequence[Any]) -> KeyCheck:
    """Refuses a key that is used twice. The jaxpr takes `args`, and then the key."""
    inner = _jax.parts(jaxpr)[0]
    draws = {draw_of(eqn).number: eqn for eqn in draws_among(inner.eqns)}
    if len(draws) == 1 and any(draw_of(e) and e.invars[0] is inner.invars[-1] for e in inner.eqns):
        return KeyCheck({})
    code = _sliced(jaxpr, tuple(inputs), [False] * len(inner.outvars))
    branches = _most_branches(code)
    splits = any(draw_of(eqn).splits for eqn in draws.values())
    args = chosen(code.inputs[:-1], args)

    def in_world(args: Sequence[Any], number: Any) -> list[dict[int, KeyUse]]:
        key = jax.random.key(number + 1)
        key = jax.random.key_data(key) if inner.invars[-1].aval.shape else key
        given = filled(code.inputs[:-1], args, [None] * (len(inputs) - 1))
        uses = _run(code, [*given, key], _World(number, number, np.True_, branches))[1]
        return [use for use in uses if splits or _DERIVED not in use]

    # Two worlds with different keys show a key that is constant.
    worlds = np.arange(branches + _MIXED_WORLDS if branches else 2, dtype=np.uint32)
    examples = [_example(x, i) if isinstance(x, jax.core.Tracer) else x for i, x in enumerate(args)]
    rivals, repeats = _analysed(jax.vmap(in_world, (None, 0)), examples, worlds, draws)
    if not any(isinstance(x, jax.core.Tracer) for x in args):
        return KeyCheck(rivals)
    uses = in_world(lax.stop_gradient(args), worlds[0])
    return KeyCheck(rivals, _count_repeats([u for use in uses for u in use.values()]) <= repeats)


def _most_branches(code: _KeySlice) -> int:
    own = [len(slices) or len(eqn.invars) - 1 for eqn, guesses, slices in code.eqns if guesses]
    return max([0, *own, *(_most_branches(s) for *_, slices in code.eqns for s in slices)])


def _example(x: Any, seed: int) -> Any:
    """A value to try in the place of a traced argument, with large and distinct elements."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise DensityError(f"a draw's key is mixed with a key among the arguments. {CURE}")
    return (2**20 * (seed + 1) + np.arange(x.size).reshape(x.shape)).astype(x.dtype)


def _count_repeats(uses: Sequence[KeyUse]) -> Any:
    """How many of the keys that are used equal an earlier one. They may be traced."""
    words = jnp.concatenate([use.words[..., :2].reshape(-1, 2) for use in uses])
    skipped = ~jnp.concatenate([use.runs.ravel() for use in uses])
    skipped, high, low = lax.sort([skipped, *words.T], num_keys=3)
    return (~skipped[1:] & (high[1:] == high[:-1]) & (low[1:] == low[:-1])).sum()


_results: dict[Hashable, tuple[Rivals, int]] = {}
_KEPT = 256


def _analysed(f: Any, args: list[Any], worlds: Any, draws: dict[int, Any]) -> tuple[Rivals, int]:
    """The rivals, and the repeats in the first world. Equal programs are run only once."""
    jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(args, worlds)
    jaxpr, consts = _jax.hoist_consts(jaxpr)
    arrays, tree = [*consts, *args, worlds], jax.tree.structure(shapes)
    splitting = frozenset(n for n, eqn in draws.items() if draw_of(eqn).splits)
    name = fingerprint_of(jaxpr, False), tree, splitting, *map(_digest, arrays)
    if name not in _results:
        with jax.core.eval_context(), jax.set_mesh(None):
            run = jax.jit(functools.partial(_jax.evaluate, jaxpr))
            uses = jax.tree.unflatten(tree, jax.device_get(run(*arrays)))
        if len(_results) >= _KEPT:
            _results.clear()
        _results[name] = _rivals([pair for use in uses for pair in use.items()], draws)
    return _results[name]


def _digest(x: Any) -> bytes:
    with jax.core.eval_context():
        is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(x) if is_key else x)
    return hashlib.sha256(data.tobytes()).digest()


def _rivals(uses: list[tuple[int, KeyUse]], draws: dict[int, Any]) -> tuple[Rivals, int]:
    """The rivals of each draw, and the repeats in the first world. Refuses any other reuse."""
    numbers = np.array([number for number, _ in uses])
    splits = np.array([n != _DERIVED and draw_of(draws[n]).splits for n, _ in uses])
    runs = np.concatenate([use.runs.reshape(len(use.runs), -1) for _, use in uses], 1)
    words = np.concatenate([use.words[..., :2].reshape(len(runs), -1, 2) for _, use in uses], 1)
    keys = np.ascontiguousarray(words).view(np.uint64)[..., 0]
    sizes = [use.runs[0].size for _, use in uses]
    owners, places = np.repeat(range(len(uses)), sizes), np.concatenate([*map(np.arange, sizes)])
    is_draw = numbers[owners] != _DERIVED
    for owner in owners[is_draw & runs[0] & (keys[0] == keys[1])][:1]:
        raise DensityError(f"{described(draws[numbers[owner]])} also uses a constant key. {CURE}")

    def reused(*pair: int) -> DensityError:
        eqns = [draws[n] for n in dict.fromkeys(numbers[list(pair)]) if n != _DERIVED]
        how = "two draws" if len(eqns) > 1 else "several steps of a loop, or lanes of a `vmap`"
        how = "a draw, and for further keys" if _DERIVED in numbers[list(pair)] else how
        return DensityError(f"one key is used for {how}: {listed(eqns)}. {CURE}")

    rivals: Rivals = collections.defaultdict(set)
    for world_keys, world_runs in zip(keys, runs, strict=True):
        drawn, derived = (np.flatnonzero(world_runs & (is_draw == b)) for b in (True, False))
        for i in drawn[splits[owners[drawn]] & np.isin(world_keys[drawn], world_keys[derived])][:1]:
            raise reused(owners[i], owners[derived[0]])
        order = drawn[np.argsort(world_keys[drawn], kind="stable")]
        for gap in itertools.count(1):
            equal = world_keys[order[gap:]] == world_keys[order[:-gap]]
            first, second = order[:-gap][equal], order[gap:][equal]
            for a, b in np.unique(np.stack([owners[first], owners[second]], 1), axis=0):
                own = (owners[first] == a) & (owners[second] == b)
                shapes = (uses[i][1].runs.shape[1:] for i in (a, b))
                if a == b or not _in_step(places[first[own]], places[second[own]], *shapes):
                    raise reused(a, b)
                rivals[numbers[a]].add(numbers[b])
                rivals[numbers[b]].add(numbers[a])
            if not equal.any():
                break
    return dict(rivals), int(runs[0].sum()) - len(np.unique(keys[0][runs[0]]))


def _in_step(a: np.ndarray, b: np.ndarray, shape_a: Any, shape_b: Any) -> bool:
    """Whether these executions of two draws agree in the steps and lanes that both have."""
    shared = max(
        math.prod(shape_a[:n]) for n in range(len(shape_a) + 1) if shape_a[:n] == shape_b[:n]
    )
    return bool((a * shared // math.prod(shape_a) == b * shared // math.prod(shape_b)).all())
