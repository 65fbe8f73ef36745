"""All that we know of transformers. None of it imports that library."""

import copy
import sys
from typing import Any

BOOKKEEPING = ("_output_capturing_hooks_installed",)
_CACHES = "transformers.cache_utils"
_HOLDERS = {
    "transformers.utils.generic": ["ModelOutput"],
    _CACHES: ["Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin"],
}


def holders() -> tuple[type, ...]:
    """The bases of the classes that hold arrays: outputs, caches and their layers."""
    found = (getattr(sys.modules.get(m), n, None) for m, names in _HOLDERS.items() for n in names)
    return tuple(kind for kind in found if kind)


def traceable_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, as our copy of it should have them."""
    return _with_grouped_experts(_without_recorders(attributes))


def _without_recorders(attributes: dict[str, Any]) -> dict[str, Any]:
    """`output_attentions` leaves hooks that cannot be pickled. A call that needs them adds them."""
    hooks = attributes["_forward_hooks"].copy()
    for key, hook in attributes["_forward_hooks"].items():
        if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
            del hooks[key]
    kept = {key: x for key, x in attributes.items() if key not in BOOKKEEPING}
    return {**kept, "_forward_hooks": hooks}


def _with_grouped_experts(attributes: dict[str, Any]) -> dict[str, Any]:
    """Experts that a Python loop would pick get a grouped product."""
    config = attributes.get("config")
    loops = getattr(config, "_experts_implementation", "") in ("eager", None)
    if not (loops and "has_gate" in attributes):
        return attributes
    config = copy.copy(config)
    vars(config)["_experts_implementation_internal"] = "grouped_mm"
    return {**attributes, "config": config}


def loopable(x: Any) -> Any:
    """A static cache's layer with a sliding window counts in Python, and so cannot be a carry.

    If it is new and no longer than its window, a plain layer does the same.
    """
    caches: Any = sys.modules.get(_CACHES)
    if type(x) is not getattr(caches, "StaticSlidingWindowLayer", None):
        return x
    is_plain = not x.is_initialized and getattr(x, "_is_croppable", False)
    return caches.StaticLayer(x.max_cache_len) if is_plain else x
