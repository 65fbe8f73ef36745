"""Computes only the parts of each array that a program's results and effects read."""

from .arithmetic import alignment_of
from .planner import narrow
from .starts import Starts
