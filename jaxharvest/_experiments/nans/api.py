"""`first_nan`."""

import dis
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from ... import _compat
from ..._errors import HarvestError, UsageError, caller
from ..._harvest import hooks
from ..._interpreter.trace import is_concrete
from ..._trees import is_jax_array, partition
from ..._wrapping import checked_function, like
from .labels import INF, Search
from .replay import Replay, quiet_callbacks, unrepeatable
from .report import NanReport, Origin, report
from .tape import Tape

P = ParamSpec("P")
_SPEAKS_OF_NAN = re.compile(r"\bnans?\b|finite\b|FloatingPointError", re.IGNORECASE)


def first_nan(f: Callable[P, Any], /, *, inf: bool = False) -> Callable[P, NanReport | None]:
    """Turns `f` into a function that finds the operation that made the NaN in its result.

    It returns None if there is none. NaNs that were masked away are not blamed. If `f` raises at
    run time, it reports the NaN that reached the failing check, or else raises that error again.

    >>> def f(x):
    ...     return jax.lax.fori_loop(0, 9, lambda _, x: jnp.log(x), x)
    >>> report = jh.first_nan(f)(10.0)
    >>> report.primitive, report.steps
    ('log', (3,))

    Args:
        f: Any function, with `jax.grad` inside it too. Its Python code runs once.
        inf: Whether an infinity counts too. A NaN is then followed back to the overflow behind it.
    """
    checked_function(f, "first_nan")
    if inf not in (True, False):
        raise UsageError(f"`inf` must be True or False, but got {inf!r:.60}.")

    def wrapper(*args: Any, **kwargs: Any) -> NanReport | None:
        tracers, _ = partition((args, kwargs), lambda x: isinstance(x, jax.core.Tracer))
        if tracers or not is_concrete():
            raise UsageError(
                "`first_nan` needs real values, so it goes outside `jit`, `vmap` and `grad`: "
                "write `first_nan(jax.jit(f))`."
            )
        hooks.install()
        _compat.hook_rule_lines()
        _compat.forget_failed_effects()  # The caller may have just seen `f` fail.
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            _compat.rule_lines(True),
            quiet_callbacks(),
        ):
            return _Hunt(Search(bool(inf))).run(f, args, kwargs)

    return like(f, wrapper)


class _Hunt:
    def __init__(self, search: Search) -> None:
        self._search, self._tape = search, Tape()
        self._arguments: dict[Any, str] = {}

    def run(self, f: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NanReport | None:
        # NumPy would compute on its own arrays unseen, so those that hold a NaN become JAX's.
        bad, rebuild = partition((args, kwargs), self._is_bad_on_the_host)
        args, kwargs = rebuild(map(jnp.asarray, bad))
        for name, tree in (("args", args), ("kwargs", kwargs)):
            for path, leaf in _leaves(tree, name):
                if is_jax_array(leaf):
                    self._arguments.setdefault(self._tape.variable(leaf), path)
        try:
            out = self._tape.record(lambda: f(*args, **kwargs))
        except Exception as error:
            _compat.forget_failed_effects()
            if not isinstance(error, HarvestError) and (found := self._behind_failure(error)):
                return found
            raise
        return self._behind_outputs(out)

    def _is_bad_on_the_host(self, x: Any) -> bool:
        return isinstance(x, np.ndarray | np.generic | float | complex) and self._search.holds_bad(
            x
        )

    def _behind_outputs(self, out: Any) -> NanReport | None:
        tape, search = self._tape, self._search
        bad = [(path, x) for path, x in _leaves(out, "output") if search.holds_bad(x)]
        if not bad:
            return None
        wanted = {tape.variable(x): path for path, x in reversed(bad) if is_jax_array(x)}
        is_jax = bool(wanted)
        if not is_jax:  # As from `float(loss)`.
            wanted = dict.fromkeys(tape.seen_by_python(), bad[0][0])
        replay = Replay(tape, search, self._arguments)
        labels = replay.labels(list(wanted))
        if max(labels, default=0) >= INF:
            label, path = max(zip(labels, wanted.values(), strict=True), key=lambda pair: pair[0])
            return self._report(*replay.origin(label), path, None)
        if is_jax:
            raise unrepeatable()
        return self._report(Origin("constant"), (), bad[0][0], None)

    def _behind_failure(self, error: Exception) -> NanReport | None:
        """The check is a callback that raised, or else what Python looked at last."""
        tape = self._tape
        # NumPy reads arrays unseen, so an error that speaks of NaN is taken at its word.
        suspects = tape.seen_by_python() if _SPEAKS_OF_NAN.search(repr(error)) else []
        suspects += tape.read if _is_deliberate(error) else []
        if not (tape.failed or suspects):
            return None
        try:
            replay = Replay(tape, self._search._replace(failure=True), self._arguments)
            label = replay.failure() if tape.failed else max(replay.labels(suspects))
            found = replay.origin(label) if label else None
        except Exception as other:  # Such as the same failure to compile.
            error.add_note(f"`first_nan` could not look for a NaN behind this error: {other}")
            return None
        return found and self._report(*found, f"a check that raised {_summary(error)}", error)

    def _report(
        self, origin: Origin, steps: tuple[int, ...], reaches: str, error: Exception | None
    ) -> NanReport:
        what = "A NaN or infinity" if self._search.inf else "A NaN"
        return report(origin, steps, what, reaches, error, caller())


def _leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    return [(name + jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


def _is_deliberate(error: Exception) -> bool:
    """Whether it comes from a `raise` or an `assert`, and not from a call that went wrong."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_raised = last and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return bool(is_raised) or isinstance(error, checkify.JaxRuntimeError)


def _summary(error: Exception) -> str:
    """Its type and its gist. Libraries and JAX put a traceback before that."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    raised = (line for line in reversed(lines) if line.partition(": ")[0].endswith("Error"))
    gist = next(raised, None) or f"{type(error).__name__}: {lines[0] if lines else ''}"
    head, _, message = gist.partition(": ")
    return f"{head.rpartition('.')[2]}: {message}".rstrip(": ")[:200]
