"""Marking values: `sow`, `sow_cond` and `sowing`."""

import collections
import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._base import UsageError, caller, closest
from .._frameworks import mask_of, with_mask
from .._host import hiding_digits, host_value, is_rounded, like_host, needs_64_bits, shadow_of
from .._interpreter import bind_quickly, is_handled_at_once
from .._runtime import (
    DEFAULT_TAG,
    MODES,
    GateLevel,
    Misfit,
    Name,
    Rounding,
    Sown,
    blame,
    can_hold,
    check_name,
    checked_tag,
    freezes,
    gate,
    install_hooks,
    sow_p,
)

T = TypeVar("T")

_LEAF = jax.tree.structure(0)


def sow(
    value: T, name: str, *, tag: Hashable = DEFAULT_TAG, mode: str = "strict", key: Any = None
) -> T:
    """Marks a value, so that a harvest can read or replace it.

    Outside a harvest of its tag, this returns its argument and leaves no trace in the program.

    >>> def f(x):
    ...     return jh.sow(x + 1, "y") * 2
    >>> f(1.0)
    4.0
    >>> jh.reap(f)(1.0)
    {'y': Array(2., dtype=float32)}

    Args:
        value: Any pytree of arrays, Python scalars or PRNG keys.
        name: The site's name, a non-empty string.
        tag: Any hashable. A harvest acts on the sites of one tag, on its own thread.
        mode: What to reap if the site runs more than once. `"strict"`: that is an error.
            `"append"`: every execution, stacked. `"clobber"`: the last, or zeros if none ran.
        key: Ignored. Oryx needed it to keep a sow in its trace.

    Returns:
        `value`, or what is planted in its place.
    """
    return _sow(value, True, name, tag, mode)


def sow_cond(
    value: T,
    pred: Any,
    name: str,
    *,
    tag: Hashable = DEFAULT_TAG,
    mode: str = "cond_clobber",
    key: Any = None,
) -> T:
    """Like `sow`, but reaps the last execution whose `pred` was true, or zeros if none was.

    A plant applies at every execution, whatever the scalar `pred` is.

    >>> def f(xs):
    ...     return jax.lax.map(lambda x: jh.sow_cond(x, x < 3, "last_small"), xs)
    >>> jh.reap(f)(jnp.arange(5))
    {'last_small': Array(2, dtype=int32)}
    """
    if mode != "cond_clobber":
        raise UsageError(
            f"`sow_cond` has only the mode 'cond_clobber', but site {name!r} asks for {mode!r}. "
            "For another mode, call `sow` inside `jax.lax.cond`."
        )
    return _sow(value, pred, name, tag, mode)


def _sow(value: T, pred: Any, name: str, tag: Hashable, mode: str) -> T:
    check_name(name, "A site's name")
    if mode not in MODES:
        raise UsageError(
            f"Site {name!r} has the unknown mode {mode!r}. "
            f"The modes are {', '.join(map(repr, closest(str(mode), MODES)))}."
        )
    level = (opened := gate.value).level(checked_tag(tag))
    if not level:
        return value
    if level == GateLevel.READ and isinstance(value, jax.Array) and mode != "cond_clobber":
        sown = Sown(Name((), name), tag, mode, _LEAF, caller(), in_rule=bool(opened.in_rule))
        bind_quickly(sow_p, value, sown=sown)  # The usual case, whose cost shows without `jit`.
        return value
    leaves, tree = jax.tree.flatten(value)
    kept = [not isinstance(leaf, jax.Array) for leaf in leaves]
    is_converted = any(kept) or mode == "cond_clobber"
    editable = level >= GateLevel.EDIT
    is_hosts = editable and (any(kept) or any(map(shadow_of, leaves)))
    rounding = _rounding(leaves) if is_hosts or any(kept) else Rounding.NONE
    if level == GateLevel.PROBE and rounding is not Rounding.LOST:
        kept = [k and not _is_float(leaf) for k, leaf in zip(kept, leaves, strict=True)]
    frozen = editable and any(kept) and freezes(tag, name)
    # Only a plant of a value gets past such a site. If it acts at once, we see whether it has.
    is_replaced = rounding is Rounding.LOST and is_handled_at_once()
    hiding = b""
    if editable and rounding >= Rounding.KEPT_BESIDE and not (frozen and all(kept)):
        beside = (x for x, k in zip(leaves, kept, strict=True) if not (k and is_replaced))
        hiding = b"".join(hiding_digits(host_value(x)) for x in beside)
    flags: Any = dict(frozen=frozen, saved=level == GateLevel.PROBE, in_rule=bool(opened.in_rule))
    flags.update(editable=editable, rounding=rounding, hiding=hiding)
    sown = Sown(Name((), name), tag, mode, tree, caller(), **flags)
    operands, preds = leaves, []
    if is_converted:
        with blame(sown):
            operands = [_operand(leaf) for leaf in leaves]
            preds = [_predicate(pred)] if mode == "cond_clobber" else []
    outs = sow_p.bind(*operands, *preds, sown=sown)
    if not editable or all(out is operand for out, operand in zip(outs, operands, strict=True)):
        return value
    outs = [leaf if frozen and k else out for leaf, k, out in zip(leaves, kept, outs, strict=True)]
    if is_hosts:
        triples = zip(outs, operands, leaves, strict=False)
        outs = [old if x is given else like_host(x, old, is_replaced) for x, given, old in triples]
    outs = [
        x if x is old else with_mask(x, mask_of(old)) for x, old in zip(outs, leaves, strict=True)
    ]
    return _ordered_like(value, jax.tree.unflatten(tree, outs))


