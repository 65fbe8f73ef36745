"""Times two functions turn by turn, so that a busy machine slows both alike."""

import gc
import statistics
import time
from typing import NamedTuple

import jax
from absl import flags

ROUNDS = flags.DEFINE_integer("rounds", 101, "Rounds of each comparison.", lower_bound=1)


class Row(NamedTuple):
    case: str
    ours: float
    by_hand: float
    ratio: float
    unit: str
    limit: float | None = None

    @property
    def passes(self):
        return self.limit is None or self.ratio <= self.limit


def compare(case, ours, by_hand, *, rounds, calls=1, limit=None, tidy=lambda: None):
    """The ratio is the median over the rounds, each of which times both in alternating order."""

    def timed(f):
        tidy()
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(f())
        return (time.perf_counter() - start) / calls * 1e3

    timed(ours), timed(by_hand)
    gc.collect()
    pairs = [
        (timed(ours), timed(by_hand)) if i % 2 else (timed(by_hand), timed(ours))[::-1]
        for i in range(rounds)
    ]
    medians = map(statistics.median, zip(*pairs, strict=True))
    return Row(case, *medians, statistics.median(a / b for a, b in pairs), "ms", limit)


def compare_temporaries(case, ours, by_hand, *args, limit=None):
    a, b = (
        jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes / 1024
        for f in (ours, by_hand)
    )
    return Row(case, a, b, a / b, "KiB", limit)


def report(rows):
    """Prints each row as it is measured, and returns an exit status."""
    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    print("| case | ours | by hand | ratio | limit |\n|---|--:|--:|--:|--:|")
    passed = True
    for row in rows:
        sizes = " | ".join(f"{size:.4g} {row.unit}" for size in (row.ours, row.by_hand))
        limit = f"{row.limit or ''}{'' if row.passes else ' MISSED'}"
        print(f"| {row.case} | {sizes} | {row.ratio:.2f} | {limit} |", flush=True)
        passed &= row.passes
    return 0 if passed else 1
