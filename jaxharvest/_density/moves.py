"""The primitives that only move elements, and compute nothing."""

# Each element of the result is one of the first operand's.
PICKS = {"broadcast_in_dim", "copy", "dynamic_slice", "gather", "reshape", "rev", "slice"}
PICKS |= {"squeeze", "transpose"}
# The others take elements from several operands, or have several results.
MOVES = PICKS | {"concatenate", "dynamic_update_slice", "pad", "scatter", "stack"}
MOVES |= {"split", "unstack"}
