PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
CHECK_VERSION := import sys; (3, 11) <= sys.version_info < (3, 14) or \
	sys.exit("fraudflow needs Python 3.11 to 3.13: run, for example, make PYTHON=python3.13")

.PHONY: install demo test test-unit lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || { $(PYTHON) -c '$(CHECK_VERSION)' && $(PYTHON) -m venv .venv; }
	@echo "Installing into .venv: about $(if $(CPU_ONLY),1.5,4) GB to download on Linux.$(if $(CPU_ONLY),, Without a GPU, CPU_ONLY=1 saves the 2.5 GB of CUDA.)"
	$(if $(CPU_ONLY),$(PIP_INSTALL) --no-deps torch --index-url $(TORCH_CPU_INDEX))
	$(PIP_INSTALL) --editable '.[test]'
	touch $@

demo: install
	$(BIN)/fraudflow up --demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --durations 10

test-unit: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not integration'
