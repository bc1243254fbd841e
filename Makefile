# Every target sets up .venv first. Use another interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# One thread in each worker, or their pools would fight for the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Every process that the tests start would compile its sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-exhaustive lint

demo: $(INSTALLED)
	$(BIN)/turnout train --out runs/demo --overwrite

test: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m 'slow and not exhaustive'

test-exhaustive: $(INSTALLED)
	$(PYTEST) -m exhaustive

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python sources are used where they lie. A change to the kernel's builds it again.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
