"""Moves an un-jitted reap of a `jit` inside that `jit`, so that it is dispatched from C++.

The reaps become further results of the user's own `jit`, which keeps its shardings, its donations
and its cache. If its own results are unwanted they are left out, so that XLA drops what only they
need. Plants and functions may differ between calls, so they take the general path.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import mlir

from .. import _jax
from .._base import is_jax_array
from .._frameworks import guarding
from .._interpreter import RewrittenBody, call_whole, can_drop_results, fusing, in_avals, rewrite
from .._jax import Jaxpr, Params
from .._runtime import DISPATCH, Gate, GateLevel, Name, Sown, gate, install_hooks
from .callees import ends_in_jit
from .handler import Harvester
from .ledger import Ledger
from .options import Options

_NO_RESULT = jax.tree.structure(None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Results:
    outs: list[Any]
    values: list[Any]
    out_tree: Any = jax.tree.static()
    modes: tuple[tuple[Name, str], ...] = jax.tree.static()
    rounded: Sown | None = jax.tree.static()


class FusedRun(NamedTuple):
    """The result of the `jit`, each reaped site's value and mode, and `Ledger.rounded`."""

    out: Any
    values: dict[Name, Any]
    modes: dict[Name, str]
    rounded: Sown | None


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Reaps with options that are plain data, and so can be compared."""

    key: Hashable
    needs_result: bool
    options: Options = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls, f: Any, given: Mapping[str, Any], options: Options, needs_result: bool
    ) -> "Fusion | None":
        if not ends_in_jit(f, must_return=True):
            return None
        leaves, tree = jax.tree.flatten({**given, "tag": None}, _is_no_container)
        leaves = [frozenset(leaf) if type(leaf) is set else leaf for leaf in leaves]
        is_plain = all(type(leaf) in (str, int, bool, frozenset) for leaf in leaves)
        return cls((options.tag, tree, *leaves), needs_result, options) if is_plain else None

    @staticmethod
    def applies(f: Any) -> bool:
        if gate.value.is_open or not _jax.dispatches_at_once():
            return False
        if not ends_in_jit(f, must_return=True):
            return False
        install_hooks()
        return bool(DISPATCH.works)

    def run(self, call: Callable[[], Any]) -> FusedRun:
        trace, opened = _setting(self, _jax.count_writes())
        with guarding(), gate(opened), set_current_trace(trace):
            results = call()
        if type(results) is _Results:
            modes = dict(results.modes)
            values = dict(zip(modes, results.values, strict=True))
            return FusedRun(
                results.out_tree.unflatten(results.outs), values, modes, results.rounded
            )
        # It has no sites, which may be wrong.
        return FusedRun(Ledger(self.options).run(lambda: results), {}, {}, None)

    def fuse(self, params: Params, out_tree: Any) -> RewrittenBody:
        jaxpr = params["jaxpr"]
        if not self.needs_result and can_drop_results(params):
            out_tree = _NO_RESULT
        with gate(Gate()):
            return rewrite(_reap, jaxpr, (self, out_tree), in_avals(jaxpr))


def _is_no_container(x: Any) -> bool:
    """Stops a flatten at indices and functions, which may be pytrees but are not plain data."""
    return x is not None and type(x) not in (dict, list, tuple)


@functools.lru_cache(maxsize=256)
def _setting(fusion: Fusion, writes: int) -> tuple[Any, Gate]:
    """JAX caches an executable by its trace, so each set of options gets a trace of its own."""
    tag = fusion.options.tag
    handler = Harvester(tag, exclusive=False, passes=False)
    return fusing(handler, fusion.fuse), Gate().opened(tag, GateLevel.READ)


def _reap(jaxpr: Jaxpr, static: tuple[Fusion, Any], args: list[Any]) -> _Results:
    fusion, out_tree = static
    ledger = Ledger(fusion.options)
    outs = ledger.run(lambda: call_whole(jaxpr, args))
    values = ledger.reaped()
    modes = tuple((name, ledger.records[name].site.sown.mode) for name in values)
    rounded = ledger.rounded()
    ledger.forget()
    reaps, tree = jax.tree.flatten(list(values.values()))
    if not out_tree.num_leaves and reaps:
        reaps[0] = _beside_p.bind(reaps[0], *filter(is_jax_array, outs))
    return _Results(
        outs[: out_tree.num_leaves], jax.tree.unflatten(tree, reaps), out_tree, modes, rounded
    )


# Its first operand. JAX takes the others for used, and so finds the same devices among their inputs
# as for the whole function. XLA sees that they are not, and drops them.
_beside_p = Primitive("beside")
_beside_p.def_abstract_eval(lambda first, *_: first)
mlir.register_lowering(_beside_p, lambda _, first, *__: [first])
