"""A traced program: the bodies of its equations, its data flow, addresses in it, and edits."""

from .evaluation import Environment, bind, context_of
from .registry import (
    FLAGS,
    Body,
    Call,
    Cond,
    CustomCall,
    Expansion,
    HiCall,
    HigherOrder,
    Jit,
    PlainCall,
    Scan,
    SealedCall,
    ShardMap,
    Vmap,
    While,
    bodies_of,
    called_jaxpr,
    has_custom_rule,
    higher_order,
    inner_jaxprs,
)
