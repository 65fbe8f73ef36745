"""The exact method: one run for each sender's slice, and then a sweep of each receiver."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._base import UsageError, progress_bar
from .._harvest import Index
from .._interpreter import Staged, stage
from .._sweep import Compiler, sweep
from .circuit import Circuit, Leaves
from .slices import Slices


def exact_effects(circuit: Circuit, compiler: Compiler, most: int, progress: bool | None) -> Any:
    """The matrix of all the senders' slices by all the receivers' slices."""
    rows, columns = (sum(s.count for s in side) for side in (circuit.senders, circuit.receivers))
    if (runs := rows * (columns + 1)) > most:
        raise UsageError(
            f"The exact method needs {runs:,} runs for {rows:,} senders and {columns:,} receivers, "
            f"and `max_runs` is {most:,}. Find the strong edges with the gradient method, and "
            "check those with `jh.at[index]` in the place of axes. Or name fewer axes, or raise "
            "`max_runs`."
        )
    unpatched = compiler.evaluate(circuit.unpatched)
    index = jax.core.ShapedArray((), np.int32)
    program = stage(functools.partial(_from_sender, circuit, *unpatched[:2]), (), index)
    run = functools.partial(compiler.cached(_jit, program), program.consts)
    if not rows or _jax.is_staged() or any(isinstance(x, jax.core.Tracer) for x in program.consts):
        return lax.map(run, jnp.arange(rows, dtype=np.int32))
    found = []
    with progress_bar(progress, "edge_effects", "sender", rows) as show:
        for i in range(rows):
            found.append(jax.device_get(run(np.int32(i))))
            show(i + 1)
    return jnp.asarray(np.stack(found))


def _jit(program: Any) -> Any:
    return jax.jit(lambda consts, i: Staged(consts, program)(i))


def _from_sender(circuit: Circuit, base: Any, clean: list[Leaves], i: Any) -> Any:
    """The effects of the edges from the `i`th of all the senders' slices."""

    def record(i: Any) -> list[Leaves]:
        held = []
        for sender, xs, patch in zip(circuit.senders, clean, circuit.replacements, strict=True):
            held.append(list(map(jnp.where, sender.masks(i), patch.values, xs)))
            i -= sender.count
        return circuit.received(held)

    # With no slice replaced, the same code rounds alike. So a slice that no path reaches is equal.
    both = lax.map(record, jnp.stack([i, np.int32(-1)]))
    effects = []
    for receiver, pairs in zip(circuit.receivers, both, strict=True):
        differs = [(new != old) & ((new == new) | (old == old)) for new, old in pairs]
        patched = _swept(circuit, receiver, [new for new, _ in pairs])
        effects.append(jnp.where(receiver.any_in_each(differs), patched.ravel() - base, 0))
    return jnp.concatenate(effects)


def _swept(circuit: Circuit, receiver: Slices, record: Leaves) -> Any:
    if isinstance(receiver.part, Index):
        return circuit.with_slice(receiver, 0, record)
    value, path = receiver.unflatten(record), receiver.name.path
    return sweep(circuit.metric, path, axes=receiver.part, value=value, tag=circuit.tag)()
