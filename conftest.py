"""Set-up for the tests and for the examples in docstrings."""

import jax
import jax.extend
import jax.numpy as jnp
import pytest

import jaxharvest as jh

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", "cpu")


@pytest.fixture(scope="module")
def quick_compiles():
    """For modules that compile hundreds of programs and look only at their results."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jh=jh)
