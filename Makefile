# Every target sets up .venv first. Use another interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
PACKAGE := .venv/package
INSTALLED := .venv/installed
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# One thread in each worker, or their pools would fight for the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Python compiles and keeps only the modules that run, which spares the install a minute or two.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-exhaustive lint

demo: $(PACKAGE)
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
$(PACKAGE): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

# The extras are named apart, because pip would build the kernel again for '.[dev]'.
$(INSTALLED): $(PACKAGE)
	$(BIN)/python -c "$$LIST_EXTRAS" > .venv/extras.txt
	$(INSTALL) --requirement .venv/extras.txt
	touch $@

export LIST_EXTRAS := import tomllib; \
	extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies'].values(); \
	print(*(name for names in extras for name in names if not name.startswith('turnout')), sep='\n')
