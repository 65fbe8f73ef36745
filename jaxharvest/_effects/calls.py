"""The functions of `jaxharvest.state` that read and set variables, and draw keys."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from .. import _jax
from .._base import StateError, UsageError, call_or_explain, caller, is_jax_array
from .._frameworks import trace_state
from .._interpreter import survey_jaxpr
from .._runtime import Gate, Name, check_name, gate, number_fits, place, strong
from .keys import DEFAULT_STREAM, INITIALISER, check_not_in_jacfwd
from .operations import Init, Kind, StateOp
from .run import Known, PureRun, as_leaves, current, matcher
from .threader import Stream, Threader, with_own_keys


class _InInit(NamedTuple):
    """Marks the gate while an initialiser is traced. Its keys are shared over these mesh axes."""

    axes: frozenset[Any]


def variable(name: str, init: Callable[..., Any], *init_args: Any) -> Any:
    """The current value of a variable, which `init(*init_args)` makes if there is none yet.

    `init` runs once, even in a loop, and may call `next_key`. The value is any pytree of arrays.
    `name` is relative to the scopes of `jh.nest`.

    >>> def f(x):
    ...     return x * state.variable("gain", jnp.full, (), 2.0)
    >>> state.pure(jh.nest(f, scope="layer"))({}, None, 3.0)
    (Array(6., dtype=float32), {'layer/gain': Array(2., dtype=float32)})
    """
    run = current("variable")
    check_name(name, "A variable's name")
    if not callable(init):
        raise UsageError(f"`init` must be a function, but got {init!r:.60}. Pass `lambda: value`.")
    path = "/".join((*place.get().scope, name))
    known = run.known.get(path)
    if known is None or not (known.sure or run.made_in.get(path) == trace_state()):
        _initialise(run, path, Name((), name), init, init_args)
    run.check_read(path)
    read = _operation("read", run.known[path], Name((), name))
    return read.tree.unflatten(read())


def _initialise(run: PureRun, path: str, name: Name, init: Any, args: tuple[Any, ...]) -> None:
    """Traces `init`, and binds what makes the variable if the program gets here first."""
    call, first = functools.partial(_operation, name=name), run.known.get(path)
    if first and first.init and not args and run.makers.get(path) is init:
        call("read", first)()
        call("reach", first)()
        return
    advice = (
        f"The `init` of {path!r} gets the {len(args)} arguments after it. For a key, write "
        "`lambda: init(state.next_key())`."
    )
    initial = functools.partial(call_or_explain, init, args, {}, advice)
    jaxpr, tree = _traced(initial, f"The initial value of {path!r}")
    typed, hoisted = run.typed(tree, jaxpr.out_avals), _hoisted(jaxpr)
    own = typed._replace(init=hoisted)
    run.offer(path, hoisted, args)
    # A JAX array that `init` closes over may be a tracer under `jit`, so both are treated alike.
    if first is None and hoisted and not any(map(is_jax_array, jaxpr.consts)):
        first = run.known[path] = own
        if not args:
            with contextlib.suppress(TypeError):  # Not every callable has weak references.
                run.makers[path] = init
    if first and first.init:
        call("read", first)()  # This runs the first initialiser, ahead of the program.
        if first.init.agrees(hoisted):
            call("reach", own)()
        else:
            reach, create = call("reach", own), call("create", typed)
            _make_here(jaxpr, reach.but(overrides=True), create.but(overrides=True))
    else:
        _make_here(jaxpr, call("made", own), call("create", typed))
        run.known.setdefault(path, typed)
        call("reach", own)()
    run.made_in[path] = trace_state()


def _operation(kind: Kind, known: Known, name: Name, absolute: bool = False) -> StateOp:
    avals = tuple(map(_jax.type_inside, known.avals))
    return StateOp(kind, name, caller(), known.tree, avals, absolute, known.init)


def _traced(init: Callable[[], Any], what: str) -> tuple[Any, Any]:
    trees = []

    def flat() -> list[Any]:
        leaves, tree = as_leaves(init(), what)
        trees.append(tree)
        return list(map(strong, leaves))

    inside = _InInit(frozenset(jax.sharding.get_abstract_mesh().manual_axes))
    with gate(Gate(state=gate.value.state | {inside})):  # It runs once, so it holds no sites.
        jaxpr = _jax.trace(flat, [])
    return _jax.prune(jaxpr), trees[0]


def _hoisted(jaxpr: Any) -> Init | None:
    """The initialiser, if it needs only keys and constants, and so can run before the program."""
    keys = survey_jaxpr(jaxpr, Threader())
    needs_more = any(key is not None and not isinstance(key, Stream) for key in keys)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts)
    return None if needs_more or is_traced or _jax.named_axes(jaxpr) else Init(jaxpr)


def _make_here(jaxpr: Any, made: StateOp, create: StateOp) -> None:
    """Runs an initialiser that needs values of the program, unless the variable is made by now."""

    def root(stream: Stream, draw: StateOp) -> Any:
        avals = (_jax.type_inside(draw.avals[0]),)
        return StateOp("root", made.name, draw.source, avals=avals, assumed=stream)()[0]

    def make() -> None:
        leaves = with_own_keys(jaxpr, root)
        create(np.True_, *create.but(kind="initial", overrides=False)(*leaves))

    (is_made,) = made()
    if isinstance(is_made, jax.core.Tracer):
        lax.cond(is_made, lambda: None, make)
    elif not is_made:
        make()


def assign(name: str, value: Any) -> None:
    """Sets a variable, which keeps its structure, shapes and dtypes. It is made if it is new.

    >>> def count():
    ...     state.assign("calls", state.variable("calls", lambda: 0) + 1)
    >>> state.pure(lambda: jax.lax.fori_loop(0, 3, lambda i, _: count(), None))({}, None)[1]
    {'calls': Array(3, dtype=int32)}
    """
    _assign(current("assign"), name, value, absolute=False)


def update(values: Mapping[str, Any]) -> None:
    """Assigns each value to its absolute path.

    >>> def halve():
    ...     state.update(jax.tree.map(lambda x: x / 2, state.variables()))
    >>> state.pure(halve)({"a/w": 3.0}, None)[1]
    {'a/w': Array(1.5, dtype=float32)}
    """
    run = current("update")
    if not isinstance(values, Mapping):
        raise UsageError(f"`state.update` takes a dict from paths to values, not {values!r:.60}.")
    for path, value in values.items():
        _assign(run, path, value, absolute=True)


def _assign(run: PureRun, name: str, value: Any, absolute: bool) -> None:
    check_name(name, "A variable's name")
    path = name if absolute else "/".join((*place.get().scope, name))
    leaves, tree = as_leaves(value, f"The value of {path!r} (at {caller()})")
    if (known := run.known.get(path)) and known.init:  # So that it is made before it is set.
        _operation("read", known, Name((), name), absolute)()
    if known and known.tree == tree:
        for leaf, aval in zip(jax.tree.leaves(value), known.avals, strict=True):
            if not number_fits(leaf, aval.dtype):
                raise StateError(
                    f"Variable {path!r} (at {caller()}) holds {aval.dtype}, which {leaf} overflows."
                )
    avals = tuple(map(jax.typeof, leaves))
    if known is None:
        run.offer(path, None)
    init = known.init if known else None
    operation = StateOp("assign", Name((), name), caller(), tree, avals, absolute, init)
    run.mention(path, operation)
    operation(*leaves)
    if not (run.known[path].sure or run.made_in.get(path) == trace_state()):
        StateOp("reach", operation.name, operation.source, absolute=absolute)()
        run.made_in[path] = trace_state()


def variables(pattern: str | Iterable[str] = "**") -> dict[str, Any]:
    """Returns `{path: value}` of the variables so far that match an absolute pattern, or several.

    A pattern that matches a scope matches all that is in it.

    >>> state.pure(lambda: list(state.variables("a")))({"a/w": 1, "a/b": 2, "c/w": 3}, None)[0]
    ['a/w', 'a/b']
    """
    run = current("variables")
    found = {}
    for path in listed(run, as_patterns(pattern), every_step=True):
        run.check_read(path)
        read = read_path(run, path)
        value = read.tree.unflatten(read())
        if run.has_value(path) or run.made_in.get(path) == trace_state():
            found[path] = value
        else:
            made = read.but(kind="reached", tree=None) if read.init else read.but(kind="made")
            found.update(run.if_made(path, value, *made()))
    return found


def as_patterns(pattern: Any) -> tuple[str, ...]:
    is_several = isinstance(pattern, Iterable) and not isinstance(pattern, str)
    patterns = tuple(pattern) if is_several else (pattern,)
    for each in patterns:
        check_name(each, "A pattern")
    return patterns


def listed(run: PureRun, patterns: tuple[str, ...], every_step: bool) -> list[str]:
    """The paths that match. `every_step` refuses a loop that goes on to make another such path."""
    run.listed = True
    paths = list(filter(matcher(patterns), run.known))
    assumed = (patterns, frozenset(paths), every_step)
    StateOp("listed", Name((), ""), caller(), absolute=True, assumed=assumed)()
    return paths


def read_path(run: PureRun, path: str, kind: Kind = "read") -> StateOp:
    return _operation(kind, run.known[path], Name((), path), absolute=True)


def next_key(stream: str = DEFAULT_STREAM, *, broadcast: bool = False) -> jax.Array:
    """A fresh key: for each call, loop step, `vmap` lane and device.

    >>> def noise(broadcast):
    ...     draw = lambda _: jax.random.normal(state.next_key(broadcast=broadcast))
    ...     return len(set(jax.vmap(draw)(jnp.arange(3)).tolist()))
    >>> [state.pure(noise)({}, 0, broadcast)[0] for broadcast in (False, True)]
    [3, 1]

    Args:
        stream: Any name. Draws from one stream do not change those of another.
        broadcast: Whether lanes and devices share the key.
    """
    run = current("next_key")
    check_name(stream, "A stream's name")
    inits = [x for x in gate.value.state if isinstance(x, _InInit)]
    axes = set(() if broadcast else jax.sharding.get_abstract_mesh().manual_axes)
    axes.difference_update(*(init.axes for init in inits))
    aval = _jax.type_inside(jax.typeof(run.streams.given(stream, caller())), over=axes)
    kind: Kind = "shared key" if broadcast else "key"
    source = INITIALISER if inits else caller()  # Equal initialisers must compare equal.
    if not broadcast:
        check_not_in_jacfwd(source)
    return StateOp(kind, Name((), stream), source, avals=(aval,), absolute=True)()[0]
