"""Equations that compute nothing, and tell `tap` what happened in Python while it traced.

A note is an equation, and not an entry in a table, so that it stays with its operands when JAX
rewrites a jaxpr and renames them. For a layer `y = dense(x)`, the scope `dense` holds:

    note[role=input] x
    y = dot_general x w
    note[role=results] y
"""

from collections.abc import Sequence
from typing import Any, Literal

from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from .. import _jax

# "input", "arguments", "results": Those of a layer. No plant could reach a "fixed input".
# "read": Python has taken the operand's value. "overwritten": It has written to that NumPy array.
# "folded": Python has taken a value that it worked out for itself, from the same constants.
# "empty": The running scope has no other equation.
Role = Literal[
    "input", "fixed input", "arguments", "results", "read", "folded", "overwritten", "empty"
]

note_p = Primitive("note")


def note(role: Role, *values: Any) -> None:
    note_p.bind(*values, role=role)


def role_of(eqn: Any) -> Role | None:
    return eqn.params["role"] if eqn.primitive is note_p else None


def _on_primals(xs: Sequence[Any], _: Any, role: Role) -> tuple[list[Any], list[Any]]:
    return note_p.bind(*xs, role=role), []


def _keep_for_tap(_: Any, *rest: Any) -> tuple[list[bool], Any]:
    """Keeps notes while `tap` traces, unless a library prunes to learn what depends on what."""
    eqn = rest[-1]  # JAX 0.10 passes nothing else.
    is_kept = _jax.keeping_scopes.value and not _jax.is_pruning_for_a_library()
    return [is_kept] * len(eqn.invars), eqn if is_kept else None


def _not_recomputed(_: Any, unknown: Sequence[bool], present: Any, eqn: Any) -> Any:
    return None if any(unknown) else eqn, None, [], [], []


_jax.define_by(note_p, lambda *_, role: [])
note_p.def_abstract_eval(lambda *_, role: [])
ad.primitive_jvps[note_p] = _on_primals
ad.primitive_transposes[note_p] = lambda _, *xs, role: [None] * len(xs)
batching.primitive_batchers[note_p] = _on_primals
pe.dce_rules[note_p] = _keep_for_tap
pe.partial_eval_jaxpr_custom_rules[note_p] = _not_recomputed
