"""The two primitives that stand for a call of a sampler.

`mark` is bound while the user's function is traced. It returns the sampler's real result, and also
takes the key and the parameters. Once its key is known to derive from the function's, it becomes a
`draw`, whose result depends on nothing but those, so that the sampler's own code is dropped.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .. import _jax
from .._program import inner_jaxprs
from .laws.law import Law


@dataclasses.dataclass(frozen=True)
class Draw:
    """A call of a sampler. Each parameter has all the batch axes of the result, perhaps of size 1.

    Attributes:
        sampler: Its name in `jax.random`.
        law: Its distribution, or else why it has none.
        bounds: Constant ends of its range. Each may be None.
        cases: Its values, if they are few enough to be summed over.
        splits: Whether it derives further keys from its own.
        lanes: How many of the first axes are those of a `vmap`, and have a key for each element.
        number: Identifies it among the program's draws.
    """

    sampler: str
    law: Any
    bounds: tuple[Any, Any] = (None, None)
    cases: range | None = None
    splits: bool = True
    lanes: int = 0
    number: int = -1


mark_p, draw_p = Primitive("mark_draw"), Primitive("draw")


def mark(draw: Draw, result: Any, key: Any, *parameters: Any) -> Any:
    ranks = draw.law.own_ndims if isinstance(draw.law, Law) else ()
    batch = result.ndim - (draw.law.event_ndims if ranks else 0)
    ranked = [
        jax.lax.broadcast_to_rank(x, batch + rank)
        for x, rank in zip(parameters, ranks, strict=True)
    ]
    return mark_p.bind(result, key, *ranked, draw=draw)[0]


def draw_of(eqn: Any) -> Any:
    """The `Draw` of an equation, or None if it is no draw."""
    return eqn.params["draw"] if eqn.primitive is draw_p else None


def draws_in(eqn: Any) -> list[Any]:
    """The equation itself if it is a draw, and else the draws in its bodies."""
    if eqn.primitive is draw_p:
        return [eqn]
    return [own for body in inner_jaxprs(eqn) for own in _draws_in_body(body)]


def draws_among(eqns: Iterable[Any]) -> list[Any]:
    """The draws among these equations and in their bodies, in order."""
    return [draw for eqn in eqns for draw in draws_in(eqn)]


@_jax.weak_cache(trace_context_in_key=False)
def _draws_in_body(body: Any) -> list[Any]:
    return draws_among(_jax.parts(body)[0].eqns)


def _batch(axis_data: Any, args: Sequence[Any], dims: Sequence[Any], *, draw: Draw) -> Any:
    """The rule for `vmap`. It copies a key that lanes share, so that `keys.py` sees it repeated."""
    if all(dim is None for dim in dims):
        return mark_p.bind(*args, draw=draw), [None]
    fronted = [
        x[None] if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)
    ]
    fronted[:2] = (jnp.broadcast_to(x, (axis_data.size, *x.shape[1:])) for x in fronted[:2])
    return mark_p.bind(*fronted, draw=dataclasses.replace(draw, lanes=draw.lanes + 1)), [0]


_jax.define_by(mark_p, lambda result, *_, draw: [result])
mark_p.def_abstract_eval(lambda result, *_, draw: [result])
batching.fancy_primitive_batchers[mark_p] = _batch
ad.primitive_jvps[mark_p] = lambda xs, dots, draw: (mark_p.bind(*xs, draw=draw), [dots[0]])

draw_p.multiple_results = True
draw_p.def_abstract_eval(lambda *_, draw, aval: [aval])
