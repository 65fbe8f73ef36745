"""Which JAX releases we work with, and what users are told about any other.

This module is imported first, so that an old release gets a clear error and not a missing name.
"""

import functools
import importlib
from typing import Any

import jax

if jax.__version_info__ < (0, 10, 2):
    raise ImportError(
        f"jaxharvest needs JAX 0.10.2 or later, but {jax.__version__} is installed. Upgrade it "
        'with `pip install --upgrade "jax>=0.10.2"`.'
    )

from .._base import UnsupportedError, caller

# The test suite runs on these. On any other release, each hook is checked when it is installed.
TESTED = OLDEST, NEWEST = ("0.10.2", "0.12.2")


def unsupported(subject: object, cause: str) -> UnsupportedError:
    """The refusal of a site or a program that needs something which this JAX has changed."""
    return UnsupportedError(
        f"{subject} cannot be handled on JAX {jax.__version__}: {cause}. JAX {OLDEST} to {NEWEST} "
        f'work. Run `pip install "jax<={NEWEST}"`, or upgrade jaxharvest. (Called at {caller()}.)'
    )


@functools.cache
def private(module: str, name: str = "") -> Any:
    """A module of `jax._src` that only one feature needs, or a name in that module.

    It is imported at its first use. So a JAX that lacks it loses that feature, and nothing else.
    """
    try:
        found = importlib.import_module(f"jax._src.{module}")
        return getattr(found, name) if name else found
    except (ImportError, AttributeError) as error:
        raise unsupported("This call", f"a private part of JAX has moved ({error})") from error
