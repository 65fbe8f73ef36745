"""Finds the operation that made a NaN.

The function runs once, and a tape records its outermost equations. If that ends badly, the tape is
replayed with a label beside each element, which says when the NaN in it was made. A second replay
of one equation turns the label of the output into an operation and its loops' indices.
"""

from .api import first_nan
