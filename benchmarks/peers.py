"""Patching and reading a language model, against TransformerLens and nnsight, on the CPU.

Run with `make peers`, which installs them in an environment of their own. Downloads the models.
Each tool does each job in a new process, and the processes take turns. Their first results must
agree before anything else is timed. The activations that are patched in are read beforehand.
Memory is the process's peak during the calls, with its libraries and weights. The machine must be
quiet: PyTorch's threads wait by spinning, so other work slows the peers more than it slows us.
"""

import contextlib
import itertools
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import huggingface_hub
import numpy as np
import tokenizers
from absl import app, flags, logging
from peer_tools.models import MODELS
from timing import ROUNDS, Row, report

_WORKER = pathlib.Path(__file__).with_name("peer_tools") / "worker.py"
_OURS, _PEERS, _EXPERT = "ours", ("TransformerLens", "nnsight"), "nnsight, by an expert"
_TOOLS = {
    _OURS: "with_jaxharvest:Jaxharvest",
    "TransformerLens": "with_transformer_lens:TransformerLens",
    "nnsight": "with_nnsight:NNsight",
    _EXPERT: "with_nnsight:Expert",
}
_PROMPTS = [
    ("When John and Mary went to the shops,{} gave the bag to", " John", " Mary"),
    ("When Tom and James went to the park,{} gave the ball to", " James", " Tom"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Sid", " Dan"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]


def prompts(encode):
    """The donors have the other name as their subject, and so the other answer."""
    tokens, donors, answers = [], [], []
    for text, subject, other in _PROMPTS:
        tokens.append(encode(f"<|endoftext|>{text.format(subject)}"))
        donors.append(encode(f"<|endoftext|>{text.format(other)}"))
        answers.append(encode(other + subject))
    return dict(tokens=tokens, donors=donors, answers=answers)


def one_prompt(encode):
    return {name: rows[:1] for name, rows in prompts(encode).items()}


def random_tokens(_):
    return dict(tokens=np.random.default_rng(0).integers(40_000, size=(8, 64)))


class Job(NamedTuple):
    title: str
    inputs: Callable
    rounds: int  # Unless `--rounds` is given.
    limit: float  # On our warm time over the faster peer's.
    first_limit: float | None = None
    has_expert: bool = False
    peers: tuple[str, ...] = _PEERS


JOBS = {
    "patch_heads": Job("patch each head", prompts, 2, 0.333, first_limit=1, has_expert=True),
    "patch_residuals": Job("patch each layer and position", prompts, 1, 0.333, has_expert=True),
    "read_layer": Job("read layer 3", lambda encode: dict(random_tokens(encode), layer=3), 11, 1),
    "read_layers": Job("read every layer", random_tokens, 7, 1),
    "score_edges": Job("score every edge", one_prompt, 1, 1, peers=("TransformerLens",)),
}
# The jobs of each model. SmolLM2 is unedited, and comes through `from_torch`.
PLANS = {
    "gpt2": JOBS,
    "smollm2": {
        "patch_heads": JOBS["patch_heads"]._replace(rounds=1, limit=0.5, first_limit=None),
        "read_layers": JOBS["read_layers"],
    },
}

_PYTHON = flags.DEFINE_string("python", ".venv-peers/bin/python", "One that has the peers.")
_MODELS = flags.DEFINE_multi_enum("model", list(PLANS), list(PLANS), "Repeat it for several.")
_JOBS = flags.DEFINE_multi_enum("job", list(JOBS), list(JOBS), "Repeat it for several jobs.")


class Worker:
    """One tool's process for one job. `seconds` begins with the first call."""

    def __init__(self, tool, model, job, inputs, stack):
        self.tool, self.seconds, self.memory = tool, [], 0.0
        self._result, self._log = (inputs.with_name(tool + end) for end in (".npy", ".log"))
        python = sys.executable if tool == _OURS else _PYTHON.value
        command = [python, _WORKER, _TOOLS[tool], model, job, inputs, self._result]
        with self._log.open("w") as log:
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
            self._process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(self._process.kill)

    def reply(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self.tool} stopped:\n{self._log.read_text()[-4000:]}")
        return line.strip()

    def run(self):
        print(file=self._process.stdin, flush=True)
        seconds, self.memory = map(float, self.reply().split())
        self.seconds.append(seconds)

    def first_result(self):
        return np.load(self._result)


def check_agreement(results):
    """Raises unless the tools differ by far less than the elements of one result do.

    An element beyond that spread is judged by its own size. Some of SmolLM2's are 270 times the
    spread, and PyTorch itself moves one of them by 0.5 with the size of the batch.
    """
    ours = results[_OURS]
    allowed = 2e-3 * np.maximum(ours.std(), abs(ours))
    for tool, theirs in results.items():
        if theirs.shape != ours.shape or not (abs(theirs - ours) < allowed).all():
            raise RuntimeError(f"{tool} gives\n{theirs}\nbut ours gives\n{ours}")


def _encoder(model):
    path = huggingface_hub.hf_hub_download(MODELS[model].checkpoint, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda text: tokenizer.encode(text).ids


def measure(model, name):
    job, encode = PLANS[model][name], _encoder(model)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        np.savez(inputs := pathlib.Path(folder, "inputs.npz"), **job.inputs(encode))
        tools = [_OURS, *job.peers, *[_EXPERT] * job.has_expert]
        workers = [Worker(tool, model, name, inputs, stack) for tool in tools]
        versions = [worker.reply() for worker in workers]  # None is timed while another loads.
        logging.info("%s: %s", job.title, ", ".join(dict.fromkeys(versions)))
        for worker in workers:
            worker.run()
        check_agreement({worker.tool: worker.first_result() for worker in workers})
        for i in range(ROUNDS.value if ROUNDS.present else job.rounds):
            for worker in workers[:: (-1) ** i]:
                worker.run()
    return {worker.tool: worker for worker in workers}


def comparisons(job, seconds):
    """A ratio is the median over the rounds, against the peer with the lower median time."""

    def row(case, calls, rivals, limit=None):
        ours = np.array(seconds[_OURS][calls])
        theirs = min((seconds[tool][calls] for tool in rivals), key=np.median)
        times = (np.median(x) for x in (ours, theirs, ours / theirs))
        return Row(f"{job.title}: {case}", *times, "s", limit)

    yield row("warm", np.s_[1:], job.peers, job.limit)
    yield row("first call", np.s_[:1], job.peers, job.first_limit)
    if job.has_expert:
        yield row("warm, against the expert", np.s_[1:], [_EXPERT])


def _cell(worker):
    first, *warm = worker.seconds
    return f"{np.median(warm):.3g} s ({first:.3g} s), {worker.memory:.0f} MiB"


def main(_):
    print("Warm time (first call), and peak memory\n")
    print(f"| job | {' | '.join(_TOOLS)} |\n|---|{'--:|' * len(_TOOLS)}", flush=True)
    rows = []
    for model, name in itertools.product(_MODELS.value, _JOBS.value):
        if job := PLANS[model].get(name):
            job, workers = job._replace(title=f"{model}, {job.title}"), measure(model, name)
            cells = (_cell(workers[tool]) if tool in workers else "" for tool in _TOOLS)
            print(f"| {job.title} | {' | '.join(cells)} |", flush=True)
            rows += comparisons(job, {tool: w.seconds for tool, w in workers.items()})
    print()
    return report(rows, sides=("ours", "faster peer"))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for the versions.
    app.run(main)
