"""Read and replace the intermediate values of JAX programs."""

from ._errors import HarvestError
from ._harvest.api import call_and_reap, harvest, plant, reap
from ._harvest.at import at
from ._harvest.buffer import Buffer
from ._harvest.gradients import reap_grads
from ._harvest.plants import indexed, on_grad
from ._harvest.sites import Site, sites
from ._harvest.sow import nest, sow, sow_cond, sowing

__all__ = [
    "Buffer",
    "HarvestError",
    "Site",
    "at",
    "call_and_reap",
    "harvest",
    "indexed",
    "nest",
    "on_grad",
    "plant",
    "reap",
    "reap_grads",
    "sites",
    "sow",
    "sow_cond",
    "sowing",
]
