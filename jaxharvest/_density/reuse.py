"""Checks that the draws of a sampler have different keys, by comparing them for a key of our own.

Two draws may share a key if they are in different branches of one `cond`. They may also be
alternatives in some other way, as the branches of a batched `cond` are. They are then *rivals*, and
are refused only if one term of the density counts both.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._interpreter import chosen, filled, fingerprint_of, in_avals
from .._jax import Jaxpr
from .draws import draw_of, draws_among
from .extraction import Source
from .keys import CURE, MOST_SEQUENCES, KeyRole, KeySlice, KeyUse, sliced, uses_of_keys
from .refusals import DensityError, described, listed

Rivals = dict[int, set[int]]
_SPLIT_BEFORE = "Make the keys of later draws with `jax.random.split`, before the choice."
_SPENDING = KeyRole.DRAWN, KeyRole.RETURNED


class KeyCheck(NamedTuple):
    """The rivals of each draw, and whether traced arguments leave the keys distinct."""

    rivals: Rivals
    holds: Any = None


class _Compared(NamedTuple):
    """The rivals, and for each case a class for each execution. A class may share a key."""

    rivals: Rivals
    classes: np.ndarray


def check_keys(jaxpr: Jaxpr, inputs: Sequence[Source], args: Sequence[Any]) -> KeyCheck:
    """Refuses a key that is used twice. The jaxpr takes `args`, and then the key."""
    inner = _jax.parts(jaxpr)[0]
    draws = {draw_of(eqn).number: eqn for eqn in draws_among(inner.eqns)}
    if len(draws) == 1 and any(draw_of(e) and e.invars[0] is inner.invars[-1] for e in inner.eqns):
        return KeyCheck({})
    part = functools.partial(sliced, jaxpr, tuple(inputs), [False] * len(inner.outvars))
    # Merging all branches is a proof for any arguments, and so costs nothing at run time.
    if not _has_tracers(chosen((merged := part(follows=False)).inputs[:-1], args)):
        with contextlib.suppress(DensityError):
            return _checked(merged, args, None, draws, explains=False)
    code = part(follows=True)
    cases = np.arange(code.cases, dtype=np.int32) if 1 < code.cases <= MOST_SEQUENCES else None
    return _checked(code, args, cases, draws, explains=True)


def _has_tracers(args: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in args)


def _checked(
    code: KeySlice, args: Sequence[Any], cases: Any, draws: dict[int, Any], explains: bool
) -> KeyCheck:
    splits = any(draw_of(eqn).splits for eqn in draws.values())
    is_used, is_legacy = code.inputs[:-1], bool(in_avals(code.jaxpr)[-1].shape)
    args = chosen(is_used, args)

    def uses_with(args: Sequence[Any], seed: Any) -> list[KeyUse]:
        """Each has an axis for the cases in front."""
        key = jax.random.key(seed)
        given = filled(is_used, args, [None] * len(is_used))
        given.append(jax.random.key_data(key) if is_legacy else key)
        in_case = functools.partial(uses_of_keys, code, given)
        uses = jax.vmap(in_case, axis_size=np.size(cases))(cases)
        if splits or any(use.role is KeyRole.RETURNED for use in uses):
            return uses
        return [use for use in uses if use.role in (KeyRole.DRAWN, KeyRole.UNKNOWN)]

    seeds = np.array([1, 2], np.uint32)  # The second shows a key that is constant.
    examples = [_example(x, i) if isinstance(x, jax.core.Tracer) else x for i, x in enumerate(args)]
    rivals, classes = _analysed(jax.vmap(uses_with, (None, 0)), examples, seeds, draws, explains)
    if not _has_tracers(args):
        return KeyCheck(rivals)
    uses = uses_with(lax.stop_gradient(args), seeds[0])
    return KeyCheck(rivals, jax.vmap(_as_compared)(uses, classes).all())


def _example(x: Any, seed: int) -> Any:
    """A value to try in the place of a traced argument, with large and distinct elements."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise DensityError(f"a draw's key is mixed with a key among the arguments. {CURE}")
    return (2**20 * (seed + 1) + np.arange(x.size).reshape(x.shape)).astype(x.dtype)


