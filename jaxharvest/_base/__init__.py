"""What every package needs: errors, pytrees, checks of arguments, and optional imports."""

from .context import Setting, usual_promotion
from .errors import (
    NEEDS_VALUES,
    OUR_FOLDER,
    BatchError,
    HandlerError,
    HarvestError,
    MissingSiteError,
    NonInvertibleError,
    SignatureError,
    SiteError,
    StateError,
    StoreError,
    UnsupportedError,
    UsageError,
    caller,
    closest,
    is_installed,
)
from .extras import require
from .lazy import check_not_lazy, nested_code
from .progress import checked_progress, progress_bar
from .trees import is_jax_array, is_numpy_array, one_level, pairs_of_containers, partition, pytree
from .wrapping import (
    call_or_explain,
    check_options,
    checked_callable,
    checked_function,
    checked_loss,
    checked_size,
    like,
    signature_mismatch,
    transformation,
    unbound,
    with_leading,
)
