PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint benchmark

demo: .venv/installed
	$(BIN)/wsi-features demo

test: .venv/installed
	$(BIN)/python -m pytest

# With every dependency at the lowest version that setup.cfg allows.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^ *\([a-z0-9_-]*\)>=/\1==/p' setup.cfg > .venv-oldest/bounds.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/bounds.txt --editable ".[dev]"
	.venv-oldest/bin/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: setup.cfg
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