def _as_compared(uses: Sequence[KeyUse], classes: np.ndarray) -> Any:
    """Whether traced keys repeat only where those of the example were found to do no harm."""
    words = jnp.concatenate([use.words.reshape(-1, 2) for use in uses])
    skipped = ~jnp.concatenate([use.runs.ravel() for use in uses])
    skipped, high, low, own = lax.sort([skipped, *words.T, jnp.asarray(classes)], num_keys=3)
    repeats = ~skipped[1:] & (high[1:] == high[:-1]) & (low[1:] == low[:-1]) & (own[1:] != own[:-1])
    unknown = [use.runs.any() for use in uses if use.role is KeyRole.UNKNOWN]
    return ~jnp.stack([repeats.any(), *unknown]).any()


_results: dict[Hashable, _Compared | None] = {}
_KEPT = 256


def _analysed(
    f: Any, args: list[Any], seeds: Any, draws: dict[int, Any], explains: bool
) -> _Compared:
    """Runs `f` and compares the keys. An equal program is run again only to explain a refusal."""
    jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(args, seeds)
    jaxpr, consts = _jax.hoist_consts(jaxpr)
    arrays, tree = [*consts, *args, seeds], jax.tree.structure(shapes)
    splitting = frozenset(n for n, eqn in draws.items() if draw_of(eqn).splits)
    name = fingerprint_of(jaxpr, False), tree, splitting, *map(_digest, arrays)
    if known := _results.get(name):
        return known
    if name in _results and not explains:
        raise DensityError("it was refused before.")
    with jax.core.eval_context(), jax.set_mesh(None):
        run = jax.jit(functools.partial(_jax.evaluate, jaxpr))
        uses = jax.tree.unflatten(tree, jax.device_get(run(*arrays)))
    if len(_results) >= _KEPT:
        _results.clear()
    _results[name] = None
    rivals: Rivals = collections.defaultdict(set)
    each = (jax.tree.map(lambda x, i=i: x[:, i], uses) for i in range(uses[0].runs.shape[1]))
    classes = np.stack([_classes(own, draws, rivals) for own in each])
    _results[name] = result = _Compared(dict(rivals), classes)
    return result


def _digest(x: Any) -> bytes:
    with jax.core.eval_context():
        is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(x) if is_key else x)
    return hashlib.sha256(data.tobytes()).digest()


def _classes(uses: list[KeyUse], draws: dict[int, Any], rivals: Rivals) -> np.ndarray:
    """Adds to the `rivals`, and refuses any other reuse. The uses' first axis is for two seeds."""
    for use in (use for use in uses if use.role is KeyRole.UNKNOWN and use.runs.any()):
        raise DensityError(
            f"the key of a later draw depends on a number that {use.user} chooses by a draw, and "
            f"there are over {MOST_SEQUENCES:,} sequences of such choices to check. "
            f"{_SPLIT_BEFORE} Or use `state.next_key`."
        )
    runs = np.concatenate([use.runs[0].ravel() for use in uses])
    words = np.concatenate([use.words.reshape(2, -1, 2) for use in uses], 1)
    keys, others = np.ascontiguousarray(words).view(np.uint64)[..., 0]
    sizes = [use.runs[0].size for use in uses]
    owners, places = np.repeat(range(len(uses)), sizes), np.concatenate([*map(np.arange, sizes)])
    spends = np.repeat([use.role in _SPENDING for use in uses], sizes)
    is_spent = runs & spends
    for owner in owners[is_spent & (keys == others)][:1]:
        raise DensityError(f"{_user(uses[owner], draws)} also uses a constant key. {CURE}")

    for first, second in _equal_pairs(keys, is_spent, runs, owners):
        a, b = uses[owners[first[0]]], uses[owners[second[0]]]
        here, there = places[first], places[second]
        if (loops := _loops_around_choice(a, b)) is not None:
            together = _steps(a, here, loops) != _steps(b, there, loops)
            here, there = here[together], there[together]
        if not here.size or not _matters(a, b, draws):
            continue
        loops = _shared_axes(a, b)
        in_step = a is not b and (_steps(a, here, loops) == _steps(b, there, loops)).all()
        if not (in_step and a.role is b.role is KeyRole.DRAWN):
            raise _reused(a, b, draws)
        rivals[a.user].add(b.user)
        rivals[b.user].add(a.user)

    # A key may be split or folded any number of times, so all that are only that share a class.
    unchecked = np.where(spends, -2 - np.arange(len(keys)), -1)
    is_checked = runs & np.isin(keys, keys[is_spent])
    return np.where(is_checked, np.unique(keys, return_inverse=True)[1], unchecked).astype(np.int32)


