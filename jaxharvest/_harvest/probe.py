"""An identity whose backward pass reports the gradient that reaches it, for `reap_grads`.

A scalar token passes through all the probes of a site, and its cotangent starts at 1. So JAX keeps
the backward pass of a site that the loss does not use. The cotangent also tells each execution
whether it counts: it is 0 in a branch that a lane did not take, and in the clobber modes it is 0
before the execution that was reaped.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from .. import _jax
from .._interpreter import as_index, chosen, filled, is_inexact
from .._runtime import batch_by_deferring, sow_effect

# (hit, *steps, *cotangents) -> ()
gradient_p = Primitive("sow_gradient")
_jax.define_by(gradient_p, lambda *args, **params: [])
gradient_p.def_effectful_abstract_eval(lambda *avals, **params: ([], {sow_effect}))
batch_by_deferring(gradient_p, gradient_p.impl, lambda args, **params: 0)


def probe(
    label: Hashable, clobbers: bool, leaves: list[Any], token: Any, pred: Any, steps: Sequence[Any]
) -> tuple[list[Any], Any]:
    floats = [is_inexact(leaf) for leaf in leaves]
    steps = [as_index(step) for step in steps]
    xs, token = _probe(label, clobbers, chosen(floats, leaves), token, pred, steps)
    return filled(floats, xs, leaves), token


def _forward(label: Hashable, clobbers: bool, xs: Any, token: Any, pred: Any, steps: Any) -> Any:
    # The token has a value for each lane. Tying the results to it gives each its own gradient.
    return ([jnp.where(token == 0, x, x) for x in xs], token), (pred, steps)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _probe(label: Hashable, clobbers: bool, xs: Any, token: Any, pred: Any, steps: Any) -> Any:
    return _forward(label, clobbers, xs, token, pred, steps)[0]


def _backward(label: Hashable, clobbers: bool, residuals: Any, cts: Any) -> Any:
    (pred, steps), (grads, token) = residuals, cts
    gradient_p.bind((token != 0) & pred, *steps, *grads, label=label)
    return grads, jnp.where(pred, 0, token) if clobbers else token, None, None


_probe.defvjp(_forward, _backward)
