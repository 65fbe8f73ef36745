"""Read and replace the intermediate values of JAX programs, and invert them."""

from . import _jax, interop, plot, state, stats  # First, so that an old JAX gets a clear error.
from ._attribution import edge_effects
from ._base import HarvestError, NonInvertibleError
from ._cut import cut
from ._density import log_prob
from ._effects import handle
from ._frameworks import add_scopes
from ._harvest import (
    Buffer,
    Site,
    at,
    call_and_reap,
    harvest,
    indexed,
    on_grad,
    plant,
    reap,
    reap_grads,
    sites,
    sow,
    sow_cond,
    sowing,
)
from ._inverse import call_and_ldj, custom_inverse, ildj, inverse, inverse_and_ildj
from ._nans import first_nan
from ._reversible import reversible_scan
from ._runtime import nest
from ._statistics import accumulate
from ._store import Store, collect, load
from ._sweep import sweep
from ._tap import tap, view

__all__ = [
    "Buffer",
    "HarvestError",
    "NonInvertibleError",
    "Site",
    "Store",
    "accumulate",
    "add_scopes",
    "at",
    "call_and_ldj",
    "call_and_reap",
    "collect",
    "custom_inverse",
    "cut",
    "edge_effects",
    "first_nan",
    "handle",
    "harvest",
    "ildj",
    "indexed",
    "interop",
    "inverse",
    "inverse_and_ildj",
    "load",
    "log_prob",
    "nest",
    "on_grad",
    "plant",
    "plot",
    "reap",
    "reap_grads",
    "reversible_scan",
    "sites",
    "sow",
    "sow_cond",
    "sowing",
    "state",
    "stats",
    "sweep",
    "tap",
    "view",
]
