PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run install test test-quick test-vllm gpu-check bubblewrap

run: .venv/.installed
	$(BIN)/python -m lever_grpo.train advantage=zscore grpo.lr=5e-5 collect.max_prompts=600

install: .venv/.installed

test: .venv/.installed-dev bubblewrap
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q lever_grpo benchmarks tests/support # for each process that tests start
	$(PYTEST)

test-quick: .venv/.installed-dev bubblewrap
	$(PYTEST) -m "not slow"

# make test-vllm VLLM_PYTHON=path/to/the/python/that/has/vllm
test-vllm: .venv/.installed-dev
	VLLM_PYTHON=$(or $(VLLM_PYTHON),$(abspath $(BIN)/python)) $(BIN)/pytest tests/engine/vllm

gpu-check: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check

# The sandbox's tests need it. On a system without apt, install it first.
bubblewrap:
	command -v bwrap || { $(SUDO) apt-get update -q; $(SUDO) apt-get install -qy bubblewrap; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.installed
