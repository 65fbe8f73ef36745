"""Interrupts the nested programs at random calls, and then checks them against their oracles."""

import contextlib
import contextvars
import inspect
import itertools
import os
import random
import sys

import jax
from jax.extend.core import take_current_trace

import jaxharvest as jh
from jaxharvest._runtime.tags import gate

from . import cases, effects, programs

FILES = (os.path.dirname(jh.__file__) + os.sep, programs.__file__)
KINDS = [
    lambda seed: cases.Case(seed, True),
    lambda seed: cases.Case(seed, False),
    lambda seed: cases.Case(seed, True, fused=True),
    effects.Case,
]


class FaultError(Exception):
    pass


def ambient():
    """All that a call sets while it runs."""
    with take_current_trace() as trace:
        variables = dict(contextvars.copy_context())
        return trace, gate.value, variables, jax.sharding.get_abstract_mesh()


@contextlib.contextmanager
def raising(error, after):
    """Raises in the library or the program, at the start of a call."""
    calls = itertools.count(1)

    def trace(frame, event, arg):
        code = frame.f_code
        # Python cannot protect an `__exit__`, and drops what a finaliser raises.
        is_exposed = code.co_name != "__exit__" and not code.co_flags & inspect.CO_GENERATOR
        if is_exposed and code.co_filename.startswith(FILES) and next(calls) == after:
            raise error

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def outcome(case):
    return cases.outcome(case) if isinstance(case, cases.Case) else case.check()


def check(seed, faults=6):
    """Each fault is further in than the last, and meets the caches as that one left them."""
    rng, case, met = random.Random(seed), KINDS[seed % len(KINDS)](seed), 0
    jh.reap(lambda: jh.sow(0, "installs the hooks"))()
    before = ambient()
    for after in sorted(round(10 ** rng.uniform(1.5, 4.3)) for _ in range(faults)):
        error = rng.choice([KeyboardInterrupt, FaultError])()
        try:
            with raising(error, after):
                case.check()
        except AssertionError:  # The fault was swallowed, and a wrong number came out.
            raise
        except (Exception, KeyboardInterrupt):
            pass
        met += error.__traceback__ is not None
        assert ambient() == before, f"{error!r} at call {after} left something set."
    return outcome(case) if met else "never interrupted"
