"""Stores, against computing and writing alone."""

import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl import app, flags, logging
from jax import lax
from timing import ROUNDS, Row, compare, report

import jaxharvest as jh

_SCRATCH = flags.DEFINE_string("scratch", None, "Where to write up to 2 GB. Not a RAM disk.")
_ROWS, _WIDTH = 2560, 1024  # A batch of a store: 10 MB of float32.


@functools.partial(jax.jit, static_argnums=0)
def activations(depth, seed):
    h = jnp.sin(jnp.arange(_ROWS * _WIDTH, dtype=float).reshape(_ROWS, _WIDTH) * (seed + 1))
    w = h[:_WIDTH] / _WIDTH
    return jh.sow(lax.fori_loop(0, depth, lambda _, h: h + jnp.tanh(h @ w), h), "h")


def collect(depth, count, folder):
    return jh.collect(lambda seed: activations(depth, seed), range(count), folder, progress=False)


def collect_from_python(depth, count, folder):
    """Python uses the result, so the `jit` returns 10 MB more, and is dispatched from Python."""
    return jh.collect(lambda seed: [activations(depth, seed)], range(count), folder, progress=False)


def collecting(rounds, count=40):
    """Writing alone is `save_file` and a flush. Leaving files in the cache is slower."""
    batch = {"h": np.asarray(activations(0, 0))}

    def write(folder):
        for i in range(count):
            safetensors.numpy.save_file(batch, path := pathlib.Path(folder, str(i)))
            with path.open("r+b") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def compute(depth, _):
        for seed in range(count):
            activations(depth, seed).block_until_ready()

    with tempfile.TemporaryDirectory(dir=_SCRATCH.value) as scratch:

        def afresh(f, *args):
            return lambda: f(*args, tempfile.mkdtemp(dir=scratch))

        def empty():
            for path in pathlib.Path(scratch).glob("*/*"):
                path.unlink()

        for depth in (0, 1, 4):
            ours = afresh(collect, depth, count)
            rows = [
                compare(f"collect, {depth} matmuls: {slower}", ours, f, rounds=rounds, tidy=empty)
                for slower, f in [("writing", afresh(write)), ("computing", afresh(compute, depth))]
            ]
            yield max(rows, key=lambda row: row.by_hand)._replace(limit=1.2)
        pair = afresh(collect_from_python, 1, count), afresh(compute, 1)
        yield compare("collect, 1 matmul, with Python around it", *pair, rounds=rounds, tidy=empty)


def read(folder):
    assert sum(map(len, jh.load(folder).rows("h", 4096, seed=0))) == _ROWS * len(jh.load(folder))


def peak(f, *args):
    """In MiB, by Linux's count. `getrusage` would include the parent's."""
    f(*args)
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def memory():
    def in_a_new_process(*args):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            return pool.submit(peak, *args).result()

    def peaks(count):
        with tempfile.TemporaryDirectory(dir=_SCRATCH.value) as folder:
            return in_a_new_process(collect, 0, count, folder), in_a_new_process(read, folder)

    # glibc keeps freed blocks in a pool for each thread, whose size differs from run to run by tens
    # of percent. With this setting it gives them back, so the peak is what the program holds.
    for allocator, limit in [("default", None), ("unpooled", 1.1)]:
        if limit:
            os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
        for case, large, small in zip(("collect", "rows"), peaks(200), peaks(20), strict=True):
            title = f"peak memory, {allocator} allocator: {case}, 2 GB against 200 MB"
            yield Row(title, large, small, large / small, "MiB", limit)


def rows():
    rounds = ROUNDS.value // 5 + 1
    yield from collecting(rounds)
    yield from memory()


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows()))
