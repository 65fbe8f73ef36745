"""Runs the generators, each for its share of a time: `python -m generated`, from `tests/`."""

import argparse
import collections
import importlib
import itertools
import sys
import time

import jax
import pytest

GENERATORS = [
    "cases",
    "stops",
    "cuts",
    "sweeps",
    "faults",
    "effects",
    "scopes",
    "nans",
    "bijections",
    "curves",
    "densities",
]


def fuzz(name, first, seconds):
    """Returns whether every seed passed."""
    check, outcomes = importlib.import_module(f"generated.{name}").check, collections.Counter()
    # The inverses must be right in the arithmetic that XLA really emits.
    jax.config.update("jax_disable_most_optimizations", name not in ("bijections", "curves"))
    end = time.monotonic() + seconds
    for seed in itertools.count(first):
        try:
            outcomes[check(seed)] += 1
        except (Exception, pytest.fail.Exception) as error:
            outcomes["FAILED"] += 1
            print(f"{name} {seed}: {type(error).__name__}: {error!s:.400}", flush=True)
        if seed % 20 == 19:
            jax.clear_caches()
        if time.monotonic() > end:
            print(f"{name}, seeds {first} to {seed}: {dict(outcomes)}", flush=True)
            return not outcomes["FAILED"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=GENERATORS, help=", ".join(GENERATORS))
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--minutes", type=float, default=30, help="for all; 0 runs one seed each")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    print("JAX", jax.__version__)
    share = 60 * args.minutes / len(args.names)
    passed = [fuzz(name, args.first, share) for name in args.names]
    sys.exit(not all(passed))
