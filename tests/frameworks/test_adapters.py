"""A framework costs nothing, and breaks nothing, until it is used."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, types, warnings
import jax, jaxharvest as jh

f = jh.reap(jh.tap(jh.add_scopes(jax.named_call(lambda x: x + 1, name="s"))))
assert f(1.0) == {"s": 2}
assert not {"flax", "keras", "haiku", "equinox", "ninjax"} & sys.modules.keys()

sys.modules["keras"] = types.ModuleType("keras")  # A release without what the adapter needs.
with warnings.catch_warnings(record=True) as caught:
    assert f(1.0) == f(1.0) == {"s": 2}
assert ["does not know this release of keras" in str(w.message) for w in caught] == [True]
"""


OLD_RELEASE = """
import cProfile, sys, warnings
import jax, jaxharvest as jh

sys.path.insert(0, sys.argv[1])
import keras

warnings.simplefilter("ignore")
assert jh.reap(lambda x: jh.sow(x, "x"))(1.0) == {"x": 1}
layer = jax.named_call(lambda x: keras.layer(jh.sow(x, "x")), name="s")
with cProfile.Profile():
    for harvest in (jh.reap(layer), jh.reap(jh.tap(layer)), jh.reap_grads(layer), jh.sites(layer)):
        try:
            harvest(1.0)
        except jh.HarvestError as error:
            assert "keras: it is 3.6.0, and the oldest that works is" in str(error), error
        else:
            raise AssertionError(harvest)
assert sys.getprofile() is None
"""

OLD_JAX = """
import jax
jax.__version__, jax.__version_info__ = "0.9.0", (0, 9, 0)
del jax.make_user_context
import jaxharvest
"""


@pytest.mark.slow
def test_a_harvest_that_runs_an_unknown_release_is_refused(tmp_path):
    (tmp_path / "keras").mkdir()
    (tmp_path / "keras/__init__.py").write_text("__version__ = '3.6.0'\nlayer = lambda x: 2 * x")
    subprocess.run([sys.executable, "-c", OLD_RELEASE, tmp_path], check=True, timeout=120)


def test_an_old_jax_is_refused_at_import():
    run = subprocess.run([sys.executable, "-c", OLD_JAX], capture_output=True, timeout=120)
    assert b"ImportError: jaxharvest needs JAX 0.10.2 or later, but 0.9.0 is" in run.stderr


@pytest.mark.slow
def test_no_framework_is_imported_and_an_unknown_release_is_a_warning():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
