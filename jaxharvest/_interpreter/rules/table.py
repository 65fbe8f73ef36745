"""The interpreter's rule for each kind of higher-order primitive that `_program` knows."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import _program
from .calls import call_rule, cond_rule, expansion_rule, inline_rule
from .custom import custom_rule, hi_rule, solve_rule
from .loops import scan_rule, while_rule
from .maps import shard_map_rule, vmap_rule
from .visit import Visit

# It takes the primitive's entry in the registry, the equation and its operands.
Rule = Callable[[Any, Visit, list[Any]], Sequence[Any]]

_RULES: dict[type, Rule] = {
    _program.Call: call_rule,
    _program.Jit: call_rule,
    _program.PlainCall: inline_rule,
    _program.Expansion: expansion_rule,
    _program.Cond: cond_rule,
    _program.Scan: scan_rule,
    _program.While: while_rule,
    _program.Vmap: vmap_rule,
    _program.ShardMap: shard_map_rule,
    _program.CustomCall: custom_rule,
    _program.LinearSolve: solve_rule,
    _program.HiCall: hi_rule,
}


def rule_for(how: _program.HigherOrder | None) -> Rule | None:
    """The rule for an entry's class, or else for its nearest base class that has one."""
    return next((_RULES[kind] for kind in type(how).__mro__ if kind in _RULES), None)
