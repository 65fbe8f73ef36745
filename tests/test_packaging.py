"""The package installs from a wheel and from a git URL, and runs outside the checkout."""

import pathlib
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[1]
PROGRAM = """
import importlib.metadata, pathlib, sys
import jaxharvest as jh

assert pathlib.Path(jh.__file__).parent == pathlib.Path.cwd() / "jaxharvest"
assert pathlib.Path("jaxharvest/py.typed").exists()
needs = [r for r in importlib.metadata.requires("jaxharvest") if "extra ==" not in r]
assert needs == ["jax>=0.10.2", "jaxlib>=0.10.2", "numpy"], needs
assert jh.reap(lambda x: jh.sow(x + 1, "y"))(1) == {"y": 2}
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_install(how, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    if how == "wheel":  # By way of a source distribution.
        run(sys.executable, "-m", "build", cwd=source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        run("git", *identity, "commit", "--no-gpg-sign", "-m", "All", cwd=source)
        requirement = f"git+{source.as_uri()}"
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--target", target)
    run(*pip, requirement, cwd=tmp_path)
    run(sys.executable, "-c", PROGRAM, cwd=target)
