"""Set-up for the tests and for the examples in docstrings."""

import os

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from jax._src import tree_util

import jaxharvest as jh

# The tests need 4 devices. Set JAX_PLATFORMS or a device count in XLA_FLAGS to use others.
if "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
    jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
os.environ["KERAS_BACKEND"] = "jax"


class _PytreeClasses:
    def __contains__(self, kind):
        return jax.tree_util.is_tree_node(kind)


# JAX 0.12.2 dropped this private name, without which NNX up to Flax 0.12.12 does not import.
vars(tree_util).setdefault("_registry", _PytreeClasses())


# Importing distrax warns of deprecated JAX. The adapters' examples are all in interop.py.
collect_ignore = ["jaxharvest/_interop"]


def pytest_itemcollected(item):
    if item.path.name == "interop.py":
        item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning"))


@pytest.fixture(scope="module")
def quick_compiles():
    """For modules that compile hundreds of programs and look only at their results."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jh=jh, state=jh.state)
