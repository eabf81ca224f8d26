PYTHON ?= python3
# The torch that the project is tested with. To keep another, such as ROCm's, see docs/architecture.md.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks

demo: $(VENV)/.installed
	$(BIN)/kernelpick demo

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute notebooks/*.ipynb

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
