PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

WEED := .tools/bin/weed

.PHONY: install quickstart local-cluster test test-fast test-cluster lint

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

quickstart: install
	$(BIN)/raygpt run quickstart --out runs/quickstart

local-cluster: install
	$(BIN)/python cluster/local.py

# The page's tests need chromium on PATH, and the sandbox's need bwrap.
# Ray starts its processes one after another, which leaves a core for a second file of tests.
# Idle OpenMP threads must then sleep, or they would spin on the other file's core.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m "not cluster" --numprocesses 2 --dist loadfile

test-fast: install
	$(BIN)/pytest -m "not slow and not cluster"

# Needs Linux, root and iproute2, to make network namespaces. CASES picks some by name.
test-cluster: install $(WEED)
	$(BIN)/pytest tests/cluster -k "$(CASES)"

$(WEED):
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
