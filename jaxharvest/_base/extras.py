"""Libraries that only some functions need."""

import importlib
import importlib.util
from typing import Any


def require(library: str, extra: str, taker: str) -> Any:
    """Imports a library, or says how to install it."""
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"{taker} needs {library}. Run `pip install 'jaxharvest[{extra}]'`.", name=library
        )
    return importlib.import_module(library)
