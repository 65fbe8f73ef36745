"""`first_nan`: runs a function, and decides which NaN to blame for its result or its error."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from .._program import all_equations
from .._runtime import install_hooks
from .checks import Checked, failed_check
from .labels import INF, NanSearch, is_float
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
        tape, check = self._tape, Checked()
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
        search = self._search._replace(failure=True)
        replay = TapeReplay(tape, search, self._arguments)
        if tape.failed:
            return self._reached(replay, TapeReplay.failure, error)
        wanted = list(dict.fromkeys([*suspects, *read]))
        of = {var: [label] for var, label in zip(wanted, replay.labels(wanted), strict=True)}
        picks = check.picks or not check.suspects  # Nothing is known of what it did with them.
        if picks:
            of.update((var, replay.labels_within(var)) for var in suspects)
        times = ({search.time_of(x) for var in group for x in of[var]} for group in check.tested)
        sure = [group[0] for group, own in zip(check.tested, times, strict=True) if len(own) == 1]
        if any(of[var][0] for var in sure):
            return self._reached(replay, lambda own: max(own.labels(sure)), error)
        # A flag that is picked from stands for the NaNs behind it.
        least = {var: 1 if picks and not is_float(var.aval) else INF for var in suspects}
        bad = self._by_origin(x for var in suspects for x in of[var] if x >= least[var])
        has_rival = picks and any(map(replay.holds_infinity, suspects))
        if len(bad) == 1 and is_about_nan(error) and not has_rival:
            return self._report(replay.origin(bad[0]), _check_that_raised(error), error)
        doubtful = (self._by_origin(x for var in own for x in of[var]) for own in (suspects, read))
        for label in (bad or next(filter(None, doubtful), []))[:3]:
            found = self._report(replay.origin(label), "")
            error.add_note(f"`first_nan` cannot tell whether this led to the error:\n{found}")
        return None

    def _by_origin(self, labels: Iterable[int]) -> list[int]:
        """One label for each NaN behind these, with the one to blame first."""
        distinct = {self._search.time_of(label): label for label in sorted(labels) if label}
        return sorted(distinct.values(), reverse=True)

    def _reached(
        self, replay: TapeReplay, label_of_check: Callable[[TapeReplay], int], error: Exception
    ) -> NanReport | None:
        """The first NaN to reach a check. If it steered a loop there, the last is shown too."""
        if not (label := label_of_check(replay)):
            return None
        reaches = _check_that_raised(error)
        first = self._report(replay.origin(label), reaches, error)
        names = (eqn.primitive.name for eqn in all_equations(self._tape.eqns))
        if label >= INF or not first.steps or "while" not in names:
            return first
        search = self._search._replace(failure=True, latest=True)
        replay = TapeReplay(self._tape, search, self._arguments)
        return first.with_last(self._report(replay.origin(label_of_check(replay)), reaches, error))

    def _report(self, found: Found, reaches: str, error: Exception | None = None) -> NanReport:
        return report(*found, self._search.what, reaches, error, caller())


def _check_that_raised(error: Exception) -> str:
    return f"a check that raised {summary(error)}"
