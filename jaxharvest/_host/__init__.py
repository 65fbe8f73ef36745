"""Follows Python numbers and NumPy arrays through a function, without changing what they compute.

Arithmetic on them leaves no equation, so `tap` and `first_nan` would not see it. To trace them
would round them to 32 bits, and break code that needs their values. So the function gets *proxies*
(`proxies.py`). Python or NumPy does each operation on a proxy, exactly as without us, and one
equation (`steps.py`) records that it happened. The result of that equation is the new proxy's
*twin*, which is what JAX gets when the proxy is passed to it (`follower.py`).
"""

from .bytecode import compared_types, nested_code
from .follower import Follower, active_follower, can_follow, frozen, is_lost, may_change, twin_of
from .notes import note, note_p, role_of
from .proxies import is_opaque, is_proxy, plain
from .steps import host_p, snapshot
