"""What each neural network library needs. Its module is imported only if that library is."""

from .layers import LayerCall, mask_of, unrewritten, with_mask
from .loans import Loan, guarding, install_adapters, sharing_updates, trace_state, watched
from .reach import attributes, reachable, users_code
from .registry import folders, frameworks
from .scoping import Path, add_scopes
