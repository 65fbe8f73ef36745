"""Finds which of many slices matter, in few runs if none does. This is group testing.

Slices are first tried in pools, and only if a pool matters is each tried alone. In a single pool of
them all, two effects could cancel. So each slice is in half of the pools, and its neighbours are in
other halves.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._interpreter import Staged, on_any_device
from ..._program import zeros_of

_POOLS = 10
_HALVES = [sum(1 << i for i in half) for half in itertools.combinations(range(_POOLS), _POOLS // 2)]
# A bit for each pool. The order is shuffled and the period prime, to follow no pattern of the axes.
_CODES = np.random.default_rng(0).permutation(np.array(_HALVES, np.int32))[:251]


def culprits(trial: Staged, matters: Callable[[Any, Any, Any], Any], suspects: Any) -> Any:
    """Whether `matters(picked, trial(none), trial(picked))` for each suspect that is picked alone.

    `suspects` and `picked` have a boolean for each slice. The trial of none is a step of the same
    loop as the others, so that all are compiled, and round, alike.
    """
    suspects, varying = in_step(suspects, trial), _jax.varying(suspects)
    ranks = jnp.cumsum(suspects, dtype=np.int32) - 1
    count, codes = suspects.sum(dtype=np.int32), jnp.asarray(_CODES)[ranks % len(_CODES)]
    first = np.int32(-_POOLS - 1)  # The pools follow, and from 0 the suspects, by their ranks.

    def step(carry: Any) -> Any:
        i, before, found = carry
        in_pool = (codes >> jnp.maximum(~i, 0)) & 1 == 1
        picked = suspects & jnp.where(i < 0, in_pool, ranks == i)
        after = trial(picked)
        before = jax.tree.map(lambda new, old: jnp.where(i == first, new, old), after, before)
        does_matter = matters(picked, before, after)
        does_matter = on_any_device(does_matter, _jax.varying(does_matter) - varying)
        goes_on = in_step(does_matter, trial) | (count <= _POOLS)
        after_pool = jnp.where(goes_on, 0, jnp.where(i == -1, count, i + 1))
        found |= picked & does_matter & (i >= 0)
        return jnp.where(i < 0, after_pool, i + 1), before, found

    nothing = jax.tree.unflatten(trial.program.out_tree, list(map(zeros_of, trial.avals)))
    start = jnp.where(count > 0, first, 0), nothing, jnp.zeros_like(suspects)
    start = jax.tree.map(lambda x: _jax.vary(x, varying), start)
    return lax.while_loop(lambda carry: carry[0] < count, step, start)[2]


def in_step(flags: Any, program: Staged) -> Any:
    """Flags that decide whether a program runs, made the same on the devices that it joins.

    Otherwise a device would wait for ever in a collective that another one skips.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    axes = tuple(axis for axis in manual if axis in _jax.named_axes(program.program.jaxpr))
    return _jax.vary(on_any_device(flags, axes), _jax.varying(flags))
