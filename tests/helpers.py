"""What several test files share."""

import collections
import contextlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxharvest as jh
from jaxharvest import _jax


def import_nnx():
    """Flax 0.12.12's NNX does not import on JAX 0.12.2. `.ci/run` tests it on the oldest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def eager(f):
    return f


jitted_or_not = pytest.mark.parametrize("wrap", [eager, jax.jit])


def same(got, want, rtol=1e-6):
    """Asserts one structure, equal shapes and close values. Lists in `want` stand for arrays."""
    is_leaf = lambda x: isinstance(x, list)  # noqa: E731
    leaves, tree = jax.tree.flatten(want, is_leaf)
    for a, b in zip(tree.flatten_up_to(got), leaves, strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, complex), np.asarray(b, complex), rtol, rtol)


def refused(*phrases):
    """Expects a `HarvestError` that says these things, in this order."""
    return pytest.raises(jh.HarvestError, match="(?s)" + ".*".join(map(re.escape, phrases)))


def append(value, name="h"):
    return jh.sow(value, name, mode="append")


def clobber(value, name="h"):
    return jh.sow(value, name, mode="clobber")


def loop(f, x, length, **kwargs):
    return lax.scan(lambda x, _: (f(x), None), x, length=length, **kwargs)[0]


def count_to(limit, f=append):
    """A while loop that passes 1, 2, ... up to `limit` through `f`."""
    return lax.while_loop(lambda i: i < limit, lambda i: f(i + 1), 0 * limit)


def layers(x):
    """Sows x + 1, x + 2 and x + 3 as "h", if nothing is planted."""
    return loop(lambda h: append(h + 1), x, 3)


@contextlib.contextmanager
def compilations():
    events = []

    def listener(event, duration, **kwargs):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def compiled(f, *args):
    return jax.jit(f).lower(*args).compile()


def operations(f, *args):
    """How often each HLO operation occurs in the compiled program."""
    text = compiled(f, *args).as_text()
    return collections.Counter(re.findall(r"^\s*(?:ROOT )?%\S+ = .*? ([\w-]+)\(", text, re.M))


def temporaries(f, *args):
    return compiled(f, *args).memory_analysis().temp_size_in_bytes


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


_PROCESS = """
import sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
import jaxharvest as jh

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, initialization_timeout=90
)
%s
jax.distributed.shutdown()
print("done", rank)
"""


def two_processes(script, *args):
    """Runs a script in two processes of two devices each, joined on the loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", _PROCESS % script, address]
    workers = [subprocess.Popen([*command, str(rank), *args], **pipes) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for rank, output in enumerate(outputs):
        assert f"done {rank}" in output, output


@contextlib.contextmanager
def fails_at_run_time(*phrases):
    """Expects compiled code to raise. JAX wraps the error, and would raise it again at exit."""
    pattern = "(?s)" + ".*".join(map(re.escape, phrases))
    try:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=pattern):
            yield
    finally:
        _jax.forget_failed_effects()
