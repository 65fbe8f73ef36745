"""Read and replace the intermediate values of JAX programs, and invert them."""

from . import interop, state
from ._effects.handle import handle
from ._errors import HarvestError, NonInvertibleError
from ._experiments.nans.api import first_nan
from ._experiments.store.collect import collect
from ._experiments.store.store import Store, load
from ._experiments.sweep import sweep
from ._frameworks.scoping import add_scopes
from ._harvest.api import call_and_reap, harvest, plant, reap
from ._harvest.at import at
from ._harvest.buffer import Buffer
from ._harvest.gradients import reap_grads
from ._harvest.plants import indexed, on_grad
from ._harvest.sites import Site, sites
from ._harvest.sow import nest, sow, sow_cond, sowing
from ._inverse.api import call_and_ldj, ildj, inverse, inverse_and_ildj
from ._inverse.custom import custom_inverse
from ._tap.api import tap

__all__ = [
    "Buffer",
    "HarvestError",
    "NonInvertibleError",
    "Site",
    "Store",
    "add_scopes",
    "at",
    "call_and_ldj",
    "call_and_reap",
    "collect",
    "custom_inverse",
    "first_nan",
    "handle",
    "harvest",
    "ildj",
    "indexed",
    "interop",
    "inverse",
    "inverse_and_ildj",
    "load",
    "nest",
    "on_grad",
    "plant",
    "reap",
    "reap_grads",
    "sites",
    "sow",
    "sow_cond",
    "sowing",
    "state",
    "sweep",
    "tap",
]
