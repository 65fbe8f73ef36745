"""Set-up for the tests and for the examples in docstrings."""

import collections
import importlib.util
import os
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxharvest as jh

# The tests need 4 devices. Set JAX_PLATFORMS or a device count in XLA_FLAGS to use others.
if "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
    jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
os.environ["KERAS_BACKEND"] = "jax"

# Most of the time goes to compiling. Workers share their programs, and so do later runs.
jax.config.update(
    "jax_compilation_cache_dir", os.path.join(os.path.dirname(__file__), ".jax_cache")
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)

# These hold no examples. Importing distrax warns of deprecated JAX, and NNX may not import at all.
collect_ignore = ["jaxharvest/_interop", "jaxharvest/_frameworks/nnx.py", "jaxharvest/_torch"]
# `make test-torch` has an environment of its own. It names the folder, and so fails without torch.
if not importlib.util.find_spec("torchax"):
    collect_ignore.append("tests/pytorch")


def pytest_itemcollected(item):
    if item.path.name == "interop.py":
        item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning"))
    if item.name == "jaxharvest.interop.from_torch":
        item.add_marker(pytest.mark.skip("tests/pytorch/test_manual.py runs it, with PyTorch."))


@pytest.hookimpl(tryfirst=True)  # Before `-m` picks the tests.
def pytest_collection_modifyitems(items):
    """Of a test marked `sample(n)`, all but n cases are slow, if they are not already.

    The n are compiled as users' programs are. The others save time without XLA's optimisations,
    and two thirds of those are `extra`.
    """
    cases = collections.defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sample"):
            is_slow = bool(item.get_closest_marker("slow"))
            cases[item.path, item.originalname, is_slow, *mark.args].append(item)
    for (*_, count), alike in cases.items():
        others = sorted(alike, key=lambda item: zlib.crc32(item.name.encode()))[count:]
        for i, item in enumerate(others):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.unoptimised)
            if i > len(others) // 3:
                item.add_marker(pytest.mark.extra)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a machine with one GPU, skips a test for which JAX cannot make a mesh or a `pmap`."""
    try:
        return (yield)
    except ValueError as error:
        if jax.device_count() < 4 and re.search("Number of devices|axis to squeeze", str(error)):
            pytest.skip("It needs more devices.")
        raise


@pytest.fixture(autouse=True)
def _optimisations(request):
    off = bool(request.node.get_closest_marker("unoptimised"))
    jax.config.update("jax_disable_most_optimizations", off)


@pytest.fixture(autouse=True)
def _fresh_arrays(request):
    """JAX remembers the type that it first gave a NumPy array, and some tests use 64 bits."""
    names = vars(request.module) if isinstance(request.node, pytest.Function) else {}
    wide = (name for name, x in names.items() if type(x) is np.ndarray and x.itemsize >= 8)
    names.update({name: names[name].copy() for name in wide})


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Thousands of loaded programs would use up the memory maps of the process."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jh=jh, state=jh.state)
