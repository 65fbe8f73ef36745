"""One call of `pure`: which variables exist, and the cells that hold them.

Tracing a read needs the variable's type, long before the handler meets that equation. So each
variable is noted as soon as Python mentions it. JAX may reuse the trace in another scope or call,
where other variables exist. The types that a call starts with are therefore in the gate, which is
part of JAX's cache keys, and all else that a trace assumed is checked when it runs.

An initialiser that needs only keys runs ahead of the program, outside any loop or `cond`. Its value
is a *stand-in* until the program is known to have reached the variable. If the program reaches
another initialiser first, that one overrides it. A variable that is never reached keeps its
stand-in if all its initialisers agree and use no data, and otherwise has no value.
"""

import collections
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import (
    Setting,
    StateError,
    UsageError,
    caller,
    closest,
    is_jax_array,
    is_numpy_array,
    partition,
    usual_promotion,
)
from .._frameworks import guarding
from .._host import needs_64_bits
from .._interpreter import (
    Check,
    Context,
    Extent,
    Frame,
    Outermost,
    Survey,
    Tally,
    Use,
    as_jax_array,
    catching,
    checked,
    explicit_mesh,
    interpret,
    is_concrete,
    is_wide,
    on_mesh,
    widened,
)
from .._jax import Aval
from .._runtime import (
    Name,
    Place,
    Table,
    can_hold,
    describe,
    gate,
    install_hooks,
    place,
    placed,
    strong,
)
from .keys import Streams, check_not_in_jacfwd, counter, most_draws, with_keys
from .operations import Init, StateOp
from .threader import Reached, Stream, Threader, Variable, with_own_keys, within_devices

_running: contextvars.ContextVar["PureRun"] = contextvars.ContextVar("run")
# By the types that a call starts with, a count in the gate. Raising it retires the cached traces.
_cache_epochs: collections.Counter[int] = collections.Counter()


def running() -> "PureRun | None":
    return _running.get(None) if gate.value.state else None


def current(taker: str) -> "PureRun":
    if (run := running()) is None:
        raise StateError(
            f"`state.{taker}` (at {caller()}) is called outside `state.pure`. Call the function as "
            "`state.pure(f)(variables, keys, *args)`, in this thread, and with any `jh.plant` "
            "whose plants use state inside it."
        )
    return run


class Known(NamedTuple):
    """A variable's type, whether it is `sure` to have a value, and else what makes its stand-in."""

    tree: Any
    avals: tuple[Aval, ...]
    sure: bool = False
    init: Init | None = None


