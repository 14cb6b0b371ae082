PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint $(CURDIR)/constraints.txt

.PHONY: run test quick lint resolve-check install-check bench gpu-check

run: .venv/installed
	$(BIN)/litgen generate_sequentially $(MODEL) --devices $$($(BIN)/python -c \
		"import torch; print('cuda:0,cuda:0' if torch.cuda.device_count() == 1 else 2)")

test: .venv/installed-dev lint
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

# The fastest tests of each package: no worker processes, Triton interpreter, downloads or servers.
quick: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal @tests/quick.txt

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

resolve-check:
	PYTHON=$(PYTHON) .ci/resolve-check

install-check: .venv/installed-dev
	PYTHON=$(PYTHON) .ci/install-check

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

# Installs nothing, so that it works offline. It takes .venv's Python if there is one, else $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable .
	touch $@

# The tests only read trl's chat templates, so its dependencies are left out.
.venv/installed-dev: .venv/installed
	$(BIN)/python $(INSTALL) --editable '.[dev,s3,serve,tensorizer,transformers]'
	$(BIN)/python $(INSTALL) --no-deps trl
	touch $@
