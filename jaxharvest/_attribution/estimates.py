"""The gradient and integrated methods.

To first order, an edge's effect is <g, J d>. Here d is the change of the sender's slice, J is the
derivative of the receivers in the senders with all of those held, and g is the metric's gradient
in the receiver's slice.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._harvest import reap_grads
from .._interpreter import Staged, is_inexact, stage
from .._runtime import Misfit, blame
from .._sweep import (
    Compiler,
    SitePaths,
    Switching,
    are_slight,
    check_continuous,
    check_differentiable,
    unmasks,
)
from .batches import Labelled
from .circuit import Circuit, Leaves, leaves_of, paths
from .labels import Labels, compact
from .pairing import pair_products
from .slices import Slices

_MASKED = 1e8  # From this size a negative value counts as a mask, whatever reads it.


def estimated_effects(circuit: Circuit, compiler: Compiler, along: str | None, steps: int) -> Any:
    """The matrix of all the senders' slices by all the receivers' slices."""
    for one in (*circuit.senders, *circuit.receivers):
        with blame(one.site.execution.sown):
            check_differentiable(one.site)
            if not all(map(is_inexact, one.site.execution.avals)):
                raise Misfit('it holds integers or masks. Sow the floats apart, or use "exact".')
    found = []
    for patch in circuit.replacements:
        with blame(patch.site.execution.sown):
            found.append(check_continuous(patch))
    factors = stage(functools.partial(_factors, circuit, found, along, steps), ())
    sides = (_Numbering.of(side) for side in (circuit.senders, circuit.receivers))
    return compiler.cached(_jit, factors, *sides)(factors.consts)


@dataclasses.dataclass(frozen=True)
class _Numbering:
    """The labels of several sites, with their slices numbered in one sequence, as a cache key."""

    count: int
    key: tuple[Any, ...]
    labels: list[Labels] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, sites: list[Slices]) -> "_Numbering":
        starts = list(itertools.accumulate((one.count for one in sites), initial=0))
        labels = [
            np.broadcast_to(np.where(compact(x) < 0, -1, compact(x) + start), x.shape)
            for one, start in zip(sites, starts, strict=False)
            for x in one.labels
        ]
        return cls(
            starts[-1], tuple((x.shape, x.strides, compact(x).tobytes()) for x in labels), labels
        )


def _jit(program: Any, senders: _Numbering, receivers: _Numbering) -> Any:
    """The costly tracing is in here, and so happens once for equal programs."""

    def edge_effects(consts: list[Any]) -> Any:
        linear, changes, gradients, is_blind = Staged(consts, program)()
        tangents = list(map(Labelled, jax.tree.leaves(changes), senders.labels))
        cotangents = list(map(Labelled, jax.tree.leaves(gradients), receivers.labels))
        products = pair_products(linear, tangents, cotangents, (senders.count, receivers.count))
        return jnp.where(is_blind, jnp.nan, products)

    return jax.jit(edge_effects)


def _factors(circuit: Circuit, found: list[SitePaths], along: str | None, steps: int) -> Any:
    """J, d and g, and for each edge whether the estimate is blind to it.

    It is if the sender's slice unmasks something, or if there is a switch and the receiver has no
    slope at all, as the scores of a router that keeps one expert have none.
    """
    out, clean, received = circuit.unpatched()
    changes, is_blind = [], []
    for one, xs, patch, ways in zip(
        circuit.senders, clean, circuit.replacements, found, strict=True
    ):
        changes.append([jnp.where(x == v, 0, v - x) for x, v in zip(xs, patch.values, strict=True)])
        flags = [(x.real <= -_MASKED) & (d != 0) for x, d in zip(xs, changes[-1], strict=True)]
        is_blind.append(one.any_in_each(flags))
        if ways.exponentials or ways.may_rank:
            # Behind a norm, a switch is checked at the receivers.
            checks = bool(ways.exponentials), ways.switching if ways.may_rank else Switching.NEVER
            is_blind[-1] |= unmasks(patch, *checks, one.spread, (one.count,))

    def tangents(changes: list[Leaves]) -> list[Leaves]:
        return jax.linearize(circuit.received, clean)[1](changes)

    # With the primal run inside, it shows which row of a sender each layer takes.
    linear = stage(tangents, (), jax.tree.map(jax.typeof, clean))
    if along is None:
        gradients = _gradients(circuit)
    else:
        i = [one.key for one in circuit.senders].index(along)
        gradients = _averaged(circuit, circuit.senders[i], clean[i], changes[i], steps, received)
    blind = jnp.concatenate(is_blind)[:, None]
    if any(ways.switching for ways in found):
        is_flat = jnp.stack(
            [are_slight(x, out) for x in map(_largest_effects, received, gradients)]
        )
        blind = blind | jnp.repeat(is_flat, np.array([one.count for one in circuit.receivers]))
    return linear, changes, gradients, blind


def _largest_effects(values: Leaves, gradients: Leaves) -> Any:
    pairs = zip(values, gradients, strict=True)
    return jnp.stack([abs(x).max(initial=1) * abs(slope).max(initial=0) for x, slope in pairs])


def _gradients(circuit: Circuit) -> list[Leaves]:
    _, reaps, grads = reap_grads(
        circuit.metric, tag=circuit.tag, allowlist=paths(circuit.receivers)
    )()
    return [
        _held_gradient(circuit, one, leaves_of(reaps, [one])[0]) if one.spans_executions else plain
        for one, plain in zip(circuit.receivers, leaves_of(grads, circuit.receivers), strict=True)
    ]


def _held_gradient(circuit: Circuit, receiver: Slices, values: Leaves) -> Leaves:
    """Run 2 replaces all of a slice, so its earlier parts cannot act through its later ones."""

    def add(total: Leaves, i: Any) -> tuple[Leaves, None]:
        own = jax.grad(functools.partial(circuit.with_slice, receiver, i))(values)
        return list(map(jnp.add, total, own)), None

    return lax.scan(add, list(map(jnp.zeros_like, values)), jnp.arange(receiver.count))[0]


def _averaged(
    circuit: Circuit, sender: Slices, clean: Leaves, change: Leaves, steps: int, like: list[Leaves]
) -> list[Leaves]:
    """The mean of the gradients at the midpoints of equal parts of the line."""
    pairs = zip(sender.labels, change, strict=True)
    change = [jnp.where(compact(labels) >= 0, d, 0) for labels, d in pairs]

    def add(total: Any, share: Any) -> tuple[Any, None]:
        point = [x + share.astype(x.dtype) * d for x, d in zip(clean, change, strict=True)]
        gradients = _gradients(circuit.moved(sender, clean, point))
        return jax.tree.map(lambda t, g: t + g.astype(t.dtype) / steps, total, gradients), None

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, np.float32)), like)
    total, _ = lax.scan(add, zeros, (jnp.arange(steps) + 0.5) / steps)
    return jax.tree.map(lambda t, x: t.astype(x.dtype), total, like)
