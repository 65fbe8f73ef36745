"""One interpreter for every handler. It knows nothing of `sow`. See docs/architecture.md."""

from .branches import every_branch, needs_own_rule
from .catchers import Failure, catch, catching, caught, claim_failure
from .channels import Cursor, Feed, as_index, as_jax_array, join, take_row
from .claims import Claim, Key, Lane, Need, Operands, RowRange, Survey, Tally, Use
from .deferred import batch, batch_now, defer, deferred_vmap_p, may_defer, trace_lane, vmap
from .derivatives import chosen, filled, is_inexact, partial_jvp, partial_transpose, partial_vjp
from .divergence import REPLICATING
from .extent import NEVER, ONCE, Extent, Size, kinds_in
from .failures import (
    Check,
    all_of,
    callback_effects,
    checked,
    guarded,
    has_nan,
    lacks_nan,
    nan_unless,
    report,
    require,
    tied,
    undecided,
)
from .handler import Context, Frame, Handler, Policy, SharedCells
from .late import Length, may_be_negative
from .lookahead import looking_ahead
from .meshes import (
    any_sharding,
    brought_here,
    explicit_mesh,
    gathered,
    is_another_mesh,
    on_any_device,
    on_auto_axes,
    on_mesh,
    on_mesh_of,
    on_same_devices,
    reshard,
    retype,
    spec_of,
)
from .rewriting import RewrittenBody, in_avals, rewrite, trace_trees
from .rules.loops import where_lanes
from .rules.maps import per_lane_message
from .settings import Settings, current, holds_wide, is_wide, under, widened
from .staging import Staged, computes_alike, differentiable, fingerprint_of, stage, staged_in
from .stopping.outermost import (
    Finished,
    can_drop_results,
    handle_abridged,
    handle_last,
    handle_last_if_free,
)
from .survey import refuse_inside, survey_equation, survey_equations, survey_jaxpr
from .trace import (
    PRINTING,
    HandlerTrace,
    Outermost,
    beneath_handlers,
    bind_quickly,
    call_whole,
    compiled_as,
    fusing,
    handle,
    handled,
    interpret,
    is_concrete,
    is_handled_at_once,
    silenced,
    silently,
    transform,
    unprepared,
    walk,
)
