"""Follows Python numbers and NumPy arrays through a function, without changing what they compute.

Arithmetic on them leaves no equation, so `tap` and `first_nan` would not see it. Tracing them would
round them to 32 bits, and break code that needs their values. So the function is given *proxies*
(`proxies.py`). The *host*, which is Python or NumPy, does each operation on a proxy as it would on
the value, and one equation (`steps.py`) records the result. That equation's output is the new
proxy's *twin*: the JAX array that stands for it wherever it is passed to JAX (`follower.py`).

A sown value is not followed, but goes on computing in 64 bits after a plant (`shadows.py`).
"""

from .bytecode import compared_with_types, compares_unnamed_types
from .digits import hiding_digits, is_rounded, keeps_digits, needs_64_bits
from .follower import Follower, active_follower, can_follow, frozen, is_lost, may_change, twin_of
from .notes import note, note_p, role_of
from .proxies import is_opaque, is_proxy, plain
from .shadows import host_value, in_64_bits, like_host, shadow_of, shadowing, widened
from .steps import host_p, snapshot
