"""The rule for a function with a `custom_inverse`. Credit goes by the marker, never by the body."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from ... import _jax
from ..._base import NonInvertibleError, UsageError
from ..._jax import Jaxpr
from ..._program import CustomCall, HiCall, higher_order
from ..execution import matrices
from ..execution.blocks import Blocks, Components, flatten, unflatten
from ..execution.run import Binding, Run, blank, conform
from ..execution.schedule import Plan
from ..execution.searches import (
    FEW_UNKNOWNS,
    as_root,
    as_wide_root,
    decides,
    is_flat,
    iterates,
    only_slopes,
    slopes_agree,
    tolerance_of,
    with_slopes_if,
    without_slopes,
)
from ..graph.graph import Graph, Op, Var, is_float
from ..graph.links import Axes, Link
from ..graph.masks import ALL, NONE
from ..graph.rule import InverseRule, Obstacle, State, Step, register, rule_of
from ..lowering.custom import CustomRule, call_pruned
from ..lowering.effects import muted, quietly
from ..planner.plan import plan
from .bodies import body_of, distinct, failure


class _Marker(InverseRule):
    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        for j, var in enumerate(op.outs):
            yield op.params["count"] + j, j, Axes.aligned(var.shape, var.shape)

    def filler(self, op: Op) -> float | None:
        return None

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        recipe: CustomRule = op.params["recipe"]
        operands = op.ins[: op.params["count"]]
        unknown = [state.known(var) is not ALL for var in operands]
        if not any(unknown):
            return
        if any(unknown[: recipe.closure]):
            reason = f"{recipe} closes over a value that is not known"
            yield Obstacle(op, False, reason, "Pass that value as an argument.")
            return
        try:
            yield _Custom(op, operands, unknown).step(state)
        except NonInvertibleError as error:
            reason = f"{recipe} declined" + (f": {str(error).rstrip('.')}" if str(error) else "")
            yield Obstacle(op, False, reason, "Make more of its arguments known.")


class _Custom:
    def __init__(self, op: Op, operands: list[Var], unknown: list[bool]) -> None:
        self._op, self._operands, self._unknown = op, operands, unknown
        self._recipe: CustomRule = op.params["recipe"]
        xs, self._terms = self._shapes()
        self._given_inverse = xs is not None
        solved = [u and (xs is None or xs[i] is not None) for i, u in enumerate(unknown)]
        self._places = [i for i, s in enumerate(solved) if s]
        self._xs = [operands[i] for i in self._places]
        for i in self._places if xs else ():
            if xs[i].shape != operands[i].shape:
                raise UsageError(
                    f"The value from {self._recipe} has the shape {xs[i].shape}, but the "
                    f"argument has {operands[i].shape}."
                )
        self._check_terms()
        self._mask = ALL
        self._plan: Plan | None = None
        self._blocks: Blocks | None = None

    def _shapes(self) -> Any:
        avals = [None if u else v.aval for v, u in zip(self._operands, self._unknown, strict=True)]
        known, found = [aval for aval in avals if aval is not None], []

        def call(*args: Any) -> list[Any]:
            given = iter(args)
            results = self._recipe.backward([aval and next(given) for aval in avals], list(given))
            found.append(jax.tree.map(lambda x: jax.typeof(jnp.asarray(x)), results))
            return jax.tree.leaves(results)

        with self._op.retracing():
            jaxpr = _jax.trace(call, [*known, *(y.aval for y in self._op.outs)])
            values = np.arange(len(jaxpr.out_avals)) < len(jax.tree.leaves(found[0][0]))
            xs, terms = (_jax.prune(jaxpr, used.tolist()) for used in (values, ~values))
            count = len(self._op.outs)
            self._xs_search = self._is_poor_guess = iterates(xs) or is_flat(xs, count)
            self._terms_search = iterates(terms) or (self._xs_search and is_flat(terms, count))
            self._xs_decide, self._terms_decide = decides(xs), decides(terms)
        return found[0]

    def _check_terms(self) -> None:
        """Terms are summed, so one that is meant to broadcast would be miscounted."""
        shapes = [var.shape for var in (*self._xs, *self._op.outs)]
        for term in self._terms or ():
            summed = tuple(size for size in term.shape if size != 1)
            leading = (tuple(size for size in shape if size != 1) for shape in shapes)
            if not any(shape[: len(summed)] == summed for shape in leading):
                raise UsageError(
                    f"The log-determinant from {self._recipe} has the shape {term.shape}. It must "
                    f"be one total, or a term for each element of the shape {shapes[0]}."
                )

    def _body(self, solvers: bool = False) -> Graph:
        """With `solvers`, its plan may use them even though the user has given an inverse."""
        memo = self._op.memo.setdefault(tuple(self._unknown), {})
        if solvers not in memo:
            inputs = [
                Var(var.aval, unknown, outer=var, is_copy=not unknown, spread=var.spread)
                for var, unknown in zip(self._operands, self._unknown, strict=True)
            ]
            with self._op.retracing():
                jaxpr = muted(_jax.trace(self._recipe.forward, [v.aval for v in inputs]))
            affine_only = self._given_inverse and not solvers
            setting = dataclasses.replace(self._op.setting, affine_only=affine_only)
            memo[solvers] = body_of(self._op, jaxpr, inputs, setting)
        return memo[solvers]

    def step(self, state: State) -> Step | Obstacle:
        op, recipe = self._op, self._recipe
        if not self._xs:
            return Obstacle(
                op, False, f"{recipe} solves for nothing", "Make more of its arguments known."
            )
        spends, solves = (
            [(y, state.credit(y)) for y in op.outs],
            [(x, ~state.known(x)) for x in self._xs],
        )
        if not all(state.known(y) is ALL for y in op.outs) or any(map(state.known, self._xs)):
            self._mask = state.credit(op.out) & solves[0][1]
            if not (self._mask and self._is_elementwise()):
                reason = f"{recipe} needs its whole result, and only a part is known"
                return Obstacle(op, False, reason, "Apply it only to the elements that it changes.")
            spends, solves = [(op.out, self._mask)], [(self._xs[0], self._mask)]
        if obstacle := self._derive():
            return obstacle
        shapes = [term.shape for term in self._terms or ()]
        apart = (
            shapes == [x.shape for x in self._xs] == [y.shape for y in op.outs] and len(shapes) == 1
        )
        spent, solved = (sum(mask.count(v.shape) for v, mask in own) for own in (spends, solves))
        return Step(
            [op],
            spends,
            solves,
            self._solve,
            self._measure,
            [
                (var, ALL)
                for var, unknown in zip(self._operands, self._unknown, strict=True)
                if not unknown
            ]
            + [(y, ALL) for y in op.outs if state.known(y) is ALL and state.credit(y) is not ALL],
            mixes=not (apart or (self._terms is None and self._is_elementwise())),
            wastes=not distinct(solves) or (self._terms is None and spent != solved),
        )

    def _is_elementwise(self) -> bool:
        if [x.shape for x in self._xs] != [y.shape for y in self._op.outs] or len(self._xs) != 1:
            return False
        if self._terms is not None and [t.shape for t in self._terms] != [self._op.out.shape]:
            return False
        blocks = self._structure()
        return blocks.width == 1 and np.array_equal(blocks.rows, blocks.columns)

    def _structure(self) -> Blocks:
        if self._blocks is None:
            body, components = self._body(), Components()
            for op in body.ops:
                components.join(
                    op, *([ALL if v.live else NONE for v in own] for own in (op.ins, op.outs))
                )
            inputs = [body.inputs[i] for i in self._places]
            self._blocks = Blocks(
                *(components.labels(dict.fromkeys(own, ALL)) for own in (body.outputs, inputs))
            )
        return self._blocks

    def _derive(self) -> Obstacle | None:
        """Plans the body, for what the user left out."""
        if self._given_inverse and self._terms is not None:
            return None
        found = self._planned(self._body())
        if not self._given_inverse and not found.complete:
            return failure(self._op, [found], "it has a log-determinant but no inverse")
        # The body's steps need not be in range on elements that are only filled in.
        self._plan = (
            found if found.complete and (self._mask is ALL or not self._given_inverse) else None
        )
        return None

    def _planned(self, body: Graph) -> Plan:
        known = [NONE if unknown else ALL for unknown in self._unknown]
        return plan(body, known, [ALL] * len(self._op.outs))

    def _known(self, run: Run) -> list[Any]:
        pairs = zip(self._operands, self._unknown, strict=True)
        return [None if unknown else run.read(var) for var, unknown in pairs]

    def _with(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        operands = [run.read(var) for var in self._operands]
        for i, x in zip(self._places, xs, strict=True):
            operands[i] = conform(x, self._operands[i])
        return operands

    def _harmless(self, run: Run) -> Sequence[Any]:
        """A result to put in place of unknown or invalid ones."""
        return lax.stop_gradient(self._forward(run, [0.5] * len(self._xs)))

    def _forward(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        """Evaluates the body so that autodiff gives its true slopes."""
        body = self._body()
        values = dict(zip(body.inputs, self._with(run, xs), strict=True))
        for op in body.ops:
            args = [values.get(var, var.value) for var in op.ins]
            outs = (
                rule_of(op).linear(op, args) if any(v.live for v in op.ins) else run.apply(op, args)
            )
            values.update(zip(op.outs, outs, strict=True))
        return [values[var] for var in body.outputs]

    def _choose_slopes(self, run: Run) -> None:
        """Takes whatever makes a decision for a search, if the function has slopes to go by."""
        if self._xs_decide <= self._xs_search and self._terms_decide <= self._terms_search:
            return
        has_slopes = all(map(is_float, (*self._xs, *self._op.outs))) and not self._why_no_slopes(
            run, list(map(blank, self._xs))
        )
        self._xs_search |= self._xs_decide and has_slopes
        self._terms_search |= self._terms_decide and (has_slopes or self._has_own_terms)

    def _as_written(self, known: Sequence[Any], *ys: Any) -> list[Any]:
        found: Any = quietly(self._recipe.backward, known, ys)[0]
        return [conform(found[i], self._operands[i]) for i in self._places]

    @property
    def _has_own_terms(self) -> bool:
        return self._plan is not None and not self._plan.surplus

    def _checked(self, run: Run, xs: Any, ys: Any, values: Sequence[Any]) -> Sequence[Any]:
        """These results of the rule, whose written derivatives hold only if the inverse's do."""
        if self._xs_search or not self._xs_decide or not any(map(is_float, self._xs)):
            return values
        known, xs, ys = lax.stop_gradient((self._known(run), list(xs), list(ys)))
        still = Run(run.mode)
        for var, value in zip(self._operands, known, strict=True):
            still.write(var, Binding(blank(var) if value is None else value))

        def agree() -> Any:
            f, inverse = lambda *xs: self._forward(still, xs), partial(self._as_written, known)
            operands = list(map(conform, xs, self._xs))
            return slopes_agree(f, inverse, operands, ys, tolerance_of(self._body()))

        try:
            ok = call_pruned(agree, ())
        except (ValueError, NotImplementedError):
            cause = "JAX cannot differentiate the function"
            return [x + self._no_slopes(run, values, jnp.result_type(x), cause) for x in values]
        failure = (
            f"The derivative of {self._recipe} does not undo that of the function. If it "
            "searches, give it a derivative with `jax.custom_jvp`."
        )
        arrays = map(jnp.asarray, values)
        return [with_slopes_if(failure, ok, x) if is_float(x) else x for x in arrays]

    def _given(self, run: Run, ys: Sequence[Any]) -> tuple[Any, Any]:
        """What the rule gives. The part that comes from a search has no derivatives yet."""
        args = self._known(run), ys
        if not (self._xs_search or self._terms_search):
            return self._recipe.backward(*args)

        def part(i: int, search: bool) -> Any:
            own = lax.stop_gradient(args) if search else args
            return call_pruned(lambda *args: self._recipe.backward(*args)[i], own)

        return part(0, self._xs_search), part(1, self._terms_search)

    def _flat(self, run: Run) -> Any:
        return lambda x: matrices.precise(flatten(self._forward(run, unflatten(x, self._xs))))

    def _excess(self) -> str | None:
        return self._structure().too_large(max(v.size for op in self._body().ops for v in op.outs))

    def _why_no_jacobian(self, run: Run, xs: Sequence[Any]) -> str | None:
        return self._excess() or self._why_no_slopes(run, xs)

    def _why_no_slopes(self, run: Run, xs: Sequence[Any]) -> str | None:
        blocks, x = self._structure(), matrices.precise(flatten(xs))
        for op in self._body().ops:
            if any(v.live for v in op.ins) and any(map(_has_rules, jaxprs_in_params(op.params))):
                return f"{op} holds a `stop_gradient` or a custom derivative"
        try:
            jax.eval_shape(lambda x: jax.jvp(self._flat(run), (x,), (x,)), x)
        except (ValueError, NotImplementedError):
            return "JAX cannot differentiate the function"
        return None if blocks.is_square else "its Jacobian is not square"

    def _no_slopes(self, run: Run, values: Sequence[Any], dtype: Any, cause: str) -> Any:
        reason = (
            f"Cannot differentiate {self._recipe}: it may search for its result, and {cause}. Give "
            "it a derivative with `jax.custom_jvp`."
        )
        return without_slopes((self._known(run), values), dtype, reason)

    def _implicitly(self, run: Run, xs: Sequence[Any], ys: Sequence[Any]) -> list[Any]:
        if cause := self._why_no_slopes(run, xs):
            return [x + self._no_slopes(run, ys, x.dtype, cause) for x in xs]
        f, blocks = self._flat(run), self._structure()
        x, y = (matrices.precise(flatten(own)) for own in (xs, ys))
        # Both give the same derivative, so this choice is one of cost.
        if (blocks.width <= FEW_UNKNOWNS or self._is_poor_guess) and not self._excess():
            return unflatten(as_root(lambda x: f(x) - y, blocks, x), self._xs)
        known = lax.stop_gradient(self._known(run))

        def written(y: Any) -> Any:
            outs = map(conform, unflatten(y, self._op.outs), self._op.outs)
            return matrices.precise(flatten(self._as_written(known, *outs)))

        failure = (
            f"The derivative of {self._recipe} does not undo that of the function, whose Jacobian "
            "is too ill-conditioned to iterate on. Give it a derivative with `jax.custom_jvp`."
        )
        root = as_wide_root(f, written, x, y, tolerance_of(self._body()), failure)
        return unflatten(root, self._xs)

    def _solve(self, run: Run) -> None:
        op, ys = self._op, [run.read(y) for y in self._op.outs]
        if self._mask is not ALL:
            ys = [run.where(self._mask, ys[0], self._harmless(run)[0])]
        if self._given_inverse and run.mode.mends:
            trial: Any = self._recipe.backward(*lax.stop_gradient((self._known(run), ys)))[0]
            ok = jnp.all(jnp.isfinite(flatten([trial[i] for i in self._places])))
            run.require(ok, "")
            ys = [jnp.where(ok, y, safe) for y, safe in zip(ys, self._harmless(run), strict=True)]
        self._choose_slopes(run)
        xs, terms = self._given(run, ys)
        if xs is None:
            assert self._plan is not None
            mode = run.mode._replace(log_det=False, per_element=False)
            known = [None if x is None else Binding(x) for x in self._known(run)]
            inner = self._plan.solve(mode, known, list(map(Binding, ys)))
            run.absorb(inner.ledger(), inner.is_guarded)
            xs = [inner.read(var) for var in self._plan.graph.inputs]
        xs = [xs[i] for i in self._places]
        if self._xs_search:
            xs = self._implicitly(run, xs, ys)
        checked = self._checked(run, xs, ys, [*xs, *(terms or ())])
        xs, terms = checked[: len(xs)], terms and checked[len(xs) :]
        handed = self._record(run, xs, terms, op.out)
        for var, x in zip(self._xs, xs, strict=True):
            run.write(var, Binding(x, handed), self._mask)

    def _measure(self, run: Run) -> None:
        op = self._op
        run.evaluate(op)
        xs, ys = [run.read(x) for x in self._xs], [run.read(y) for y in op.outs]
        if self._mask is not ALL:
            xs, ys = (
                [run.where(self._mask, xs[0], 0.5)],
                [run.where(self._mask, ys[0], self._harmless(run)[0])],
            )
        terms = None
        if self._terms is not None:
            self._choose_slopes(run)
            terms = self._given(run, ys)[1]
            if self._terms_decide and not self._terms_search:
                terms = self._checked(run, xs, ys, terms)
        if (handed := self._record(run, xs, terms, self._xs[0])) is not None:
            run.hand_on(op.out, handed, self._mask)

    def _record(self, run: Run, xs: Sequence[Any], ildjs: Sequence[Any] | None, source: Var) -> Any:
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
        own = self._plan if self._has_own_terms else None
        if own is None and self._structure().width > FEW_UNKNOWNS:
            own = self._planned(self._body(solvers=True))  # Its guards go unread.
        if own is not None and own.complete and not own.surplus and not self._is_elementwise():
            mode = run.mode._replace(per_element=False, explains=False, mends=False)
            inner = own.measure(mode, [Binding(x) for x in self._with(run, xs)])
            return only_slopes(inner.ledger().log_det) / math.prod(shape)
        if cause := self._why_no_jacobian(run, xs):
            return self._no_slopes(run, xs, run.mode.dtype, cause)
        derived = self._by_jacobian(run, xs)
        if self._is_elementwise():
            return only_slopes(run.real(derived[0]))
        return only_slopes(run.real(sum(term.sum() for term in derived))) / math.prod(shape)

    def _derived(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        if self._plan is not None and not self._plan.surplus:
            ins = [Binding(x) for x in self._with(run, xs)]
            inner = self._plan.measure(run.mode, ins)
            run.absorb(inner.ledger(), inner.is_guarded)
            return [inner.terms(self._plan.graph.outputs[0])] if run.mode.per_element else []
        if cause := self._why_no_jacobian(run, xs):
            raise NonInvertibleError(
                f"Cannot derive the log-determinant for {self._recipe}: {cause}. Give it an "
                "`f_ildj`."
            )
        return self._by_jacobian(run, xs)

    def _by_jacobian(self, run: Run, xs: Sequence[Any]) -> list[Any]:
        blocks = self._structure()
        jacobians = blocks.jacobians(self._flat(run), matrices.precise(flatten(xs)))
        terms = [matrices.factor(jacobian).log_det for jacobian in jacobians]
        if not self._is_elementwise():
            return terms
        return [blocks.by_column([terms[0][:, None]]).reshape(self._op.out.shape)]


def _has_rules(jaxpr: Jaxpr) -> bool:
    """Whether autodiff may not give its true slopes. The rules of JAX's own functions do."""
    for eqn in _jax.parts(jaxpr)[0].eqns:
        bodies = list(jaxprs_in_params(eqn.params))
        if bodies and all(map(_jax.is_jax_code, bodies)):
            continue
        is_custom = isinstance(higher_order(eqn.primitive), CustomCall | HiCall)
        if is_custom or eqn.primitive is lax.stop_gradient_p or any(map(_has_rules, bodies)):
            return True
    return False


register(_Marker(), "custom_inverse")
