"""`reap`, `call_and_reap`, `plant` and `harvest`."""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from .._base import UsageError, like, transformation, with_leading
from .._frameworks import watched
from .callees import ends_in_jit
from .fusion import Fusion
from .ledger import Ledger, nested
from .options import OptionsDict, parse

P = ParamSpec("P")
T = TypeVar("T")
Reaps = dict[str, Any]
Plants = Mapping[str, Any]


@transformation("jh.reap(f)(x)")
def reap(f: Callable[P, Any], /, **options: Unpack[OptionsDict]) -> Callable[P, Reaps]:
    """Turns `f` into a function that returns the values that `f` sows, as a dict.

    >>> def f(x):
    ...     return jax.lax.fori_loop(0, 3, lambda _, h: jh.sow(2 * h, "h", mode="append"), x)
    >>> jh.reap(f)(1)
    {'h': Array([2, 4, 8], dtype=int32)}

    Args:
        f: Any function. The result takes the same arguments, and keeps its name and docstring.
        **options: The same for every harvest.

            - `tag="intermediates"`: the tag to act on.
            - `exclusive=False`: whether to hide other tags from outer harvests.
            - `allowlist=None`, `blocklist=()`: a pattern, several, or a predicate on the path.
              They filter plants too.
            - `missing="raise"`: `"ignore"` allows plants, patterns and predicates that match no
              site, indices that select nothing, and a reap that meets no site. `select` then
              gives zeros for steps that never ran.
            - `select=None`: an index `jh.at[index]`, or `{pattern: index}`, which keeps only
              `reaps[name][index]`.
            - `reduce=None`: a function, or `{pattern: function}`, applied to each execution after
              edits and `select`.
            - `capacity=None`: `n`, or `{pattern: n}`, reaps append sites as a `Buffer` of `n` rows.
    """
    run = _harvester(f, options, "reap")
    return like(f, watched(lambda *args, **kwargs: run(None, args, kwargs)[1]))


@transformation("jh.call_and_reap(f)(x)")
def call_and_reap(
    f: Callable[P, T], /, **options: Unpack[OptionsDict]
) -> Callable[P, tuple[T, Reaps]]:
    """Like `reap`, but the function returns `(out, reaps)`.

    >>> jh.call_and_reap(lambda x: jh.sow(x + 1, "y") * 2)(1)
    (4, {'y': Array(2, dtype=int32)})
    """
    run = _harvester(f, options, "call_and_reap")
    return like(f, watched(lambda *args, **kwargs: run(None, args, kwargs)))


@transformation("jh.plant(f)(plants, x)")
def plant(
    f: Callable[P, T], /, **options: Unpack[OptionsDict]
) -> Callable[Concatenate[Plants, P], T]:
    """Turns `f` into a function of `(plants, *args, **kwargs)` that replaces or edits its sites.

    `plants` maps paths or patterns to values, functions, `jh.indexed` functions, `jh.on_grad`
    functions or `jh.at` edits. Sites that no value replaced are passed on to outer harvests. The
    dict may be nested by scope. What a function returns is cast and broadcast as a value is. The
    options are those of `reap`, but `select`, `reduce` and `capacity` have no effect.

    >>> def f(x):
    ...     return jh.sow(x + 1, "y").sum()
    >>> x = jnp.array([1, 2])
    >>> [int(jh.plant(f)({"y": p}, x)) for p in (0, jnp.square, jh.at[0].set(10))]
    [0, 13, 13]
    """
    run = _harvester(f, options, "plant", reaps=False)
    return _with_plants(f, lambda *args, **kwargs: run(*_split(args), kwargs)[0])


@transformation("jh.harvest(f)(plants, x)")
def harvest(
    f: Callable[P, T], /, **options: Unpack[OptionsDict]
) -> Callable[Concatenate[Plants, P], tuple[T, Reaps]]:
    """Plants and reaps at once: `harvest(f)(plants, *args, **kwargs)` returns `(out, reaps)`.

    An edited site is reaped after its edit. One that a value replaced is not reaped.

    >>> def f(x):
    ...     return jh.sow(jh.sow(x, "a") + 1, "b")
    >>> jh.harvest(f)({"a": 5}, jnp.array(0))[1]
    {'b': Array(6, dtype=int32)}
    """
    run = _harvester(f, options, "harvest")
    return _with_plants(f, lambda *args, **kwargs: run(*_split(args), kwargs))


def _split(args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    if not args:
        raise UsageError("The plants must be the first positional argument: keywords go to `f`.")
    return args[0], args[1:]


def _harvester(f: Any, options: Mapping[str, Any], taker: str, reaps: bool = True) -> Any:
    if "plants" in options:
        raise UsageError("Plants go to the function that is returned: `jh.plant(f)(plants, x)`.")
    parsed = parse(options, taker)
    may_stop = taker == "reap"
    fusion = Fusion.of(f, options, parsed, needs_result=not may_stop) if reaps else None

    def run(plants: Any, args: Any, kwargs: Any) -> tuple[Any, Reaps]:
        if fusion and plants is None and fusion.applies(f):
            fused = fusion.run(lambda: f(*args, **kwargs))
            return fused.out, nested(fused.values)
        ledger = Ledger(parsed, plants, reaps, direct=True, catches=True)
        out = ledger.run(lambda: f(*args, **kwargs), (args, kwargs), may_stop and ends_in_jit(f))
        return ledger.checked(out, nested(ledger.reaped()))

    return run


def _with_plants(f: Any, wrapper: Any) -> Any:
    return with_leading(f, watched(wrapper), "plants")
