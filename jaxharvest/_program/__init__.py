"""A traced program: the bodies of its equations, its data flow, addresses in it, and edits."""

from .addresses import BodyAddress, BodyPath, EquationAddress, key_of, variables
from .evaluation import Environment, bind, source_of, zeros_of
from .flow import CONSTANT, INPUT, DataFlow, ValueId, is_array
from .inlining import inline
from .inserting import Gap, Insertion, Substitution, insert, with_equations
from .narrowing import Starts, alignment_of, narrow
from .registry import (
    FLAGS,
    Body,
    Call,
    Checkpoint,
    Cond,
    CustomCall,
    Expansion,
    HiCall,
    HigherOrder,
    Jit,
    LinearSolve,
    PlainCall,
    Scan,
    SealedCall,
    ShardMap,
    Vmap,
    While,
    as_call,
    bodies_of,
    called_jaxpr,
    has_custom_rule,
    higher_order,
    inner_jaxprs,
    register,
    registering_hint,
)
from .scanning import (
    ScanSteps,
    bind_scan,
    read_row,
    rows_in_order,
    scan_at_once,
    scan_like,
    scan_operands,
    unrolled,
)
from .splitting import RAGGED, SPLIT, split
from .steps import is_ref, replicated
from .view import Program, all_equations, equations_in
