"""A framework costs nothing, and breaks nothing, until it is used."""

import subprocess
import sys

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


def test_no_framework_is_imported_and_an_unknown_release_is_a_warning():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
