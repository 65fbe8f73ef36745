"""One call of `pure`: which variables exist, and the cells that hold them.

A read needs its type while it is traced, long before the handler meets it. So a run notes each
variable as soon as Python mentions it. JAX may reuse that trace under another scope, or later on.
The types that the call starts with are therefore in the gate, and the rest is checked.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat
from .._compat import Aval
from .._context import Setting, usual_promotion
from .._errors import StateError, UsageError, caller, closest
from .._frameworks.loans import guarding
from .._harvest import hooks
from .._harvest.arrays import strong
from .._harvest.gate import Place, gate, place, placed
from .._harvest.patterns import Table
from .._harvest.site import Name, can_hold, describe
from .._interpreter.frame import Context, Frame, as_jax_array
from .._interpreter.handler import Survey, Tally, Use
from .._interpreter.meshes import explicit_mesh, on_mesh
from .._interpreter.settings import is_wide, widened
from .._interpreter.trace import Outermost, interpret
from .keys import Streams, new_counter
from .operations import Init, Operation
from .threader import Stream, Threader, Variable, with_own_keys, within_devices

_running: contextvars.ContextVar["Run"] = contextvars.ContextVar("run")
# By the types that a call starts with, how often its traces have been spoilt for later calls.
_spoilt: collections.Counter[int] = collections.Counter()


def current(taker: str) -> "Run":
    if not gate.value.state or (run := _running.get(None)) is None:
        raise StateError(
            f"`state.{taker}` (at {caller()}) is called outside `state.pure`. Call the function as "
            "`state.pure(f)(variables, keys, *args)`, in this thread, and with any `jh.plant` "
            "whose plants use state inside it."
        )
    return run


class Known(NamedTuple):
    """A variable's type. It is `sure` once it certainly has a value. Else `init` may make it."""

    tree: Any
    avals: tuple[Aval, ...]
    sure: bool = False
    init: Init | None = None


