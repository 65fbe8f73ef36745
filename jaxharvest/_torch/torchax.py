"""Loads torchax's translations of PyTorch's operations, and nothing else of it.

`import torchax` changes PyTorch for the whole process: it makes "jax" the accelerator, and turns
the fast path of attention off. So its modules are loaded without its `__init__.py`, and forgotten.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from jax.extend import source_info_util


def translations() -> dict[Any, Callable[..., Any]]:
    """From an operation, or all its overloads, to a JAX function with the same arguments."""
    is_imported = "torchax" in sys.modules
    if not is_imported:
        if (spec := importlib.util.find_spec("torchax")) is None:
            raise ModuleNotFoundError(
                "`from_torch` needs torchax. Run `pip install 'jaxharvest[torch]'`.", name="torchax"
            )
        sys.modules["torchax"] = importlib.util.module_from_spec(spec)
    try:
        rules: Any = importlib.import_module("torchax.ops.jaten")
    finally:
        for name in [] if is_imported else list(sys.modules):
            if name.partition(".")[0] == "torchax":
                del sys.modules[name]
    source_info_util.register_exclusion(os.path.dirname(rules.__file__) + os.sep)
    table = rules.ops_registry.all_aten_ops
    return {op: x.func for op, x in table.items() if x.is_jax_function and not x.needs_env}
