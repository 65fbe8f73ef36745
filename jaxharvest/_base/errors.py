"""The errors we raise, and the pieces their messages share."""

import contextlib
import difflib
import functools
import os
import sys
from collections.abc import Iterable
from types import FrameType

import jax

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = (OUR_FOLDER, _JAX_FOLDER, contextlib.__file__, functools.__file__)

# What JAX raises for code that cannot be traced.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class HarvestError(ValueError):
    """Raised for whatever jaxharvest cannot answer correctly.

    The message names the site, the line that sowed it, the cause and the cure. It is a
    `ValueError`, and the base of all our errors. After any exception, JAX's state is as it was.

    >>> try:
    ...     jh.reap(jnp.sin)(1.0)
    ... except jh.HarvestError as error:
    ...     print(str(error)[:36])
    No site has the tag 'intermediates'.
    """


class UsageError(HarvestError):
    """An argument or option makes no sense, whatever the program."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} (Called at {caller()}.)")


class SignatureError(UsageError, TypeError):
    """A user's function does not take the arguments that it is given."""


class MissingSiteError(HarvestError):
    """A plant, a pattern or a tag matches nothing."""


class SiteError(HarvestError):
    """What was asked of a site does not fit it."""


class UnsupportedError(HarvestError):
    """A site is somewhere that we cannot follow it."""


class HandlerError(HarvestError):
    """What a user's handler returns does not fit."""


class StateError(HarvestError):
    """A variable or a key cannot be used as asked."""


class BatchError(HarvestError):
    """A run over batches got none, or its batches or its processes disagree."""


class StoreError(HarvestError):
    """A store cannot be written or read as asked."""


class NonInvertibleError(HarvestError):
    """Raised when a function is not injective, or cannot be proved to be.

    The message names the operation, its line, the inputs that stay unknown, and a remedy.
    A rule of `custom_inverse` may raise it to decline.

    >>> try:
    ...     jh.inverse(jnp.square)(4.0)
    ... except jh.NonInvertibleError as error:
    ...     print(str(error).split(" at ")[0])
    Cannot invert `square`: `square`
    """


def caller(folders: tuple[str, ...] = ()) -> str:
    """Returns `file:line` of the innermost frame that is not ours, JAX's or in these folders."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES + folders):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def is_installed(file: str) -> bool:
    """Whether a file belongs to a library, and so is not the user's own."""
    return any(f"{os.sep}{kind}-packages{os.sep}" in file for kind in ("site", "dist"))


def closest(name: str, candidates: Iterable[str]) -> list[str]:
    """Returns the few candidates that are most like `name`, best first."""
    return difflib.get_close_matches(name, list(candidates), n=5, cutoff=0.0)
