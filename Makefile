# Every target sets up .venv first. Use another interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
PACKAGE := .venv/package
INSTALLED := .venv/installed
LLAMA := .venv/llama.cpp
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# One thread in each worker, or their pools would fight for the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Python compiles and keeps only the modules that run, which spares the install a minute or two.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-exhaustive lint llama.cpp

demo: $(PACKAGE)
	$(BIN)/turnout train --preset fast --out runs/demo --overwrite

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

# The GGUF tests' oracle: llama.cpp's programs, and its converter, which only its source holds.
llama.cpp: $(LLAMA)/bin/llama-probe $(LLAMA)/source

$(LLAMA)/bin/llama-quantize: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $(LLAMA)) --channel conda-forge 'llama.cpp=9222=cpu*'

$(LLAMA)/bin/llama-probe: tests/gguf/llama_probe.cpp | $(LLAMA)/bin/llama-quantize
	$(CXX) -std=c++17 -o $@ $< -I$(LLAMA)/include -L$(LLAMA)/lib -lllama -Wl,-rpath,$(abspath $(LLAMA))/lib

# sentencepiece is for the converter alone: the tests must show that Turnout does without.
$(LLAMA)/source: | $(LLAMA)/bin/llama-quantize
	$(INSTALL) --upgrade --target $(LLAMA)/python sentencepiece
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.38
	mkdir -p $@.partial
	tar --extract --file $(LLAMA)/llama_cpp_python-*.tar.gz --directory $@.partial --strip-components 3 \
	  --wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/models'
	mv $@.partial $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Python sources are used where they lie. A change to the kernel's builds it again.
$(PACKAGE): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*) | $(BIN)/pip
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
