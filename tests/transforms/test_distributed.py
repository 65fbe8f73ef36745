"""Two processes harvest one sharded program."""

import pytest
from helpers import two_processes

WORKER = """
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
"""


@pytest.mark.slow
def test_reap_and_plant_across_processes():
    two_processes(WORKER)