def as_leaves(value: Any, what: str) -> tuple[list[Any], Any]:
    leaves, tree = jax.tree.flatten(value)
    for leaf in leaves:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)
        if is_array and not isinstance(leaf, jax.Array):
            given = int if type(leaf) is int else np.result_type(leaf)
            dtype = jax.dtypes.canonicalize_dtype(given)
            if dtype.kind in "iu" and not can_hold(dtype, leaf):
                raise StateError(f"{what} holds integers that {dtype} cannot.")
            if np.size(leaf) > 1 and needs_64_bits(leaf):
                raise StateError(
                    f"{what} is a NumPy array that loses too much in JAX's 32 bits. "
                    "Set `jax_enable_x64`, or keep a value that 32 bits can hold, such as a "
                    "difference. To round it anyway, make it a JAX array."
                )
        if not is_array or not jax.extend.core.valid_jaxtype(leaf):
            raise StateError(f"{what} must be a pytree of arrays, but holds {leaf!r:.60}.")
    return [as_jax_array(x.copy() if isinstance(x, np.ndarray) else x) for x in leaves], tree


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A predicate on paths, in which all but the last part count as scopes."""
    table = Table(dict.fromkeys(patterns, True), "the pattern")

    def matches(path: str) -> bool:
        *scope, name = path.split("/")
        return bool(table.find(Name(tuple(scope), name)))

    return matches


class PureRun:
    """Runs a function with variables and keys, once.

    Attributes:
        known: Every variable that has been given or mentioned, by path.
        made_in: The trace in which a variable was last made or set, if it was not sure.
        makers: The function whose value stands in for a variable, so that it is traced once.
        differentiated: For a variable that `value_and_grad` differentiates under a plant, how many
            other such calls are around that one.
        lanes_of: The maps around a variable's initialiser, if `value_and_grad` makes it outside.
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
        # Weak, since a function may close over tracers.
        self.makers: MutableMapping[str, Any] = weakref.WeakValueDictionary()
        self.differentiated: dict[str, int] = {}
        self.lanes_of: dict[str, Any] = {}
        self._stand_ins: dict[str, Init | None] = {}  # None if the initialisers disagree.
        self._reached: set[str] = set()  # The variables that it reaches, whatever the data.
        self._sources: dict[str, str] = {}
        self._draws: dict[Stream, float] = collections.defaultdict(int)  # At most, so far.
        self._axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
        self._frame = Frame(Context(Threader(catches=True)))
        self._checks: list[Check] = []  # Those of the plants inside.
        self._trees: dict[str, Any] = {}  # Of those that have a cell.
        self._initial: dict[str, list[Any]] = {}
        self._written: set[str] = set()
        self._made_in_a_trace = False
        for path, value in variables.items():
            leaves, tree = as_leaves(value, f"Variable {path!r}")
            self._hold(path, tree, Variable(list(map(strong, leaves))))

    def call(self, f: Callable[[], Any], arguments: Any = ()) -> Any:
        """Runs `f`, which closes over the user's `arguments`."""
        install_hooks()
        self._arguments, self._is_eager = arguments, is_concrete()
        # A hash, since the gate must not keep a pytree's static data alive.
        start = hash((frozenset(self.known.items()), self.streams.types))
        opened = gate.value._replace(state=frozenset({(start, _cache_epochs[start])}))
        self._outer = gate.value, place.get()
        try:
            with Setting(_running, self), guarding(), gate(opened), placed(Place((), self._learn)):
                return with_keys(interpret, self._frame, f, self._prepare)
        finally:
            if (
                self.listed and self._made_in_a_trace
            ):  # With a cached trace, Python would miss them.
                _cache_epochs[start] += 1

    def variables(self, initial: bool = False) -> dict[str, Any]:
        found = {}
        for path, tree in self._trees.items():
            cell = self._frame.cells[path]
            leaves = self._initial.get(path, cell.initial) if initial else cell.leaves
            made = self.has_value(path) or self._is_made(path)
            found.update(self.if_made(path, tree.unflatten(leaves), made))
        written = {path: x for path, x in found.items() if path in self._written}
        return {**found, **self._checked(written, self._checks)} if written else found

    def _is_made(self, path: str) -> Any:
        """Whether the program has made or set a variable by now. It may be traced."""
        if (made := self._frame.cells[path].made) is not None:
            return made
        return path in self._reached or self._frame.cells.get(Reached(path), False)

    def has_value(self, path: str) -> bool:
        """Whether it has one whichever way the program has gone."""
        return self.known[path].sure or path in self._reached or bool(self._stand_ins.get(path))

    def if_made(self, path: str, value: Any, made: Any) -> dict[str, Any]:
        """`{path: value}` if it was made, else `{}`. If `made` is traced, NaN marks the latter."""
        if not isinstance(made, jax.core.Tracer):
            return {path: value} if made else {}
        message = (
            f"Variable {path!r} (at {self._sources.get(path, caller())}) has no value, since the "
            "code that makes it did not run. Make it outside the `cond` or the loop."
        )
        return {path: self._checked(value, [Check(made, message)])}

    def _checked(self, value: Any, checks: list[Check]) -> Any:
        return checked(
            value, checks, inputs=partition(self._arguments, is_jax_array)[0] if checks else ()
        )

    def offer(self, path: str, init: Init | None, args: Any = ()) -> None:
        """Notes an initialiser and its arguments, or None if it needs values of the program."""
        if init and self._may_use_data(init, args):
            init = None
        first = self._stand_ins.setdefault(path, init)
        if first and not first.agrees(init):
            self._stand_ins[path] = None

    def _may_use_data(self, init: Init, args: Any) -> bool:
        """Whether arrays that are not traced may yet be the program's arguments or results."""
        used = list(init.jaxpr.consts)
        if any(is_jax_array(x) and _jax.may_be_made_in(x, PureRun.call) for x in used):
            return True
        if self._is_eager:  # NumPy may have computed with these unseen.
            used += filter(is_numpy_array, jax.tree.leaves(args))
        given = partition(self._arguments, _is_array)[0] if used else []
        return any(x is y or _is_copy(x, y) for x in used for y in given)

    def _hold(self, path: str, tree: Any, variable: Variable, init: Init | None = None) -> None:
        self._frame.cells[path], self._trees[path] = variable, tree
        avals = tuple(map(jax.typeof, variable.leaves))
        self.known[path] = Known(tree, avals, variable.made is None and not init, init)

    def typed(self, tree: Any, avals: Sequence[Aval]) -> Known:
        """The type of a new variable: strong, and varying only over mesh axes around `pure`."""

        def stored(aval: Aval) -> Aval:
            axes = jax.sharding.ManualAxisType(varying=_jax.varying(aval) & self._axes)
            return aval.update(weak_type=False, manual_axis_type=axes)

        return Known(tree, tuple(map(stored, avals)))

    def mention(self, path: str, operation: StateOp) -> None:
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
        """Notes the variables that a `nest` meets, since a cached trace runs no Python."""
        for info in (use.info for tally in survey.values() for use in tally.uses):
            if isinstance(info, StateOp) and info.tree is not None and self.create:
                self.mention(Threader(scope=scope).path(info), info)

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, outermost: Outermost) -> Iterator[None]:
        """Makes the cells that an outermost equation needs, and checks what it assumed."""
        uses = [use for tally in outermost.survey.values() for use in tally.uses]
        meshes = (explicit_mesh(use.info.avals, use.lanes, outermost.values) for use in uses)
        wide = any(is_wide(use.info.avals) for use in uses)
        with gate(self._outer[0]), on_mesh(next(filter(None, meshes), None)), widened(wide):
            with on_mesh(frame.mesh):
                for key, tally in outermost.survey.items():
                    if isinstance(key, Stream):
                        self._open_stream(frame, key, tally)
                    elif isinstance(key, Reached):
                        self._open_flag(key, tally)
                    elif isinstance(key, StateOp):
                        self._open_other(key)
                    elif isinstance(key, str):
                        self._made_in_a_trace |= key not in self._trees and not outermost.direct
                        self._open_variable(key, tally, outermost.direct)
                self._check_loops(outermost.survey)
            with catching(frame, outermost.survey, self._checks):
                yield
        for key in outermost.survey:
            if isinstance(key, str | Reached):
                self._settle(key if isinstance(key, str) else key.path)

    def _settle(self, path: str) -> None:
        """Drops a variable's flags once it is certain to have been made."""
        if path not in self._trees or self.known[path].sure:
            return
        cell, made = self._frame.cells[path], self._is_made(path)
        if not isinstance(made, jax.core.Tracer) and made:
            self._initial.setdefault(path, cell.initial)
            self._hold(path, self._trees[path], Variable(cell.leaves))

    def _open_flag(self, key: Reached, tally: Tally) -> None:
        is_sure = key.path in self._trees and self.known[key.path].sure
        if is_sure or key not in self._frame.cells:
            self._frame.cells[key] = np.bool_(is_sure)
        operations = [use.info for use in tally.uses]
        for operation in operations:
            if operation.tree is not None:  # It is that of an initialiser.
                self.offer(key.path, operation.init)
        if _always_runs(tally.extent) and all(op.kind == "reach" for op in operations):
            self._reached.add(key.path)

    def _open_stream(self, frame: Frame, stream: Stream, tally: Tally) -> None:
        for use in tally.uses:
            if use.info.kind == "key" and use.lanes:  # With a cached trace, `next_key` did not run.
                check_not_in_jacfwd(use.info.source)
            if use.info.replayed:
                raise _replayed(use.info)
        if stream not in frame.cells:
            source = tally.uses[0].info.source
            frame.consts[stream] = self.streams.root(stream.name, source, stream.kind)
        self._draws[stream] += most_draws(tally.extent)
        frame.cells[stream] = counter(self._draws[stream], frame.cells.get(stream))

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
            if not known.sure and not _expects(operation, known.init):
                raise stale(operation)
            if operation.overrides and path in self._initial:
                cell = self._frame.cells[path]
                self._frame.cells[path] = cell._replace(initial=self._initial.pop(path))

    def _make(self, path: str, use: Use, direct: bool) -> None:
        operation = use.info
        self._sources[path] = operation.source
        if (tree := self._trees.get(first := path.partition("/")[0])) and _is_dict(tree):
            raise StateError(
                f"{operation} does not exist, but the variable {first!r} is a dict. `variables` is "
                "flat: key it by whole paths."
            )
        if not self.create:
            near = ", ".join(map(repr, closest(operation.name.path, self._trees)))
            raise StateError(
                f"{operation} does not exist, and `create` is False. Make the variables first, "
                "with `state.unzip`'s `init`. "
                + (f"The closest are {near}." if near else "None was given.")
            )

        def root(stream: Stream, draw: StateOp) -> Any:
            return self.streams.root(stream.name, draw.source, "init", stream.kind, path)

        if operation.init and not (direct and operation.kind == "made"):
            lanes = (*use.lanes, *self.lanes_of.get(path, ()))
            made = within_devices(lambda: with_own_keys(operation.init.jaxpr, root), lanes)
            leaves = list(map(strong, made))
            if operation.kind == "made":  # These stand in until the program gets there.
                self._hold(path, operation.tree, Variable(leaves, np.False_, leaves))
            else:
                self._initial[path] = leaves
                self._hold(path, operation.tree, Variable(leaves), operation.init)
        elif operation.kind == "read":
            raise stale(operation)
        else:
            self._stand_ins[path] = None
            self._hold(path, operation.tree, Variable.unmade(operation.avals))

    def _open_other(self, operation: StateOp) -> None:
        if operation.kind == "root":
            (stream, kind), path = operation.assumed, operation.name.path
            root = self.streams.root(stream, operation.source, "init", kind, path)
            self._frame.consts[operation] = root
        if operation.kind == "placed" and operation.name.scope != operation.assumed:
            raise stale(f"The call at {operation.source}, in or of a derivative,")
        if operation.kind == "listed":
            patterns, paths, _ = operation.assumed
            for path in filter(matcher(patterns), self._trees.keys() - paths):
                raise stale(f"The call at {operation.source}, which would have to see {path!r},")

    def _check_loops(self, survey: Survey) -> None:
        """A loop's body is traced once, so its list of variables cannot grow."""
        looped = [key for key, tally in survey.items() if tally.extent.looped]
        for key in looped:
            if isinstance(key, StateOp) and key.kind == "listed" and key.assumed[2]:
                later = {path for path in looped if isinstance(path, str)} - key.assumed[1]
                for path in filter(matcher(key.assumed[0]), later):
                    raise StateError(
                        f"`state.variables` (at {key.source}) is in a loop that makes {path!r} "
                        "after it, so later steps would miss that. Make the variable first."
                    )


