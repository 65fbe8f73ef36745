"""`first_nan`: runs a function, and decides which NaN to blame for its result or its error."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import jax

from .. import _host, _jax
from .._base import (
    HarvestError,
    UnsupportedError,
    UsageError,
    caller,
    check_not_lazy,
    is_jax_array,
    like,
    partition,
    transformation,
    usual_promotion,
)
from .._interpreter import is_concrete
from .._runtime import install_hooks
from .checks import Checked, failed_check
from .labels import INF, NanSearch, time_of
from .python import is_about_nan, is_deliberate, leaves, summary
from .replay import Found, TapeReplay, quiet_callbacks, unrepeatable
from .report import NanReport, Origin, report
from .tape import Tape

P = ParamSpec("P")


@transformation("jh.first_nan(f)(x)")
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

    Returns:
        A function with the arguments of `f`. It returns None, or a report that prints as a few
        lines and has these [attributes](nans.md#the-report): `primitive`, the operation's name;
        `source`, its `file:line`; `scope`, the `named_scope`s around it; `steps`, the index of each
        loop around it; `backward`, whether it is in a backward pass; `argument`, the argument that
        held the NaN, if one did; and `error`, what `f` raised, if it did.

    Raises:
        HarvestError: If it is called under `jit`, `vmap` or `grad`, if `f` cannot be replayed, or
            if the NaN passed through NumPy or Python, where it cannot be followed.
    """
    if isinstance(f, jax.stages.Compiled):
        raise UsageError(
            "`first_nan` cannot look inside code that was compiled ahead of time. Pass the "
            "function that it was compiled from."
        )
    if inf not in (True, False):
        raise UsageError(f"`inf` must be True or False, but got {inf!r:.60}.")

    def wrapper(*args: Any, **kwargs: Any) -> NanReport | None:
        tracers, _ = partition((args, kwargs), lambda x: isinstance(x, jax.core.Tracer))
        if tracers or not is_concrete():
            raise UsageError(
                "`first_nan` needs real values, so it goes outside `jit`, `vmap` and `grad`: "
                "write `first_nan(jax.jit(f))`."
            )
        install_hooks()
        _jax.install(_jax.RULE_LINES, _jax.CALLBACKS, _jax.READS)
        _jax.forget_failed_effects()  # The caller may have just seen `f` fail.
        follower = _host.Follower(lambda: True, opaque=False)
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            _jax.rule_lines(True),
            quiet_callbacks(),
            follower.following(),
        ):
            return _Hunt(NanSearch(bool(inf))).run(f, args, kwargs, follower)

    return like(f, wrapper)


class _Hunt:
    """One call of `first_nan`."""

    def __init__(self, search: NanSearch) -> None:
        self._search, self._tape = search, Tape()
        self._arguments: dict[Any, str] = {}

    def run(
        self, f: Any, args: Sequence[Any], kwargs: Mapping[str, Any], follower: _host.Follower
    ) -> NanReport | None:
        # The tape would miss what NumPy computes, so its arrays that hold a NaN become proxies.
        bad, rebuild = partition((args, kwargs), self._is_bad_on_the_host)
        known = list(map(_host.snapshot, bad))
        args, kwargs = rebuild(map(follower.follow, bad, known, map(jax.lax.stage, known)))
        for name, tree in (("args", args), ("kwargs", kwargs)):
            for path, leaf in leaves(tree, name):
                if is_jax_array(array := _host.twin_of(leaf)):
                    self._arguments.setdefault(self._tape.variable(array), path)
        try:
            out = self._tape.record(lambda: f(*args, **kwargs))
        except Exception as error:
            _jax.forget_failed_effects()
            try:
                with usual_promotion():
                    if found := self._behind_failure(error):
                        return found
            except Exception as other:  # Such as the same failure to compile.
                error.add_note(f"`first_nan` could not look for a NaN behind this error: {other}")
            raise
        check_not_lazy(out, (args, kwargs), "search")
        with usual_promotion():
            return self._behind_outputs(out)

    def _is_bad_on_the_host(self, x: Any) -> bool:
        return _host.can_follow(x) and self._search.holds_bad(x)

    def _behind_outputs(self, out: Any) -> NanReport | None:
        tape, search = self._tape, self._search
        outputs = leaves(out, "output")
        bad = [(path, _host.twin_of(x)) for path, x in outputs if search.holds_bad(_host.plain(x))]
        if not bad:
            return None
        found = ((tape.variable(x) if is_jax_array(x) else tape.behind(x), p) for p, x in bad[::-1])
        wanted = {var: path for var, path in found if var is not None}
        replay = TapeReplay(tape, search, self._arguments)
        if wanted:
            labelled = zip(replay.labels(list(wanted)), wanted.values(), strict=True)
            label, path = max(labelled, key=operator.itemgetter(0))
            if label < INF:
                raise unrepeatable()
            return self._report(replay.origin(label), path)
        # No equation computed these outputs, so Python or NumPy did.
        path, label = bad[0][0], max(replay.labels([*tape.scalars, *tape.latest]), default=0)
        if label < INF:
            return self._report((Origin("constant"), ()), path)
        raise UnsupportedError(
            f"The NaN in {path} was computed by NumPy or Python, where `first_nan` cannot follow "
            f"it. Return JAX arrays. (Called at {caller()}.) It may come from this one:\n"
            f"{self._report(replay.origin(label), '')}"
        )

    def _behind_failure(self, error: Exception) -> NanReport | None:
        """The NaN that reached a callback that raised, or the conditions that led to a `raise`."""
        if isinstance(error, HarvestError):
            return None
        tape, reaches = self._tape, f"a check that raised {summary(error)}"
        check = Checked()
        if is_deliberate(error) and not tape.failed:
            # With no source to read, the check is taken to be what Python last branched on.
            check = failed_check(error, tape) or Checked(
                [[var] for var in tape.tested], tape.tested
            )
        # What Python and NumPy compute is not recorded, so their inputs are only suspects.
        suspects = check.suspects or tape.read or (tape.latest if is_about_nan(error) else [])
        # If the trail is lost, anything that Python has read may be what the error speaks of.
        read = [e.variable for e in tape.events if e.eqn is None] if is_about_nan(error) else []
        if not (tape.failed or suspects or read):
            return None
        replay = TapeReplay(tape, self._search._replace(failure=True), self._arguments)
        if tape.failed:
            labels, others = [replay.failure()], []
        else:
            both = replay.labels([*suspects, *dict.fromkeys(read)])
            labels, others = both[: len(suspects)], both[len(suspects) :]
        of = dict(zip(suspects, labels, strict=False))
        sure = [of[group[0]] for group in check.tested if len({time_of(of[v]) for v in group}) == 1]
        if label := max(labels if tape.failed else sure, default=0):
            return self._report(replay.origin(label), reaches, error)
        bad = sorted({label for label in labels if label >= INF}, reverse=True)
        if len(bad) == 1 and is_about_nan(error):
            return self._report(replay.origin(bad[0]), reaches, error)
        doubtful = set(filter(None, labels)) or set(filter(None, others))
        for label in (bad or sorted(doubtful, reverse=True))[:3]:
            found = self._report(replay.origin(label), "")
            error.add_note(f"`first_nan` cannot tell whether this led to the error:\n{found}")
        return None

    def _report(self, found: Found, reaches: str, error: Exception | None = None) -> NanReport:
        return report(*found, self._search.what, reaches, error, caller())
