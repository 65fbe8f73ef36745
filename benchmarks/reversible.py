"""The gradient of a reversible transformer: `reversible_scan` against a checkpoint on each layer.

Run with `make bench`.
"""

import functools

import jax
from absl import app
from reversible_transformer import checkpointed_scan, gradient, init, make_batch, temporary_bytes
from timing import ROUNDS, Row, compare, report

import jaxharvest as jh


def rows(rounds):
    tokens = make_batch(jax.random.key(0))
    for width, every in (128, None), (128, 4), (32, None), (8, None):
        params = init(jax.random.key(0), 16, width)
        scans = functools.partial(jh.reversible_scan, every=every), checkpointed_scan
        sides = (functools.partial(gradient(scan), params, tokens) for scan in scans)
        yield compare(f"run: width {width}, every={every}", *sides, rounds=rounds, limit=1.3)
    for name, scan, limit in (
        ("ours", jh.reversible_scan, 1.05),
        ("theirs", checkpointed_scan, None),
    ):
        deep, shallow = (temporary_bytes(scan, depth, 128) / 1024 for depth in (512, 8))
        yield Row(
            f"temporaries, {name}: 512 layers over 8", deep, shallow, deep / shallow, "KiB", limit
        )


if __name__ == "__main__":
    app.run(lambda _: report(rows(ROUNDS.value // 5 + 1), ("ours", "other")))
