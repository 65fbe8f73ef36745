"""Sowing, reaping and planting: a handler on the interpreter."""

from .api import call_and_reap, harvest, plant, reap
from .buffer import Buffer, flattened_axes
from .callees import ends_in_jit
from .executions import Executions
from .fusion import Fusion
from .gradients import reap_grads
from .indices.address import Address
from .indices.at import Index, at
from .ledger import Ledger, nested
from .listing import Site, sites
from .marks import sow, sow_cond, sowing
from .matching import Matcher
from .options import Options, OptionsDict, parse
from .planting.arrays import as_leaves, broadcasts, where, with_rank
from .planting.plants import (
    Indexed,
    Prefitted,
    Target,
    check_same_executions,
    check_value,
    fit,
    indexed,
    on_grad,
    replaces,
    resolve_all,
)
from .planting.rounding import check_changes, rounds
from .record import Record
