"""The rule for a function with a `jh.custom_inverse`.

A marker equation joins that function's arguments to its results (`lowering/custom.py`), and the
step goes through the marker. The function's body is used only for what the user left out: the
inverse, the log-determinant, or the derivatives of an inverse that may search (`searches.py`).
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from ... import _jax
from ..._base import NonInvertibleError, UsageError
from ..._interpreter import chosen, filled, trace_trees
from ..._program import CustomCall, HiCall, higher_order, inner_jaxprs
from ..execution import matrices
from ..execution.blocks import Blocks, Components, flatten, unflatten
from ..execution.run import Binding, NoPreimage, Run, conform
from ..execution.schedule import Plan
from ..graph.graph import Graph, Op, Var, is_complex, is_float
from ..graph.links import Axes, Link
from ..graph.masks import ALL, NONE
from ..graph.rule import InverseRule, Obstacle, State, Step, live_masks, register, rule_of
from ..lowering.custom import CustomRule, call_pruned
from ..lowering.effects import muted, quietly
from ..lowering.normalise import normalise
from ..planner.plan import plan
from . import searches
from .bodies import distinct, failure

# A Jacobian with blocks of this many unknowns is cheap.
_FEW_UNKNOWNS = 64
_KNOW_MORE = "Make more of its arguments known."


class _Marker(InverseRule):
    filler = None

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        for j, var in enumerate(op.outs):
            yield op.params["count"] + j, j, Axes.aligned(var.shape, var.shape)

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        rule: CustomRule = op.params["recipe"]
        unknown = [state.known(var) is not ALL for var in op.ins[: op.params["count"]]]
        if any(unknown[: rule.closure]):
            reason = f"{rule} closes over a value that is not known"
            yield Obstacle(op, False, reason, "Pass that value as an argument.")
        elif any(unknown):
            try:
                yield _MarkedCall(op, unknown).step(state)
            except NonInvertibleError as error:
                reason = f"{rule} declined" + (f": {str(error).rstrip('.')}" if str(error) else "")
                yield Obstacle(op, False, reason, _KNOW_MORE)


class _MarkedCall:
    """One call of the function, of whose operands these are `unknown`."""

    def __init__(self, op: Op, unknown: list[bool]) -> None:
        self._op, self._operands, self._unknown = op, op.ins[: len(unknown)], unknown
        self._rule: CustomRule = op.params["recipe"]
        xs, self._terms = self._trace_rule()
        self._has_inverse = xs is not None
        self._solved = [u and (xs is None or xs[i] is not None) for i, u in enumerate(unknown)]
        self._xs = chosen(self._solved, self._operands)
        self._xs_search &= any(is_float(x) or is_complex(x) for x in self._xs)
        self._check_shapes(xs)
        self._mask = ALL  # The elements to solve for. Only an elementwise call can do with fewer.
        self._plan: Plan | None = None

    # Planning

    def _trace_rule(self) -> Any:
        """Returns the types of the rule's values and terms, and notes which of them may search."""
        avals = [None if u else v.aval for v, u in zip(self._operands, self._unknown, strict=True)]
        leaves, tree = jax.tree.flatten((avals, [y.aval for y in self._op.outs]))
        with self._op.retracing():
            body, count = trace_trees(self._rule.backward, tree, leaves), len(self._op.outs)
            types = body.unflatten(body.jaxpr.out_avals)
            values = np.arange(len(body.jaxpr.out_avals)) < len(jax.tree.leaves(types[0]))
            xs, terms = (_jax.prune(body.jaxpr, used.tolist()) for used in (values, ~values))
            self._is_poor_guess = searches.iterates(xs) or searches.is_flat(xs, count)
            self._xs_search = self._is_poor_guess or searches.decides(xs) or self._is_long(xs, 1)
            self._terms_search = (
                searches.decides(terms)
                or (self._is_poor_guess and searches.is_flat(terms, count))
                or self._is_long(terms, 2)  # It may hold the inverse, and the function's slope.
            )
        return types

    def _is_long(self, jaxpr: _jax.Jaxpr, formulas: int) -> bool:
        """Whether a part of the rule does more work on the results than so many formulas would."""
        outs, count = self._op.outs, len(_jax.parts(jaxpr)[0].invars)
        work = searches.work(jaxpr, [i >= count - len(outs) for i in range(count)]) / formulas
        spare = searches.SPARE_WORK * sum(y.size for y in outs)
        if work <= spare:
            return False
        forward = _jax.trace(self._rule.forward, [var.aval for var in self._operands])
        return work > spare + searches.work(forward, self._unknown, enters_rules=True)

    def _check_shapes(self, xs: Sequence[Any] | None) -> None:
        for x, var in zip(chosen(self._solved, xs) if xs else (), self._xs, strict=False):
            if x.shape != var.shape:
                raise UsageError(
                    f"The value from {self._rule} has the shape {x.shape}, but the argument has "
                    f"{var.shape}."
                )
        shapes = [var.shape for var in (*self._xs, *self._op.outs)]
        for term in (
            self._terms or ()
        ):  # They are summed, so one that broadcasts would be miscounted.
            summed = tuple(size for size in term.shape if size != 1)
            leading = (tuple(size for size in shape if size != 1) for shape in shapes)
            if not any(shape[: len(summed)] == summed for shape in leading):
                raise UsageError(
                    f"The log-determinant from {self._rule} has the shape {term.shape}. It must "
                    f"be one total, or a term for each element of the shape {shapes[0]}."
                )

    def step(self, state: State) -> Step | Obstacle:
        op, rule = self._op, self._rule
        if not self._xs:
            return Obstacle(op, False, f"{rule} solves for nothing", _KNOW_MORE)
        spends = [(y, state.credit(y)) for y in op.outs]
        solves = [(x, ~state.known(x)) for x in self._xs]
        if not all(state.known(y) is ALL for y in op.outs) or any(map(state.known, self._xs)):
            self._mask = state.credit(op.out) & solves[0][1]
            if not (self._mask and self._is_elementwise()):
                reason = f"{rule} needs its whole result, and only a part is known"
                return Obstacle(op, False, reason, "Apply it only to the elements that it changes.")
            spends, solves = [(op.out, self._mask)], [(self._xs[0], self._mask)]
        if not self._has_inverse or self._terms is None:
            found = self._planned(self._body())
            if not self._has_inverse and not found.complete:
                return failure(op, [found], "it has a log-determinant but no inverse")
            # On elements outside the mask, the guards of the body's steps might fail.
            if found.complete and (self._mask is ALL or not self._has_inverse):
                self._plan = found
        reads = [(v, ALL) for v, u in zip(self._operands, self._unknown, strict=True) if not u]
        reads += [(y, ALL) for y in op.outs if state.known(y) is ALL and state.credit(y) is not ALL]
        spent, solved = (sum(mask.count(v.shape) for v, mask in own) for own in (spends, solves))
        mixes = not (self._is_elementwise() if self._terms is None else self._is_shaped_alike())
        wastes = not distinct(solves) or (self._terms is None and spent != solved)
        return Step(
            [op], spends, solves, self._solve, self._measure, reads, mixes=mixes, wastes=wastes
        )

    def _body(self, solvers: bool = False) -> Graph:
        """If an inverse is given, the graph's plan may use nonlinear `solvers` only if asked to."""
        memo = self._op.memo.setdefault(tuple(self._unknown), {})
        if solvers not in memo:
            inputs = [
                Var(var.aval, unknown, outer=var, is_copy=not unknown, spread=var.spread)
                for var, unknown in zip(self._operands, self._unknown, strict=True)
            ]
            with self._op.retracing():
                jaxpr = muted(_jax.trace(self._rule.forward, [v.aval for v in inputs]))
            affine_only = self._has_inverse and not solvers
            setting = dataclasses.replace(self._op.setting, affine_only=affine_only)
            memo[solvers] = normalise(jaxpr, inputs, setting, self._op)
        return memo[solvers]

    def _planned(self, body: Graph) -> Plan:
        known = [NONE if unknown else ALL for unknown in self._unknown]
        return plan(body, known, [ALL] * len(self._op.outs))

    def _is_shaped_alike(self) -> bool:
        """Whether one array gives one of its shape, with a term for each element if it has any."""
        groups = (self._xs, self._op.outs, self._xs if self._terms is None else self._terms)
        return all([x.shape for x in group] == [self._op.out.shape] for group in groups)

    def _is_elementwise(self) -> bool:
        if not self._is_shaped_alike():
            return False
        return self._blocks.width == 1 and np.array_equal(self._blocks.rows, self._blocks.columns)

    # Running

    def _solve(self, run: Run) -> None:
        op, ys = self._op, [run.read(y) for y in self._op.outs]
        if self._mask is not ALL:
            ys = [run.where(self._mask, ys[0], self._safe_results(run)[0])]
        if self._has_inverse and run.mode.mends:
            trial: Any = self._rule.backward(*lax.stop_gradient((self._known(run), ys)))[0]
            run.require(
                ok := jnp.all(jnp.isfinite(flatten(chosen(self._solved, trial)))), NoPreimage()
            )
            ys = list(map(functools.partial(jnp.where, ok), ys, self._safe_results(run)))
        xs, terms = self._apply_rule(run, ys)
        if xs is None:
            assert self._plan is not None
            mode = run.mode._replace(log_det=False, per_element=False)
            known = [None if x is None else Binding(x) for x in self._known(run)]
            inner = self._plan.solve(mode, known, list(map(Binding, ys)))
            run.absorb_run(inner)
            xs = [inner.read(var) for var in self._plan.graph.inputs]
        xs = chosen(self._solved, xs)
        xs = self._with_true_slopes(run, xs, ys) if self._xs_search else xs
        handed = self._record(run, xs, terms, op.out)
        for var, x in zip(self._xs, xs, strict=True):
            run.write(var, Binding(x, handed), self._mask)

    def _measure(self, run: Run) -> None:
        op = self._op
        run.evaluate(op)
        xs, ys = [run.read(x) for x in self._xs], [run.read(y) for y in op.outs]
        if self._mask is not ALL:
            xs = [run.where(self._mask, xs[0], 0.5)]
            ys = [run.where(self._mask, ys[0], self._safe_results(run)[0])]
        terms = None if self._terms is None else self._apply_rule(run, ys)[1]
        if (handed := self._record(run, xs, terms, self._xs[0])) is not None:
            run.hand_on(op.out, handed, self._mask)

    def _known(self, run: Run) -> list[Any]:
        pairs = zip(self._operands, self._unknown, strict=True)
        return [None if unknown else run.read(var) for var, unknown in pairs]

    def _with(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        """All the operands, with these values for the ones that are solved for."""
        known = [run.read(var) for var in self._operands]
        return filled(self._solved, list(map(conform, xs, self._xs)), known)

    def _safe_results(self, run: Run) -> Sequence[Any]:
        """Valid results, to put in place of unknown or invalid ones."""
        return lax.stop_gradient(self._forward(run, [0.5] * len(self._xs)))

    def _forward(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        """Evaluates the body without its custom derivatives, so autodiff gives its true slopes."""
        body = self._body()
        values = dict(zip(body.inputs, self._with(run, xs), strict=True))
        for op in body.ops:
            args = [values.get(var, var.value) for var in op.ins]
            outs = (
                rule_of(op).linear(op, args) if any(v.live for v in op.ins) else op.evaluate(args)
            )
            values.update(zip(op.outs, outs, strict=True))
        return [values[var] for var in body.outputs]

    def _apply_rule(self, run: Run, ys: Sequence[Any]) -> tuple[Any, Any]:
        """The rule's values and terms. Those that may come from a search have no derivatives."""
        args = self._known(run), ys
        if not (self._xs_search or self._terms_search):
            return self._rule.backward(*args)

        def part(i: int, search: bool) -> Any:
            own = lax.stop_gradient(args) if search else args
            return call_pruned(lambda *args: self._rule.backward(*args)[i], own)

        return part(0, self._xs_search), part(1, self._terms_search)

    # The function's Jacobian

    @functools.cached_property
    def _blocks(self) -> Blocks:
        body, components = self._body(), Components()
        for op in body.ops:
            components.join(op, live_masks(op.ins), live_masks(op.outs))
        sides = (
            chosen(_floats(own), own) for own in (body.outputs, chosen(self._solved, body.inputs))
        )

        def labels(own: list[Var]) -> np.ndarray:
            parts = np.repeat([1 + is_complex(var) for var in own], [var.size for var in own])
            return np.repeat(components.labels(dict.fromkeys(own, ALL)), parts)

        return Blocks(*map(labels, sides))

    def _flat(self, run: Run, xs: Sequence[Any]) -> tuple[Callable[[Any], Any], Any]:
        """The function from one vector of floats to another, and the vector that `xs` is."""

        def f(x: Any) -> Any:
            return _vector(self._forward(run, _from_vector(x, self._xs, xs)), self._op.outs)

        return f, _vector(xs, self._xs)

    def _why_too_large(self) -> str | None:
        return self._blocks.too_large(max(v.size for op in self._body().ops for v in op.outs))

    def _why_no_slopes(self, run: Run, xs: Sequence[Any]) -> str | None:
        for op in self._body().ops:
            if any(v.live for v in op.ins) and any(map(_has_rules, jaxprs_in_params(op.params))):
                return f"{op} holds a `stop_gradient` or a custom derivative"
        f, x = self._flat(run, xs)
        try:
            jax.eval_shape(lambda x: jax.jvp(f, (x,), (x,)), x)
        except (ValueError, NotImplementedError):
            return "JAX cannot differentiate the function"
        return None

    def _why_no_log_det(self, run: Run, xs: Sequence[Any]) -> str | None:
        shape = None if self._blocks.is_square else "its Jacobian is not square"
        return self._why_too_large() or self._why_no_slopes(run, xs) or shape

    def _refusing_slopes(self, run: Run, inputs: Sequence[Any], dtype: Any, cause: str) -> Any:
        reason = (
            f"Cannot differentiate {self._rule}: it may search for its result, and {cause}. Give "
            "it a derivative with `jax.custom_jvp`."
        )
        return searches.without_slopes((self._known(run), inputs), dtype, reason)

    def _with_true_slopes(self, run: Run, xs: Sequence[Any], ys: Sequence[Any]) -> list[Any]:
        """`xs`, with the derivatives that they have as the preimage of `ys`."""
        (f, x), y, blocks = self._flat(run, xs), _vector(ys, self._op.outs), self._blocks
        is_square, too_large = blocks.is_square and x.size == y.size, self._why_too_large()
        cause = self._why_no_slopes(run, xs) or (None if is_square else too_large)
        if any(rows.size < columns.size for rows, columns in blocks.groups):
            cause = "the function has fewer outputs than inputs"
        if cause:
            return [x + self._refusing_slopes(run, ys, x.dtype, cause) for x in xs]

        def written(known: Sequence[Any], y: Any) -> Any:
            outs = list(map(conform, _from_vector(y, self._op.outs, ys), self._op.outs))
            found = quietly(self._rule.backward, known, outs)[0]
            return _vector(list(map(conform, chosen(self._solved, found), self._xs)), self._xs)

        known = self._known(run)
        # With a square Jacobian both ways give the same derivative, so the choice is one of cost.
        if is_square and (too_large or (blocks.width > _FEW_UNKNOWNS and not self._is_poor_guess)):
            guess = functools.partial(written, lax.stop_gradient(known))
            root = searches.as_wide_root(f, guess, x, y, self._body(), self._rule.name)
        else:
            root = searches.as_root(f, blocks, x, y)
            if not (blocks.is_square or self._is_poor_guess):
                root += searches.slopes_off_range(f, functools.partial(written, known), root, y)
        return _from_vector(root, self._xs, xs)

    # The log-determinant

    def _record(self, run: Run, xs: Sequence[Any], ildjs: Sequence[Any] | None, source: Var) -> Any:
        """Adds the terms to the ledger, or returns them if they travel with the elements."""
        if not run.mode.log_det:
            return None
        terms = self._derived(run, xs) if ildjs is None else [-run.real(term) for term in ildjs]
        if self._terms_search:
            terms[0] += self._slopes_of_terms(run, xs, terms[0].shape)
        if run.mode.per_element:
            return run.terms(source) + run.where(self._mask, terms[0], 0)
        for term in terms:
            run.add(self._op, term, mask=self._mask)
        return None

    def _slopes_of_terms(self, run: Run, xs: Sequence[Any], shape: Any) -> Any:
        """Zero, with the derivatives of the function's own log-determinant."""
        own = self._plan if self._plan and not self._plan.surplus else None
        if own is None and self._blocks.width > _FEW_UNKNOWNS:
            own = self._planned(self._body(solvers=True))  # Its guards go unread.
        if own is not None and own.complete and not own.surplus and not self._is_elementwise():
            mode = run.mode._replace(per_element=False, explains=False, mends=False)
            total = own.measure(mode, [Binding(x) for x in self._with(run, xs)]).ledger().log_det
        elif cause := self._why_no_log_det(run, xs):
            return self._refusing_slopes(run, xs, run.mode.dtype, cause)
        elif self._is_elementwise():
            return searches.only_slopes(run.real(self._by_jacobian(run, xs)[0]))
        else:
            total = run.real(sum(term.sum() for term in self._by_jacobian(run, xs)))
        return searches.only_slopes(total) / math.prod(shape)

    def _derived(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        if self._plan is not None and not self._plan.surplus:
            inner = self._plan.measure(run.mode, [Binding(x) for x in self._with(run, xs)])
            run.absorb_run(inner)
            return [inner.terms(self._plan.graph.outputs[0])] if run.mode.per_element else []
        if cause := self._why_no_log_det(run, xs):
            raise NonInvertibleError(
                f"Cannot derive the log-determinant for {self._rule}: {cause}. Give it an `f_ildj`."
            )
        return self._by_jacobian(run, xs)

    def _by_jacobian(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        terms = [matrices.factor(a).log_det for a in self._blocks.jacobians(*self._flat(run, xs))]
        if not self._is_elementwise():
            return terms
        return [self._blocks.by_column([terms[0][:, None]]).reshape(self._op.out.shape)]


def _floats(variables: Sequence[Var]) -> list[bool]:
    """Which variables a Jacobian covers: the floats, real or complex, if there are any."""
    floats = [is_float(var) or is_complex(var) for var in variables]
    return floats if any(floats) else [True] * len(variables)


def _vector(values: Sequence[Any], variables: Sequence[Var]) -> Any:
    pairs = chosen(_floats(variables), list(zip(values, variables, strict=True)))
    parts = [jnp.stack([jnp.real(x), jnp.imag(x)], -1) if is_complex(v) else x for x, v in pairs]
    return matrices.precise(flatten(parts))


def _from_vector(vector: Any, variables: Sequence[Var], others: Sequence[Any]) -> list[Any]:
    own = chosen(floats := _floats(variables), variables)
    layouts = [
        Var(jax.core.ShapedArray((*v.shape, 2), vector.dtype)) if is_complex(v) else v for v in own
    ]
    pairs = zip(unflatten(vector, layouts), own, strict=True)
    values = [lax.complex(x[..., 0], x[..., 1]) if is_complex(var) else x for x, var in pairs]
    return filled(floats, values, others)


def _has_rules(jaxpr: _jax.Jaxpr) -> bool:
    """Whether autodiff may not give its true slopes. The rules of JAX's own functions do."""
    for eqn in _jax.parts(jaxpr)[0].eqns:
        bodies = inner_jaxprs(eqn)
        if bodies and all(map(_jax.is_jax_code, bodies)):
            continue
        is_custom = isinstance(higher_order(eqn.primitive), CustomCall | HiCall)
        if is_custom or eqn.primitive is lax.stop_gradient_p or any(map(_has_rules, bodies)):
            return True
    return False


register(_Marker(), "custom_inverse")
