"""`edge_effects`: how much each part of one site acts on a metric through each part of another."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal, ParamSpec, Unpack

import jax.numpy as jnp

from .. import _jax
from .._base import UsageError, checked_progress, checked_size, closest, like, transformation
from .._frameworks import Loan
from .._harvest import OptionsDict, parse
from .._interpreter import checked
from .._sweep import Compiler, MetricCall, tracing_metric
from .circuit import Circuit
from .edges import Edges
from .estimates import estimated_effects
from .exact import exact_effects
from .slices import checked_parts

P = ParamSpec("P")


@transformation("jh.edge_effects(metric, senders, receivers)(x)")
def edge_effects(
    metric: Callable[P, Any],
    /,
    senders: Mapping[str, Any],
    receivers: Mapping[str, Any],
    *,
    values: Mapping[str, Any] | None = None,
    method: Literal["exact", "gradient", "integrated"] = "gradient",
    along: str | None = None,
    steps: int = 8,
    max_runs: int = 10_000,
    progress: bool | None = None,
    **options: Unpack[OptionsDict],
) -> Callable[P, dict[tuple[str, str], Any]]:
    """Turns `metric` into a function that gives the effect of each direct edge between two slices.

    The sender's slice is replaced, while all other slices of all senders keep their values. The
    effect is the change in the metric when the receiver's slice alone is given what it then gets.

    >>> def metric(x):
    ...     a = jh.sow(x, "a")
    ...     b = jh.sow(3 * a, "b")
    ...     return jh.sow(a + b, "out").sum()
    >>> edges = jh.edge_effects(metric, {"a": 0, "b": ()}, {"out": ()})(jnp.array([1.0, 2.0]))
    >>> print(edges["a", "out"], edges["b", "out"])
    [-1. -2.] -9.0

    Args:
        metric: A function that can be traced, and returns one number.
        senders: From paths to the axes of their reaped shapes that tell slices apart, or to a
            `jh.at[index]`, which makes one slice of that part.
        receivers: The same.
        values: The replacement of each sender, laid out as it is reaped. The default is zeros.
        method: `"exact"` makes those two runs for each edge. `"gradient"` is their first-order
            estimate, and `"integrated"` averages the metric's gradient in it along a line.
        along: For `"integrated"`, the sender that moves to its value along that line.
        steps: How many points on that line.
        max_runs: The most runs that `"exact"` may take.
        progress: Whether `"exact"` shows a bar. By default only a long run does.
        **options: The `tag` and `exclusive` of `reap`.

    Returns:
        A function that returns `{(sender, receiver): [*sender's axes, *receiver's axes]}`. See
        [Edges](edges.md).
    """
    own = ("values", "method", "along", "steps", "max_runs", "progress")
    parsed = parse(options, "edge_effects", own=own)
    for name in options.keys() - {"tag", "exclusive", "missing"}:
        raise UsageError(f"`edge_effects` names its own sites, and so takes no `{name}`.")
    sending, receiving = checked_parts(senders, "senders"), checked_parts(receivers, "receivers")
    given, progress = _checked_values(values, list(sending)), checked_progress(progress)
    _check_method(method, along, list(sending))
    steps, max_runs = checked_size(steps, "`steps`"), checked_size(max_runs, "`max_runs`")

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        f = _jax.snapshots()(functools.partial(metric, *args, **kwargs))  # It runs in our loops.
        compiler = Compiler.of(metric)
        call = MetricCall(Loan(metric, args, kwargs), f, parsed, "edge_effects")
        with tracing_metric("edge_effects"):
            circuit = Circuit(call, sending, receiving, given)
            if method == "exact":
                matrix = exact_effects(circuit, compiler, max_runs, progress)
            else:
                matrix = estimated_effects(circuit, compiler, along, steps)
        checks = [check for patch in circuit.replacements for check in patch.checks]
        return checked(compiler.evaluate(functools.partial(_by_sites, circuit, matrix)), checks)

    return like(metric, wrapper)


def _by_sites(circuit: Circuit, matrix: Any) -> Edges:
    def parts(sites: list[Any], array: Any, axis: int) -> Any:
        ends = list(itertools.accumulate(one.count for one in sites))
        return zip(sites, jnp.split(array, ends[:-1], axis), strict=True)

    effects = {
        (sender.key, receiver.key): block.reshape(sender.shape + receiver.shape)
        for sender, rows in parts(circuit.senders, matrix, 0)
        for receiver, block in parts(circuit.receivers, rows, 1)
    }
    ranks = {one.key: len(one.shape) for one in circuit.senders}
    return Edges(effects, ranks, {pair: x.ndim for pair, x in effects.items()})


def _checked_values(values: Any, senders: list[str]) -> dict[str, Any]:
    """A value for each sender that has one. `values` may be all the reaps of another run."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise UsageError(f"`values` maps senders to their replacements, but got {values!r:.60}.")

    def find(entries: Any, path: str) -> list[Any]:
        if not isinstance(entries, Mapping):
            return []
        if path in entries:
            return [entries[path]]
        scopes = (key for key in entries if path.startswith(f"{key}/"))
        return [x for key in scopes for x in find(entries[key], path[len(key) + 1 :])]

    found = {path: x for path in senders for x in find(values, path)}
    for key in values if len(found) < len(senders) else ():
        if not any(f"{path}/".startswith(f"{key}/") for path in found):
            lacking = [path for path in senders if path not in found]
            raise UsageError(
                f"`values` has {key!r}, which is no sender, and lacks the sender "
                f"{closest(str(key), lacking)[0]!r}. Use the keys of `senders`."
            )
    return found


def _check_method(method: Any, along: Any, senders: list[str]) -> None:
    if method not in ("exact", "gradient", "integrated"):
        raise UsageError(
            f"`method` must be 'exact', 'gradient' or 'integrated', but got {method!r:.60}."
        )
    if method == "integrated" and along not in senders:
        raise UsageError(
            f'method="integrated" needs `along`, the sender that moves to its value, such as the '
            f"embedding. The senders are {senders}, and `along` is {along!r:.60}."
        )
    if method != "integrated" and along is not None:
        raise UsageError('`along` is only for method="integrated".')
