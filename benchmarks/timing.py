"""Times two functions turn by turn, so that a busy machine slows both alike."""

import gc
import time
from typing import NamedTuple

import jax
import numpy as np
from absl import flags

ROUNDS = flags.DEFINE_integer("rounds", 101, "Rounds of each comparison.", lower_bound=1)


class Row(NamedTuple):
    case: str
    ours: float
    by_hand: float
    ratio: float
    unit: str
    limit: float | None = None
    flax: float | None = None  # The same ratio for linen's own `sow`.

    @property
    def passes(self):
        return self.limit is None or self.ratio <= self.limit


def compare(case, ours, by_hand, *, rounds, calls=1, limit=None, tidy=lambda: None, flax=None):
    """A ratio is the median over the rounds, each of which times all in alternating order."""

    def timed(f):
        tidy()
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(f())
        return (time.perf_counter() - start) / calls * 1e3

    def in_turn(order):
        return [timed(f) for f in [ours, by_hand, *[flax] * bool(flax)][::order]][::order]

    in_turn(1)
    gc.collect()
    times = np.array([in_turn((-1) ** i) for i in range(rounds)])
    ratio, _, *others = np.median(times / times[:, 1:2], 0).tolist()
    return Row(case, *np.median(times, 0)[:2], ratio, "ms", limit, *others)


def compare_temporaries(case, ours, by_hand, *args, limit=None):
    a, b = (
        jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes / 1024
        for f in (ours, by_hand)
    )
    return Row(case, a, b, a / b, "KiB", limit)


def report(rows, sides=("ours", "by hand"), flax=False):
    """Prints each row as it is measured, and returns an exit status."""
    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    titles = [*sides, "ratio", "limit", *["Flax's ratio"] * flax]
    print(f"| case | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    passed = True
    for row in rows:
        sizes = " | ".join(f"{size:.4g} {row.unit}" for size in (row.ours, row.by_hand))
        limit = f"{row.limit or ''}{'' if row.passes else ' MISSED'}"
        theirs = (f" {row.flax:.2f} |" if row.flax else " |") * flax
        print(f"| {row.case} | {sizes} | {row.ratio:.2f} | {limit} |{theirs}", flush=True)
        passed &= row.passes
    return 0 if passed else 1
