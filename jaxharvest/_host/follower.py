"""Pairs each proxy with its twin, the JAX array that stands for it.

A twin equals its proxy's value, rounded to JAX's dtype, unless a plant has changed it. Wherever
Python uses the value in a way that JAX cannot repeat, a note says so, and such a plant is refused.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import valid_jaxtype

from .. import _jax
from .._base import Setting, UnsupportedError, caller, usual_promotion
from .bytecode import Position, computes_between, position
from .digits import is_rounded, needs_64_bits
from .notes import note
from .proxies import HostOp, is_proxy, link_of, make_proxy, plain, substituted
from .steps import Fate, HostStep, Wide, host_p, snapshot

_active: contextvars.ContextVar["Follower | None"] = contextvars.ContextVar("host", default=None)


def active_follower() -> "Follower | None":
    return _active.get()


def frozen(array: Any) -> Any:
    """A copy of a NumPy array that enters a jaxpr, since it may be written to before that runs."""
    follower = _active.get()
    if follower is None or not array.flags.writeable or array.dtype == jax.float0:
        return array
    return follower.constant(array) if array.ndim else array.copy()


def can_follow(x: Any) -> bool:
    """Whether it is a number or a NumPy array that JAX can hold with no integer overflow."""
    is_ours = type(x) in (np.ndarray, bool, int, float, complex) or isinstance(x, np.generic)
    if not is_ours or is_proxy(x) or (array := np.asarray(x)).dtype.kind in "OSUT":
        return False
    if array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
        if not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            return False
    return valid_jaxtype(x) and array.dtype != jax.float0


def twin_of(x: Any) -> Any:
    """What JAX has in the place of a proxy. Anything else is returned as it is."""
    return link.for_jax() if (link := link_of(x)) else plain(x)


def may_change(x: Any) -> bool:
    """Whether it is a proxy whose twin may get another value."""
    return bool((link := link_of(x)) and link.may_change and link.current() is not None)


def is_lost(x: Any) -> bool:
    """Whether it is a proxy that has no twin any more."""
    return is_proxy(x) and not ((link := link_of(x)) and link.current() is not None)


@dataclasses.dataclass(eq=False)
class _Followed:
    """What is behind one proxy. It implements `proxies.Link`.

    Attributes:
        known: A snapshot of the value, which the twin equals unless a plant changes the twin.
        may_change: Whether a plant may do so. Operations on it then need a JAX version.
        is_left_behind: Whether the proxy has outlived a call in which a plant could reach it.
        computed_in: The trace of the step that gave the twin, if a plant may reach that step.
        whole: A copy of the value, if `known` rounds it.
    """

    follower: "Follower"
    value: Any
    known: Any
    twin: Any
    may_change: bool
    is_opaque: bool
    fate: Fate
    is_left_behind: bool = False
    computed_in: Any = None
    whole: Any = None

    @property
    def is_live(self) -> bool:
        if self.twin is None:
            return False
        return _jax.is_alive(self.twin) or (self._is_set_aside and _jax.is_staged())

    @property
    def _is_set_aside(self) -> bool:
        return _active.get() is not None and _jax.is_set_aside(self.twin)  # In this thread.

    @property
    def is_stale(self) -> bool:
        return isinstance(self.value, np.ndarray) and not _is_alike(self.value, self.known)

    def apply(self, op: HostOp, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # A `tap` inside another may plant what the outer one only reads.
        return (_active.get() or self.follower).apply(op, args, kwargs)

    def read(self, for_good: bool = False) -> None:
        if self.is_live:
            with _jax.not_folding_constants():
                note("read", self.twin)
        elif self.twin is not None:
            self.fate.has_escaped = True
        elif self.is_left_behind and self.follower.is_planted:
            raise UnsupportedError(
                "A float or a NumPy array that a tapped function computed is used after that "
                "function was traced, so it does not have the effect of the plants. Return it or "
                "reap it, and pass it to a callback or a custom rule as an argument. "
                f"(Used at {caller()}.)"
            )
        if for_good:
            self.twin = None

    def current(self) -> Any:
        """The twin, or None if there is none to use here."""
        if not self.is_live or _jax.is_folding_constants():
            return self.read()
        if self.is_stale:
            # The array was written to without a proxy, so we do not know in which scope.
            note("overwritten", self.twin)
            for link in self.follower.sharing([self]):
                link.read()
            self.twin = self.known = snapshot(self.value) if can_follow(self.value) else None
            self.whole, self.computed_in = _whole(self.value), None
        return self.twin

    def for_jax(self, dtype: Any = None) -> Any:
        if self._is_set_aside and not self.is_stale:
            return self.twin
        if (twin := self.current()) is None:
            return self.value
        dtype = jax.typeof(self.value).dtype if dtype is None else dtype
        if twin.dtype == dtype or not isinstance(dtype, np.dtype):
            return twin
        # JAX would cast the host's value, which has more digits than the twin.
        cast = np.asarray(self.value).astype(dtype)
        return self.follower.record(cast, [self], lambda x: x(self).astype(dtype))[1]


def _is_alike(value: np.ndarray[Any, Any], known: Any) -> bool:
    if value.shape != known.shape:
        return False
    with np.errstate(over="ignore"):
        now, then = value.astype(known.dtype, copy=False), np.asarray(known)
    return np.array_equal(now, then) or now.tobytes() == then.tobytes()  # NaNs are not equal.


class Follower:
    """Makes the proxies of one call, and records the operations on them.

    Args:
        may_change: Says whether the twin of a value that is computed now may get another value.
        opaque: Whether such values get opaque proxies, which notice every read.
        names: Whether each equation must name the primitive that JAX would have used.

    Attributes:
        has_left_any: Whether the call has ended with proxies that a plant could have reached.
        is_planted: Whether the call has turned out to have a plant.
        has_wide_steps: Whether a plant may reach arithmetic that has more bits than JAX.
    """

    has_left_any = is_planted = has_wide_steps = False

    def __init__(self, may_change: Callable[[], bool], opaque: bool, names: bool = False) -> None:
        self.may_change, self._opaque, self._names = may_change, opaque, names
        self._links: list[_Followed] = []
        self._arrays: list[_Followed] = []
        self._constants: dict[Hashable, Any] = {}
        self._indices: dict[int, tuple[Any, Any]] = {}
        self._latest: tuple[Fate, Position] | None = None  # The last result, and where Python was.

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """After this block, its proxies act as plain values, unless a plant changed them."""
        try:
            with Setting(_active, self):
                yield
        finally:
            for link in self._links:
                link.is_left_behind = link.is_opaque and link.twin is not None
                self.has_left_any |= link.is_left_behind
                link.twin = link.known = link.whole = link.computed_in = None
            self._links.clear()
            self._arrays.clear()
            self._constants.clear()
            self._indices.clear()

    def end_scope(self) -> None:
        """Notes whether the last result may have been used unseen, in the scope that now ends."""
        if self._latest:
            (fate, then), now = self._latest, position()
            self._latest = fate, now
            if computes_between(then, now):
                fate.used_up_in, self._latest = _jax.current_name_stack(), None

    def learn(self, tracer: Any, value: Any) -> None:
        """Lets NumPy index with the tracer of an argument, as it would with the argument."""
        if not isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.integer):
            self._indices[id(tracer)] = tracer, value

    def _on_host(self, x: Any) -> Any:
        if id(x) not in self._indices:
            return x
        value = np.asarray(self._indices[id(x)][1])
        return self.follow(value, snapshot(value), x)

    def constant(self, array: Any) -> Any:
        """A snapshot of a NumPy array. It is one object until the array is written to."""
        key = array.__array_interface__["data"], array.strides, jax.typeof(array)
        if key not in self._constants or not _is_alike(np.asarray(array), self._constants[key]):
            self._constants[key] = snapshot(array)
        return self._constants[key]

    def follow(self, value: Any, known: Any, twin: Any, step: HostStep | None = None) -> Any:
        """A proxy for `value`, whose snapshot is `known`, and which `step` may have computed."""
        may_change = (step is not None and step.in_jax is not None) or self.may_change()
        fate = step.fate if step else Fate()
        link = _Followed(self, value, known, twin, may_change, may_change and self._opaque, fate)
        self._remember(link, step)
        self._links.append(link)
        self._arrays += [link] * isinstance(value, np.ndarray)
        proxy = make_proxy(value, link, link.is_opaque)
        if proxy is None:
            link.read()
        return value if proxy is None else proxy

    def _remember(self, link: _Followed, step: HostStep | None) -> None:
        if step and step.wide:
            link.whole, link.computed_in = step.wide.result, _jax.staging_trace()
        elif step and step.whole is not None:
            link.whole, link.computed_in = step.whole, None
        else:
            link.whole, link.computed_in = _whole(link.value) if self._opaque else None, None

    def passed_on(self, x: Any) -> Any:
        """The same value, with a twin of its own."""
        return self._result(plain(x), self._live([x]), lambda twin: twin(link_of(x)))

    def apply(self, op: HostOp, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Has the host do an operation on proxies, and returns proxies for its results."""
        if self._indices:
            args, kwargs = substituted((args, kwargs), self._on_host)
        leaves: list[Any] = []
        substituted((args, kwargs), leaves.append)
        links = self._live(leaves)
        needs_jax = any(isinstance(x, jax.core.Tracer) for x in leaves)  # As `table[tracer]` does.
        if needs_jax and op.in_jax and not op.in_place and all(map(_loses_nothing, links)):
            return op.in_jax(*substituted(args, twin_of), **substituted(kwargs, twin_of))
        result = op.run(*substituted(args, plain), **substituted(kwargs, plain))
        if not links:
            return result

        def in_jax(twin: Callable[[Any], Any]) -> Any:
            def operand(x: Any) -> Any:
                return twin(link_of(x)) if link_of(x) in links else _as_operand(plain(x))

            assert op.in_jax is not None
            return op.in_jax(*substituted(args, operand), **substituted(kwargs, operand))

        others = [x for x in leaves if type(x) is np.ndarray and x.ndim and can_follow(x)]
        if op.in_place or result is None or "out" in kwargs:
            own = link_of(args[0]) if op.in_place else None
            # The newest go first, so that an array is computed after its views.
            for link in reversed(self.sharing(links)):
                if link is not own and link.is_stale:
                    self._rewritten(link, links, None)
            if own in links:
                self._rewritten(own, links, in_jax, others)
                return None if result is None else args[0]
        if op.in_jax and can_follow(result):
            return self._result(result, links, in_jax, others)
        if op.in_jax and type(result) in (tuple, list) and all(map(_is_array, result)):
            return type(result)(
                self._result(x, links, lambda twin, i=i: in_jax(twin)[i], others)  # type: ignore[misc]
                for i, x in enumerate(result)
            )
        if op.run is not np.asarray and _is_array(result):
            return self._result(result, links, None, others)
        for link in links:
            link.read()
        return result

    def sharing(self, links: Sequence[_Followed]) -> list[_Followed]:
        """The live arrays that may share memory with these."""
        arrays = [link.value for link in links if isinstance(link.value, np.ndarray)]
        found = (x for x in self._arrays if any(np.may_share_memory(x.value, y) for y in arrays))
        return [link for link in found if link.is_live]

    def _rewritten(
        self, link: _Followed, links: Sequence[_Followed], in_jax: Any, others: Sequence[Any] = ()
    ) -> None:
        """Gives an array that an operation has written to its new twin."""
        if not can_follow(link.value):
            for operand in links:
                operand.read()
            return link.read(for_good=True)
        operands = [x for x in dict.fromkeys([*links, link]) if x.twin is not None]
        link.known, link.twin, step = self.record(link.value, operands, in_jax, others)
        link.fate = step.fate
        self._remember(link, step)
        link.may_change = step.in_jax is not None or link.may_change or self.may_change()
        if self._opaque and link.may_change and not link.is_opaque:
            link.read()  # Later reads of it may go unseen.
        return None

    def _live(self, leaves: Sequence[Any]) -> list[_Followed]:
        links = dict.fromkeys(filter(None, map(link_of, leaves)))
        return [link for link in links if link.current() is not None]

    def _result(
        self, value: Any, links: Sequence[_Followed], in_jax: Any, others: Sequence[Any] = ()
    ) -> Any:
        return self.follow(value, *self.record(value, links, in_jax, others))

    def record(
        self, value: Any, links: Sequence[_Followed], in_jax: Any, others: Sequence[Any] = ()
    ) -> tuple[Any, Any, HostStep]:
        """Binds the equation for one result, and returns its snapshot, its twin and its step.

        `in_jax(twin)` computes the result in JAX, where `twin(link)` gives each operand.
        """
        exact = snapshot(value)
        changing = [
            x for x in links if x.may_change or (x.follower is not self and self.may_change())
        ]
        is_traced = in_jax and (changing or self._names)
        jaxpr = _traced(in_jax, {x: x.known for x in links}, exact) if is_traced else None
        whole = _whole(value) if self._opaque and self.may_change() else None
        self.has_wide_steps |= whole is not None
        step = HostStep(_last_primitive(jaxpr), exact, whole)
        if jaxpr is not None and changing:
            wide = self._widened(in_jax, links, value) if self._opaque else None
            operands = [x.known for x in links]
            step = dataclasses.replace(step, in_jax=jaxpr, operands=operands, wide=wide)
        else:
            for link in changing:
                link.read()
        (twin,) = host_p.bind(*(x.twin for x in links), *map(self.constant, others), step=step)
        self._latest = step.fate, position()
        return exact, twin, step

    def _widened(self, in_jax: Any, links: Sequence[_Followed], value: Any) -> Wide | None:
        """The operation in 64 bits, if the host had those and JAX does not."""
        if not is_rounded(value) and all(link.whole is None for link in links):
            return None
        with jax.enable_x64(True):
            jaxpr = _traced(in_jax, {link: link.value for link in links}, np.asarray(value))
        for link in links:
            # Its digits do not follow a twin into a `jit` or a loop.
            is_from_outside = link.computed_in not in (None, _jax.staging_trace())
            if jaxpr is None or (is_from_outside and needs_64_bits(link.whole)):
                link.read()
        self.has_wide_steps = True
        return None if jaxpr is None else Wide(jaxpr, [x.whole for x in links], _whole(value))


