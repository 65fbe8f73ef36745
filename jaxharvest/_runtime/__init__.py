"""What sows and variables share: their effect, the open tags, scopes and patterns."""

from .casting import can_hold, conform, number_fits, strong
from .filters import OURS, Remove, Replay
from .hooks import DISPATCH, REHEARSAL, install_hooks
from .patterns import Globs, Match, Route, Table, best, folded_hint
from .primitives import (
    SCOPED,
    TICKET_SIZE,
    UNHARVESTED,
    Edit,
    Value,
    batch_by_deferring,
    blank_ticket,
    echo_p,
    index_aval,
    is_first_pullback,
    sow_effect,
    sow_p,
    ticket_aval,
    unharvested,
)
from .scopes import nest, scoped
from .site import (
    DEFAULT_TAG,
    INVERTED,
    MODES,
    REPLAYED,
    REVERSED,
    TRANSPOSED,
    Execution,
    Flaw,
    Layout,
    Misfit,
    Name,
    Rounding,
    Sown,
    Unlayable,
    blame,
    check_name,
    checked_tag,
    describe,
    unlike,
)
from .tags import (
    EVERY_TAG,
    VARIABLES,
    Gate,
    GateLevel,
    Place,
    freezes,
    gate,
    place,
    placed,
    planting,
    thawing,
)
