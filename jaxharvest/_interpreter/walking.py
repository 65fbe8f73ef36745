"""Runs a jaxpr under a handler, and rewrites bodies so that they carry its channels."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive

from .. import _jax
from .._jax import Aval, Jaxpr, Params
from .channels import Extents, Inputs, Outputs, extents_of
from .claims import Survey
from .handler import Context, Frame
from .meshes import is_another_mesh, on_mesh, reshard, retype, spec_of
from .survey import RULES, survey_equations


def walk(frame: Frame, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr. Equations with nothing to handle are bound again as they are."""
    _, surveys = survey_equations(jaxpr, frame.handler)
    jaxpr, consts = _jax.parts(jaxpr)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if type(atom) is Literal else env[atom] for atom in atoms]

    scopes = source_info_util.current_name_stack()
    for eqn, survey in zip(jaxpr.eqns, surveys, strict=True):
        primitive, source = eqn.primitive, eqn.source_info
        line = source_info_util.user_context(
            source.traceback, name_stack=scopes + source.name_stack
        )
        with line, eqn.ctx.manager:
            if survey:
                avals = [atom.aval for atom in eqn.invars]
                outs = handle(frame, survey, primitive, eqn.params, avals, read(eqn.invars))
            else:
                outs = bind(primitive, eqn.params, read(eqn.invars))
        env.update(zip(eqn.outvars, outs, strict=True))
    return read(jaxpr.outvars)


def bind(primitive: Primitive, params: Params, args: list[Any]) -> Sequence[Any]:
    outs = primitive.bind(*args, **primitive.get_bind_params(params))
    return outs if primitive.multiple_results else [outs]


def handle(
    frame: Frame,
    survey: Survey,
    primitive: Primitive,
    params: Params,
    avals: Sequence[Aval],
    args: list[Any],
) -> Sequence[Any]:
    """Runs an equation that the handler claims, or that holds one."""
    if is_another_mesh(frame.mesh):
        return _across_meshes(
            frame, survey, lambda f: handle(f, survey, primitive, params, avals, args)
        )
    if claim := frame.handler.claim(primitive, params, avals):
        outs = frame.handler.apply(frame, claim, primitive, params, args)
        frame.advance(claim.key, 1)
        return outs
    if rule := RULES.get(primitive.name):
        return rule.run(frame, survey, primitive, params, args)
    return bind(primitive, params, args)


def _across_meshes(frame: Frame, survey: Survey, run: Callable[[Frame], Any]) -> Sequence[Any]:
    """Inside `auto_axes` or `explicit_axes` arrays have other types, so channels are cast."""
    with on_mesh(frame.mesh):
        inputs = frame.inputs(survey)
    inner = Frame(frame.context, jax.tree.map(retype, inputs))
    outs = run(inner)
    outputs = inner.outputs(extents_of(survey))
    with on_mesh(frame.mesh):
        outputs = jax.tree.map(retype, outputs)
        cells = jax.tree.map(lambda x, old: reshard(x, spec_of(old)), outputs.cells, inputs.cells)
        frame.absorb(survey, outputs._replace(cells=cells))
    return outs


class RewrittenBody(NamedTuple):
    """A rewritten jaxpr, and the tree of its results."""

    jaxpr: Jaxpr
    out_tree: Any

    def unflatten(self, outs: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self.out_tree, outs)


def rewrite(f: Callable[..., Any], jaxpr: Jaxpr, static: Hashable, *args: Any) -> RewrittenBody:
    """Traces `f(jaxpr, static, *args)`, where `args` are pytrees of values or of their types.

    The result lives as long as `jaxpr` does. So a body is traced once however often it is
    called, and JAX, which caches by jaxpr, compiles it no more often than the original.
    """
    leaves, tree = jax.tree.flatten(args)
    return _rewrite(jaxpr, f, static, tree, tuple(map(_jax.type_of, leaves)))


@_jax.weak_cache
def _rewrite(
    jaxpr: Jaxpr, f: Callable[..., Any], static: Hashable, tree: Any, avals: tuple[Aval, ...]
) -> RewrittenBody:
    return trace_trees(functools.partial(f, jaxpr, static), tree, avals, like=jaxpr)


def trace_trees(
    f: Callable[..., Any], tree: Any, avals: Sequence[Aval], like: Jaxpr = None
) -> RewrittenBody:
    """Traces a function of pytrees, whose arguments have this structure and these leaves."""
    out_trees = []

    def flat(*leaves: Any) -> list[Any]:
        outs, out_tree = jax.tree.flatten(f(*jax.tree.unflatten(tree, leaves)))
        out_trees.append(out_tree)
        return outs

    return RewrittenBody(_jax.trace(flat, avals, like), out_trees[0])


def in_avals(jaxpr: Jaxpr) -> list[Aval]:
    return [v.aval for v in _jax.parts(jaxpr)[0].invars]


class Call:
    """Bodies that take every channel after their own operands, and return them after their own."""

    def __init__(self, frame: Frame, survey: Survey) -> None:
        self._frame, self._survey = frame, survey
        self._inputs = frame.inputs(survey)
        self.operands = jax.tree.leaves(self._inputs)

    def body(self, jaxpr: Jaxpr) -> RewrittenBody:
        static = (self._frame.context, extents_of(self._survey))
        return rewrite(_call, jaxpr, static, in_avals(jaxpr), self._inputs)

    def finish(self, body: RewrittenBody, outs: Sequence[Any]) -> list[Any]:
        """Hands the channels back to the frame, and returns the body's own results."""
        results, outputs = body.unflatten(outs)
        self._frame.absorb(self._survey, outputs)
        return results


def _call(
    jaxpr: Jaxpr, static: tuple[Context, Extents], args: list[Any], inputs: Inputs
) -> tuple[list[Any], Outputs]:
    context, extents = static
    frame = Frame(context, inputs)
    return walk(frame, jaxpr, args), frame.outputs(extents)
