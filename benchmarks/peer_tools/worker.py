"""Runs one job with one tool, once for each line of input, and prints its seconds and peak MiB.

    python worker.py MODULE:CLASS MODEL JOB INPUTS.npz RESULT.npy

A tool is a class that loads a model. Each job is a method, which takes the inputs as the tool's
own `array`s, and returns the function to time.
"""

import contextlib
import pathlib
import pkgutil
import sys
import time

import numpy as np
from models import MODELS

_PROCESS = pathlib.Path("/proc/self")


def peak_memory():
    return int((_PROCESS / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def serve(replies, tool, model, job, inputs, result):
    tool = pkgutil.resolve_name(tool)(MODELS[model])
    run = getattr(tool, job)(**{name: tool.array(x) for name, x in np.load(inputs).items()})
    (_PROCESS / "clear_refs").write_text("5")  # Linux forgets the peak of loading the weights.
    print(tool.version, file=replies, flush=True)
    for call, _ in enumerate(sys.stdin):
        start = time.perf_counter()
        out = run()
        seconds, memory = time.perf_counter() - start, peak_memory()
        if not call:
            np.save(result, np.asarray(out))
        del out
        print(seconds, memory, file=replies, flush=True)


if __name__ == "__main__":
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        serve(replies, *sys.argv[1:])