def as_leaves(value: Any, what: str) -> tuple[list[Any], Any]:
    leaves, tree = jax.tree.flatten(value)
    for leaf in leaves:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)
        if is_array and not isinstance(leaf, jax.Array):
            dtype = jax.dtypes.canonicalize_dtype(
                int if type(leaf) is int else np.result_type(leaf)
            )
            if dtype.kind in "iu" and not can_hold(dtype, leaf):
                raise StateError(f"{what} holds integers that {dtype} cannot.")
        if not is_array or not jax.extend.core.valid_jaxtype(leaf):
            raise StateError(f"{what} must be a pytree of arrays, but holds {leaf!r:.60}.")
    return [as_jax_array(x.copy() if isinstance(x, np.ndarray) else x) for x in leaves], tree


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Every prefix of a path counts as a scope."""
    table = Table(dict.fromkeys(patterns, True), "the pattern")

    def matches(path: str) -> bool:
        *scope, name = path.split("/")
        return bool(table.find(Name(tuple(scope), name)))

    return matches


class Run:
    """Runs a function with variables and keys, once.

    Attributes:
        known: Every variable that has been given or mentioned, by path.
        made_in: The trace in which an initialiser that needs the program's values last ran.
        differentiated: For what `value_and_grad` differentiates under a plant, its depth.
        listed: Whether Python has asked which variables there are.
    """

    def __init__(self, variables: Any, keys: Any, create: bool, modify: bool) -> None:
        if not isinstance(variables, Mapping) or not all(isinstance(p, str) for p in variables):
            raise UsageError(
                "The first argument must be the variables, a dict keyed by path that may be empty, "
                f"but got {variables!r:.60}."
            )
        self.streams, self.create, self._modify = Streams(keys), create, modify
        self.known: dict[str, Known] = {}
        self.listed = False
        self.made_in: dict[str, Any] = {}
        self.differentiated: dict[str, int] = {}
        self._axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
        self._frame = Frame(Context(Threader()))
        self._trees: dict[str, Any] = {}  # Of those that have a cell.
        self._initial: dict[str, list[Any]] = {}
        self._written: set[str] = set()
        self._made_in_a_trace = False
        for path, value in variables.items():
            leaves, tree = as_leaves(value, f"Variable {path!r}")
            self._hold(path, tree, Variable(list(map(strong, leaves))))

    def call(self, f: Callable[[], Any]) -> Any:
        hooks.install()
        # A hash, since the gate must not keep a pytree's static data alive.
        start = hash((frozenset(self.known.items()), self.streams.types))
        opened = gate.value._replace(state=frozenset({(start, _spoilt[start])}))
        self._outer = gate.value, place.get()
        try:
            with Setting(_running, self), guarding(), gate(opened), placed(Place((), self._learn)):
                return interpret(self._frame, f, self._prepare)
        finally:
            if self.listed and self._made_in_a_trace:  # A cached trace would make them unseen.
                _spoilt[start] += 1

    def variables(self, initial: bool = False) -> dict[str, Any]:
        def leaves(path: str, cell: Variable) -> Any:
            return self._initial.get(path, cell.initial) if initial else cell.leaves

        return {p: t.unflatten(leaves(p, self._frame.cells[p])) for p, t in self._trees.items()}

    def _hold(self, path: str, tree: Any, variable: Variable) -> None:
        self._frame.cells[path], self._trees[path] = variable, tree
        avals = tuple(map(jax.typeof, variable.leaves))
        self.known[path] = Known(tree, avals, sure=variable.made is None)

    def typed(self, tree: Any, avals: Sequence[Aval]) -> Known:
        """A variable varies over no mesh axes but those around `pure`."""

        def stored(aval: Aval) -> Aval:
            axes = _compat.ManualAxisType(varying=_compat.varying(aval) & self._axes)
            return aval.update(weak_type=False, manual_axis_type=axes)

        return Known(tree, tuple(map(stored, avals)))

    def mention(self, path: str, operation: Operation) -> None:
        if path not in self.known:
            init = operation.init if operation.kind == "read" else None
            self.known[path] = self.typed(operation.tree, operation.avals)._replace(init=init)

    def check_read(self, path: str) -> None:
        here = place.get()
        if here.in_plant and here.gradients <= self.differentiated.get(path, -1):
            raise StateError(
                f"Variable {path!r} (at {caller()}) is read by a plant around a "
                "`state.value_and_grad` that differentiates it, and would miss that use. Put the "
                "plant inside `value_and_grad`."
            )

    def _learn(self, scope: tuple[str, ...], survey: Survey) -> None:
        """From what a `nest` meets, which may be a trace that was made under another scope."""
        for info in (use.info for tally in survey.values() for use in tally.uses):
            if isinstance(info, Operation) and info.tree is not None and self.create:
                self.mention(Threader(scope=scope).path(info), info)

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, outermost: Outermost) -> Iterator[None]:
        uses = [use for tally in outermost.survey.values() for use in tally.uses]
        meshes = (explicit_mesh(use.info.avals, use.lanes, outermost.values) for use in uses)
        wide = any(is_wide(use.info.avals) for use in uses)
        with gate(self._outer[0]), on_mesh(next(filter(None, meshes), None)), widened(wide):
            with on_mesh(frame.mesh):
                for key, tally in outermost.survey.items():
                    if isinstance(key, Stream):
                        self._open_stream(frame, key, tally)
                    elif isinstance(key, Operation):
                        self._open_other(key)
                    elif isinstance(key, str):
                        self._made_in_a_trace |= key not in self._trees and not outermost.direct
                        self._open_variable(key, tally, outermost.direct)
                self._check_loops(outermost.survey)
            yield
        for path in (key for key in outermost.survey if isinstance(key, str)):
            cell = frame.cells[path]
            if cell.made is not None and not isinstance(cell.made, jax.core.Tracer) and cell.made:
                self._initial[path] = cell.initial
                self._hold(path, self._trees[path], Variable(cell.leaves))

    def _open_stream(self, frame: Frame, stream: Stream, tally: Tally) -> None:
        for use in tally.uses:
            if use.info.replayed:
                raise _replayed(use.info)
        if stream not in frame.cells:
            source = tally.uses[0].info.source
            frame.consts[stream] = self.streams.root(stream.name, source, stream.kind)
            frame.cells[stream] = new_counter()

    def _open_variable(self, path: str, tally: Tally, direct: bool) -> None:
        operations = [use.info for use in tally.uses]
        if path not in self._trees:
            self._make(path, tally.uses[0], direct)
        known = self.known[path]
        self._written.update(path for op in operations if op.kind in ("assign", "create"))
        for operation in operations:
            if operation.replayed and path in self._written:
                raise _replayed(operation)
            if operation.kind == "assign" and not self._modify:
                raise StateError(f"{operation} is assigned, but `pure` has `modify=False`.")
            check_type(operation, known)
            if operation.init and operation.kind == "read" and not known.sure:
                raise stale(operation)

    def _make(self, path: str, use: Use, direct: bool) -> None:
        operation = use.info
        if (tree := self._trees.get(first := path.partition("/")[0])) and _is_dict(tree):
            raise StateError(
                f"{operation} does not exist, but the variable {first!r} is a dict. `variables` is "
                "flat: key it by whole paths."
            )
        if not self.create:
            raise self.not_creating(operation)

        def root(stream: Stream, draw: Operation) -> Any:
            return self.streams.root(stream.name, draw.source, "init", stream.kind, path)

        if operation.init and not (direct and operation.kind == "made"):
            made = within_devices(lambda: with_own_keys(operation.init.jaxpr, root), use.lanes)
            leaves = list(map(strong, made))
            if operation.kind == "made":  # These stand in until the program gets there.
                self._hold(path, operation.tree, Variable(leaves, np.False_, leaves))
            else:
                self._initial[path] = leaves
                self._hold(path, operation.tree, Variable(leaves))
        elif operation.kind == "read":
            raise stale(operation)
        else:
            self._hold(path, operation.tree, Variable.unmade(operation.avals))

    def not_creating(self, operation: Operation) -> StateError:
        near = ", ".join(map(repr, closest(operation.name.path, self._trees)))
        return StateError(
            f"{operation} does not exist, and `create` is False. Make the variables first, with "
            f"`state.unzip`'s `init`. {f'The closest are {near}.' if near else 'None was given.'}"
        )

    def _open_other(self, operation: Operation) -> None:
        if operation.kind == "root":
            (stream, kind), path = operation.assumed, operation.name.path
            root = self.streams.root(stream, operation.source, "init", kind, path)
            self._frame.consts[operation] = root
        if operation.kind == "placed" and operation.name.scope != operation.assumed:
            raise stale(f"`state.value_and_grad` (at {operation.source})")
        if operation.kind == "listed":
            patterns, paths, _ = operation.assumed
            for path in filter(matcher(patterns), self._trees.keys() - paths):
                raise stale(f"The call at {operation.source}, which would have to see {path!r},")

    def _check_loops(self, survey: Survey) -> None:
        """A loop's body is traced once, so its list of variables cannot grow."""
        looped = [key for key, tally in survey.items() if tally.extent.looped]
        for key in looped:
            if isinstance(key, Operation) and key.kind == "listed" and key.assumed[2]:
                later = {path for path in looped if isinstance(path, str)} - key.assumed[1]
                for path in filter(matcher(key.assumed[0]), later):
                    raise StateError(
                        f"`state.variables` (at {key.source}) is in a loop that makes {path!r} "
                        "after it, so later steps would miss that. Make the variable first."
                    )


