PYTHON ?= python3
VENV ?= .venv

# With VENV=, nothing is installed, and the source tree runs on $(PYTHON)'s own packages.
RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON)) -m
INSTALLED := $(if $(VENV),$(VENV)/installed)
DEV_INSTALLED := $(if $(VENV),$(VENV)/dev-installed)

.PHONY: demo test lint bench gpu install

demo: install
	$(RUN) svcr demo

test: $(DEV_INSTALLED)
	GOMP_SPINCOUNT=3000 $(RUN) pytest --numprocesses 2

lint: $(DEV_INSTALLED)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: install
	$(RUN) benchmarks $(ARGS)

gpu: $(DEV_INSTALLED)
	$(RUN) pytest -k 'cuda or devices' --ignore tests/report
	$(RUN) benchmarks --device cuda $(ARGS)

install: $(INSTALLED)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install -e .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed
	$(RUN) pip install -e '.[dev]'
	touch $@
