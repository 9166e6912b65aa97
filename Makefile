# Each target creates the environment if it is missing. VENV=path uses another one.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PIP = $(VENV)/bin/python -m pip install --quiet
PYTEST = $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all lint docs env

demo: $(VENV)/.installed
	$(VENV)/bin/megatron-ext demo

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow and not cluster" $(PYTEST_ARGS)

test-all: $(VENV)/.installed-test
	$(PYTEST) $(PYTEST_ARGS)

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed-docs
	$(VENV)/bin/mkdocs build --strict

env: $(VENV)/.installed-test

$(VENV)/.installed: pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	$(PIP) "$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(PIP) "$(TORCH)" --editable ".[$*]"
	touch $@