def _is_dict(tree: Any) -> bool:
    return tree.num_nodes > 1 and tree.node_data()[0] is dict


def check_type(operation: Operation, known: Known) -> None:
    """What is written may be a Python number, which takes the variable's dtype if it fits."""
    writes = operation.kind in ("assign", "create")

    def fits(aval: Aval, own: Aval) -> bool:
        if (
            aval.dtype != own.dtype
            and writes
            and aval.weak_type
            and isinstance(own.dtype, np.dtype)
        ):
            with usual_promotion():
                aval = aval.update(
                    dtype=jnp.result_type(own.dtype, np.zeros((), aval.dtype).item())
                )
        return (aval.shape, aval.dtype) == (own.shape, own.dtype)

    if operation.tree == known.tree and all(map(fits, operation.avals, known.avals)):
        return
    if not writes:
        raise stale(operation)
    raise StateError(
        f"{operation} holds {describe(known.tree, known.avals)}, but gets "
        f"{describe(operation.tree, operation.avals)}. A variable keeps its structure, shapes and "
        "dtypes: cast the value, or make the variable with the type that it will have."
    )


def stale(what: Any) -> StateError:
    return StateError(
        f"{what} is in a `jit` or a loop body that JAX traced earlier, when the scope or the "
        "variables were different. Give each use a function of its own, such as "
        "`jax.jit(lambda *args: f(*args))`."
    )


def _replayed(operation: Operation) -> StateError:
    return StateError(
        f"{operation} is in code that has to run a second time: a `while_loop` or a function plant "
        "that is differentiated, or a loop condition that holds a site. Use a `scan`, or make the "
        "call outside that code."
    )
