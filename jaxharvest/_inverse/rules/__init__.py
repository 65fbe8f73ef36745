"""The rule of each operation, by family. Importing a module registers its rules."""

from . import (
    complexes,
    control,
    counted,
    devices,
    elementwise,
    linear,
    marked,
    movement,
    sites,
    wraps,
)