def _rounding(leaves: list[Any]) -> Rounding:
    if not any(map(is_rounded, values := list(map(host_value, leaves)))):
        return Rounding.NONE
    pairs = zip(leaves, values, strict=True)
    needy = (leaf is x for leaf, x in pairs if needs_64_bits(x))
    kinds = (Rounding.LOST if is_own else Rounding.KEPT_BESIDE for is_own in needy)
    return max(kinds, default=Rounding.HARMLESS)


def _ordered_like(old: Any, new: Any) -> Any:
    """JAX rebuilds a dict with its keys sorted, which code that iterates over it would notice."""

    def is_dict(node: Any) -> bool:
        return type(node) in (dict, collections.defaultdict)

    def reorder(old: Any, new: Any) -> Any:
        for key in old if is_dict(old) else ():
            new[key] = _ordered_like(old[key], new.pop(key))
        return new

    return jax.tree.map(reorder, old, new, is_leaf=is_dict)


def _is_float(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def _operand(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, jax.Ref):
        raise Misfit("its value holds a `Ref`, which may change later. Sow `ref[...]` instead.")
    cure = "Sow only arrays, Python scalars and PRNG keys."
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        own = np.result_type(leaf)  # In this machine's byte order.
        with contextlib.suppress(TypeError, OverflowError):
            dtype = jax.dtypes.canonicalize_dtype(own)
            if dtype.kind not in "iu" or can_hold(dtype, leaf):
                # A copy, since the caller may go on to write to a NumPy array.
                return jnp.asarray(leaf.astype(own) if isinstance(leaf, np.ndarray) else leaf)
        is_big = isinstance(leaf, int) or own.kind in "iu"
        cure = "Set `jax_enable_x64` for big integers." if is_big else "Cast it to another dtype."
    what = f"a NumPy array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"{leaf!r:.60}"
    raise Misfit(f"its value holds {what}, which JAX cannot take as an array. {cure}")


def _predicate(pred: Any) -> Any:
    scalar = isinstance(pred, jax.Array | np.ndarray | np.generic | int | float) and not np.ndim(
        pred
    )
    if not scalar:
        got = f"has shape {pred.shape}" if hasattr(pred, "shape") else f"is {pred!r:.60}"
        raise Misfit(f"`pred` must be a scalar, but it {got}. Use `jax.vmap` for one per element.")
    return jnp.asarray(pred, bool)


class _Sowing(contextlib.ExitStack):
    """A context manager, and a decorator that notices when it was used without brackets."""

    def __init__(self, tags: tuple[Hashable, ...]) -> None:
        super().__init__()
        self._tags = tags

    def __enter__(self) -> Any:
        self.enter_context(_opened(self._tags))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not callable(args[0]):
            raise UsageError("`sowing` takes tags. Write `with jh.sowing():` or `@jh.sowing()`.")
        return _opened(self._tags)(*args)


def sowing(*tags: Hashable) -> _Sowing:
    """A context manager or decorator that keeps the sites in code that is harvested only later.

    `jit` needs no such help. `jax.vjp`, `jax.make_jaxpr` and `jax.closure_convert` do.

    >>> with jh.sowing():
    ...     traced = jax.make_jaxpr(lambda x: jh.sow(2 * x, "y"))(1.0)
    >>> jh.reap(jax.extend.core.jaxpr_as_fun(traced))(3.0)
    {'y': Array(6., dtype=float32)}

    Args:
        *tags: The tags whose sites to keep. With none, the default tag.
    """
    return _Sowing(tags)


@contextlib.contextmanager
def _opened(tags: tuple[Hashable, ...]) -> Iterator[None]:
    install_hooks()
    opened = gate.value
    for tag in tags or [DEFAULT_TAG]:
        opened = opened.opened_ahead(checked_tag(tag))
    with gate(opened):
        yield
