"""Makes the adapter for a library, which is imported only then."""

import importlib
from collections.abc import Mapping
from typing import Any

from .._base import require
from .bijection import Bijection

_CLASSES = dict(numpyro="NumPyroTransform", distrax="DistraxBijector", flowjax="FlowjaxBijection")


def adapter(taker: str, f: Any, example: Any, options: Mapping[str, Any]) -> Any:
    """`taker` is the public function's name, which starts with that of the library."""
    library = taker.partition("_")[0]
    require(library, library, f"`jh.interop.{taker}`")
    module = importlib.import_module(f".{library}", __package__)
    return getattr(module, _CLASSES[library])(Bijection.of(f, example, options, taker))