def _equal_pairs(
    keys: np.ndarray, is_spent: np.ndarray, runs: np.ndarray, owners: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Executions that spend a key, and others with the same key, for two uses at a time."""
    order = np.flatnonzero(runs)
    order = order[np.lexsort([~is_spent[order], keys[order]])]
    starts = np.flatnonzero(is_spent[order])
    for gap in itertools.count(1):
        starts = starts[starts + gap < len(order)]
        starts = starts[keys[order[starts]] == keys[order[starts + gap]]]
        if not starts.size:
            return
        first, second = order[starts], order[starts + gap]
        pairs = owners[first] * (owners[-1] + 1) + owners[second]
        ranks = np.argsort(pairs, kind="stable")
        for own in np.split(ranks, np.flatnonzero(np.diff(pairs[ranks])) + 1):
            yield first[own], second[own]


def _matters(a: KeyUse, b: KeyUse, draws: dict[int, Any]) -> bool:
    """Whether `b` must not have the key that `a` spends."""
    if a.role is KeyRole.RETURNED or b.role in _SPENDING:
        return True
    return b.role is KeyRole.DERIVED and bool(draw_of(draws[a.user]).splits)


def _loops_around_choice(a: KeyUse, b: KeyUse) -> int | None:
    """If the two are in different branches of one choice, how many loops are around that."""
    for x, y in zip(a.turns, b.turns, strict=False):
        if x != y:
            return x.loops if x.position == y.position else None
    return None


def _shared_axes(a: KeyUse, b: KeyUse) -> int:
    """How many of their first loops and lanes have the same lengths."""
    x, y = a.runs.shape[1:], b.runs.shape[1:]
    return max(n for n in range(len(x) + 1) if x[:n] == y[:n])


def _steps(use: KeyUse, places: np.ndarray, axes: int) -> np.ndarray:
    """The flat index of these executions on the first axes of their use."""
    return places // math.prod(use.runs.shape[1 + axes :])


def _user(use: KeyUse, draws: dict[int, Any]) -> str:
    return described(draws[use.user]) if use.role is KeyRole.DRAWN else str(use.user)


def _reused(a: KeyUse, b: KeyUse, draws: dict[int, Any]) -> DensityError:
    if KeyRole.RETURNED in (a.role, b.role):
        a, b = (a, b) if a.role is KeyRole.RETURNED else (b, a)
        other = _user(b, draws) if b.role in _SPENDING else "further keys"
        return DensityError(
            f"one key is used for {other}, and may also be what {a.user} gives to a later draw. "
            + _SPLIT_BEFORE
        )
    eqns = [draws[n] for n in dict.fromkeys([a.user, b.user]) if n is not None]
    how = "two draws" if len(eqns) > 1 else "several steps of a loop, or lanes of a `vmap`"
    how = "a draw, and for further keys" if b.role is KeyRole.DERIVED else how
    return DensityError(f"one key is used for {how}: {listed(eqns)}. {CURE}")
