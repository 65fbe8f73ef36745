"""Reaps a function on one batch after another."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import jax

from .._base import BatchError, UsageError, caller, partition
from .._harvest import Fusion, Index, Ledger, Options, ends_in_jit
from .._runtime import Name, Sown

END = object()


def length_of(batches: Any) -> int | None:
    """Checks that these are batches, and returns how many if that is known."""
    if isinstance(batches, str | bytes | Mapping) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise UsageError(
            f"`batches` must be an iterable of batches, but got {batches!r:.60}. For one batch, "
            "pass `[batch]`."
        )
    with contextlib.suppress(TypeError):  # A data loader over a stream has a `len` that raises.
        return len(batches) if isinstance(batches, Sized) else None
    return None


def no_batches(verb: str) -> BatchError:
    return BatchError(
        f"`batches` gave no batch, so there is nothing to {verb}. If it is an iterator or a "
        f"generator, it has been used up: make a new one. (Called at {caller()}.)"
    )


class BatchReaper:
    """Calls `f` under a reap. `given` are the keywords that `options` were parsed from.

    Unless it `needs_result`, a `jit` that `f` ends in stops after the last reaped execution.
    """

    def __init__(
        self,
        f: Callable[[Any], Any],
        given: Mapping[str, Any],
        options: Options,
        needs_result: bool,
    ) -> None:
        self.options, self._f, self._needs_result = options, f, needs_result
        self._fusion = Fusion.of(f, given, options, needs_result)

    def __call__(
        self, batch: Any
    ) -> tuple[Any, dict[Name, Any], dict[Name, tuple[str, Index | None]]]:
        """Returns the result of `f`, each reaped site's value, and its mode and `select`."""
        if self._fusion and self._fusion.applies(self._f):
            out, values, modes, rounded = self._fusion.run(lambda: self._f(batch))
            _check_digits(rounded)
            return out, values, {name: (mode, None) for name, mode in modes.items()}
        ledger = Ledger(self.options)
        may_stop = not self._needs_result and ends_in_jit(self._f)
        out = ledger.run(lambda: self._f(batch), batch, may_stop)
        _check_digits(ledger.rounded())
        settings = {
            name: (record.site.sown.mode, record.reaper.select)
            for name, record in ledger.records.items()
            if record.reaper is not None
        }
        return out, ledger.reaped(), settings


def _check_digits(rounded: Sown | None) -> None:
    if rounded is not None:
        raise BatchError(
            f"{rounded}: its value is a float of Python or NumPy that loses too much in JAX's 32 "
            "bits, so other numbers would be kept. Set `jax_enable_x64`, sow a value that 32 bits "
            "can hold, such as a difference, or leave the site out. To round it anyway, make it a "
            "JAX array."
        )


def wait_for(out: Any) -> None:
    """A failure then belongs to this batch, and the source may reuse the batch's memory."""
    jax.block_until_ready(partition(out, _is_live)[0])


def _is_live(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.is_deleted()
