"""Two processes, joined on the loopback address, harvest one sharded program."""

import socket
import subprocess
import sys

WORKER = """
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
mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
whole = np.arange(4.0, dtype=np.float32)
x = jax.make_array_from_callback((4,), NamedSharding(mesh, P("d")), lambda i: whole[i])

def layer(h, _):
    h = jh.sow(h, "local", mode="append")
    return h + jh.sow(jax.lax.psum(h, "d"), "total", mode="clobber"), None

f = jax.shard_map(
    lambda x: jax.lax.scan(layer, x, length=2)[0], mesh=mesh, in_specs=P("d"), out_specs=P("d")
)
plants = {"local": jh.at[3, 0].set(7.0)}  # On the second process.
results = [jax.jit(jh.harvest(f))(plants, x), jh.harvest(jax.jit(f))(plants, x)]
first = np.array([0.0, 1.0, 2.0, 7.0])
second = first + first.sum()
total = np.full((4, 1), second.sum())
want = (second + second.sum(), np.stack([first, second], 1)[..., None], total)
for out, reaps in results:
    for got, expected in zip((out, reaps["local"], reaps["total"]), want):
        assert not got.is_fully_addressable and len(got.addressable_shards) == 2
        for shard in got.addressable_shards:
            assert shard.data.shape[0] == 1
            np.testing.assert_allclose(shard.data, expected[shard.index])
jax.distributed.shutdown()
print("done", rank)
"""


def test_reap_and_plant_across_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(rank)], **pipes)
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for rank, output in enumerate(outputs):
        assert f"done {rank}" in output, output
