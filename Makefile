PYTHON ?= python3
BIN := .venv/bin
ASSETS := wsi_features/pages/assets
# One more than two cores, since many tests wait for a worker or a signal.
PARALLEL := --numprocesses 3 --dist loadgroup

.PHONY: demo test test-all test-quick test-oldest lint benchmark

demo: .venv/installed
	$(BIN)/wsi-features demo

test: .venv/installed
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow"

# Also the costly variants: Firefox, Snakemake, SigLIP, and further cases of Ray, lost hosts and memory.
test-all: .venv/installed
	$(BIN)/python -m pytest $(PARALLEL)

# Lists, pixels, tissue, storage, the engine and the rules for what is done: no download, browser or cluster.
test-quick: .venv/installed
	$(BIN)/python -m pytest $(PARALLEL) tests/slides tests/store tests/engine/test_loop.py tests/engine/test_prefetch.py \
		tests/extraction/test_status.py tests/tables/test_table.py tests/features/test_dataset.py

# With every dependency at the lowest version that setup.cfg allows.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^ *\([a-z0-9_-]*\)>=/\1==/p' setup.cfg > .venv-oldest/bounds.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/bounds.txt --editable ".[dev]"
	.venv-oldest/bin/python -m pytest $(PARALLEL)

lint: .venv/installed node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx prettier --check $(ASSETS)/*/*.js $(ASSETS)/common.js $(ASSETS)/results.js $(ASSETS)/*.css $(ASSETS)/*/*.css
	@# A page's scripts share their names, so they are linted together.
	cat $(ASSETS)/common.js $(ASSETS)/report/*.js | npx eslint --stdin
	cat $(ASSETS)/common.js $(ASSETS)/viewer/*.js | npx eslint --stdin
	cat $(ASSETS)/common.js $(ASSETS)/results.js | npx eslint --stdin

node_modules: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	touch $@

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: setup.cfg setup.py wsi_features/slides/readers/decoding/_interpolation.c
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	@# A plain install gets the newest pandas, so the tests must too, though lifelines and anndata ask for an older one.
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --no-warn-conflicts pandas
	@# pip would compile on one core. Some packages ship files that are not valid Python, and nothing imports those.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@
