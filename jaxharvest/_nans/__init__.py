"""`first_nan`: finds the operation that made a NaN.

The function runs once, while a *tape* records its outermost equations. If it returns a NaN or
raises, the tape is replayed with a *label* beside each element, which says when the NaN in that
element was made. A second replay, of one equation, finds the operation that ran at that time.
"""

from .api import first_nan