def _whole(value: Any) -> Any:
    """A copy of a value that its twin rounds, or else None."""
    return np.array(value, np.result_type(value)) if is_rounded(value) else None


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and can_follow(x)


def _loses_nothing(link: _Followed) -> bool:
    dtype = np.asarray(link.value).dtype
    return dtype == link.known.dtype or dtype.kind in "iu"


def _as_operand(x: Any) -> Any:
    """Adapts a host operand: JAX warns of 64-bit values, and would keep a writable array."""
    if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.number)):
        return jax.dtypes.canonicalize_dtype(x)
    if isinstance(x, str) and x in ("float64", "int64", "uint64", "complex128"):
        return jax.dtypes.canonicalize_dtype(x)
    if type(x) is float and abs(x) > float(jnp.finfo(jax.typeof(x).dtype).max):
        return x * np.inf
    return x.copy() if isinstance(x, np.ndarray) else x


def _traced(in_jax: Any, links: Mapping[_Followed, Any], exact: Any) -> Any:
    """The JAX version of an operation on such values, or None if JAX cannot do the same."""

    def flat(*twins: Any) -> list[Any]:
        return [jnp.asarray(in_jax(dict(zip(links, twins, strict=True)).__getitem__))]

    with contextlib.suppress(Exception), usual_promotion(), _jax.keeping_scopes(False):
        jaxpr = _jax.trace(flat, list(map(jax.typeof, links.values())))
        return jaxpr if jaxpr.out_avals[0].shape == exact.shape else None
    return None


def _last_primitive(jaxpr: Any) -> str:
    if jaxpr is None or not (eqns := _jax.parts(jaxpr)[0].eqns):
        return ""
    last = eqns[-1]
    return _last_primitive(last.params["jaxpr"]) if "jaxpr" in last.params else last.primitive.name
