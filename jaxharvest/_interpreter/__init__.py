"""One interpreter for every handler. It knows nothing of `sow`. See docs/architecture.md."""

from . import calls, custom, loops, maps  # noqa: F401  Each adds its rules.
