PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint $(CURDIR)/constraints.txt

.PHONY: run test lint wheel-check bench gpu-check

run: .venv/installed
	$(BIN)/litgen generate_sequentially $(MODEL) --devices $$($(BIN)/python -c \
		"import torch; print('cuda:0,cuda:0' if torch.cuda.device_count() == 1 else 2)")

test: .venv/installed-dev lint
	$(BIN)/pytest -q

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The wheel, with no extras, in a clean environment, from outside the checkout.
wheel-check: .venv/installed-dev
	set -e; work=$$(mktemp -d); trap 'rm -rf $$work' EXIT; \
	$(BIN)/python -m build --outdir $$work >/dev/null; \
	cd $$work; $(PYTHON) -m venv env; env/bin/python $(INSTALL) ./*.whl; \
	env/bin/litgen generate_sequentially $(MODEL) --devices cpu,cpu --temperature 0 \
		--prompt "What is the capital of France?" | grep Paris

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

# Installs nothing, so that it works offline. It takes .venv's Python if there is one, else $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python $(INSTALL) --editable '.[dev,s3,serve,tensorizer,transformers]'
	touch $@
