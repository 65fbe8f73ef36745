"""How each PyTorch operation is computed.

Our own rules are for the operations that torchax lacks, or where its values or derivatives differ
from PyTorch's. `table.py` chooses between those, PyTorch's decompositions and torchax's rules.
"""

from . import arithmetic, layers, matrices, movement, recurrent
from .indexing import check_indices
from .sampling import SAMPLERS
from .table import LAYOUTS, needs_values, rewrite_of, rule_of
