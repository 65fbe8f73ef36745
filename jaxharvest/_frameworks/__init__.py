"""One adapter for each neural network library, for its scopes and for its mutable state.

An adapter is imported only once the user has imported its library.
"""

from .arguments import ALIAS, EVERY_POSITION, alias_of
from .identity import identity_tests
from .layers import LayerCall, input_of, running_layer, unrewritten
from .loans import Loan, guarding, install_adapters, sharing_updates, trace_state, watched
from .reach import attributes, callees, is_users, reachable, variables
from .registry import folders, frameworks, refuse_torch
from .scoping import Member, OperationScope, Path, add_scopes, call_member, unscoped_members
from .values import mask_of, with_mask
