# Each target makes a virtual environment and installs what it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The environment with PyTorch. `make test-all TORCH=` leaves its tests out.
TORCH ?= .venv-torch

.PHONY: demo flow nuts induction sae llama steer gradcam iterates world reversible test test-torch test-all lint docs survey bench peers fuzz
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples
	$(BIN)/python examples/demo.py

flow: $(VENV)/.has-examples
	$(BIN)/python examples/realnvp.py

nuts: $(VENV)/.has-flows
	$(BIN)/python examples/nuts.py

induction: $(VENV)/.has-gpt2
	$(BIN)/python examples/induction_heads.py

sae: $(VENV)/.has-gpt2
	$(BIN)/python examples/sparse_autoencoder.py

llama: $(TORCH)/.has-torch
	$(TORCH)/bin/python examples/llama_heads.py

steer: $(TORCH)/.has-torch
	$(TORCH)/bin/python examples/steering.py

gradcam: $(VENV)/.has-models
	$(BIN)/python examples/grad_cam.py

iterates: $(VENV)/.has-models
	$(BIN)/python examples/solver_iterates.py

world: $(VENV)/.has-models
	$(BIN)/python examples/world_model.py

reversible: $(VENV)/.has-examples
	$(BIN)/python examples/reversible_transformer.py

PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 4

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.has-test $(if $(TORCH),test-torch)
	$(PYTEST) $(ARGS)

# The PyTorch models need transformers 5, and so an environment of their own.
test-torch: $(TORCH)/.has-torch
	$(TORCH)/bin/python -m pytest -q -n auto --maxprocesses 4 tests/pytorch $(ARGS)

# torch comes first, or the other packages would choose its version.
$(TORCH)/.has-torch: setup.cfg
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/python -m pip install --quiet torch==2.13.0
	$(TORCH)/bin/python -m pip install --quiet --editable ".[test-torch]"
	touch $@

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds site/index.html, and fails on a broken link or anchor.
docs: $(VENV)/.has-docs
	$(BIN)/python -m mkdocs build

survey: $(VENV)/.has-flows
	$(BIN)/python benchmarks/survey.py

# Runs them all, and then fails if any missed a limit.
BENCHMARKS ?= harvest scale experts flows loops tapping sweeps experiments threaded stopping summaries \
  edges monitoring reversible autoregressive splines densities
bench: $(VENV)/.has-benchmarks
	status=0; for name in $(BENCHMARKS); do \
	  PYTHONPATH=examples $(BIN)/python benchmarks/$$name.py || status=1; echo; \
	done; exit $$status

# The peers pin their own versions, and so have an environment of their own.
PEERS ?= .venv-peers
peers: $(TORCH)/.has-torch $(PEERS)/.has-peers
	PYTHONPATH=examples $(TORCH)/bin/python benchmarks/peers.py --python $(PEERS)/bin/python $(ARGS)

# torch comes first, or the tools would choose its version.
$(PEERS)/.has-peers: benchmarks/peer_tools/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet torch==2.13.0
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

fuzz: $(VENV)/.has-test
	cd tests && $(abspath $(BIN))/python -m generated $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