def _is_array(x: Any) -> bool:
    return is_jax_array(x) or is_numpy_array(x)


def _is_copy(const: Any, given: Any) -> bool:
    """Whether a trace's constant holds this NumPy array, which JAX may have cast."""
    if is_jax_array(const) or is_jax_array(given) or np.shape(const) != given.shape:
        return False
    return np.array_equal(const, given.astype(np.asarray(const).dtype), equal_nan=True)


def _always_runs(extent: Extent) -> bool:
    sizes = [size for inner in extent.inner for size in (extent.size, *inner)]
    return all(isinstance(size, int) and size > 0 for size in sizes)


def _expects(operation: StateOp, stand_in: Init | None) -> bool:
    """Whether an operation, which may be from a cached trace, was traced for this stand-in."""
    if operation.kind not in ("read", "assign"):
        return True
    if operation.init:
        return operation.init.agrees(stand_in)
    return stand_in is None or operation.absolute


def _is_dict(tree: Any) -> bool:
    return tree.num_nodes > 1 and tree.node_data()[0] is dict


def check_type(operation: StateOp, known: Known) -> None:
    """Refuses another type. A Python number that is written may take the variable's dtype."""
    writes = operation.kind in ("assign", "initial", "create")

    def fits(aval: Aval, own: Aval) -> bool:
        dtype = aval.dtype
        if dtype != own.dtype and writes and aval.weak_type and isinstance(own.dtype, np.dtype):
            with usual_promotion():
                dtype = jnp.result_type(own.dtype, np.zeros((), dtype).item())
        return (aval.shape, dtype) == (own.shape, own.dtype)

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


def _replayed(operation: StateOp) -> StateError:
    return StateError(
        f"{operation} is in code that has to run a second time: a `while_loop` or a function plant "
        "that is differentiated, or a loop condition that holds a site. Use a `scan`, or make the "
        "call outside that code."
    )
