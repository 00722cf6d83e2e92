# Each target sets up what it needs in .venv. It takes Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo yes)
# More requirements for `make test` and `make lint`. With no GPU, they take the torch that CI has.
PACKAGES ?= $(if $(HAS_GPU),,torch==2.13.0)
PYTEST_FLAGS ?= -n 2 --dist worksteal

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The workers fill the cores, and the idle threads of torch and NumPy would spin.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest

.PHONY: run test test-all lint clean

run: $(VENV)/.run
	$(BIN)/teenyc compile examples/matmul.rs $(if $(HAS_GPU),,--arch sm_90 --arch cpu) -o build
	$(BIN)/python examples/matmul.py build

test: $(VENV)/.dev
	$(PYTEST) -m 'gpu or not slow' $(PYTEST_FLAGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(PYTEST_FLAGS)

# mypy and import-linter see the package only as it is laid out once installed.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint/teenyc && mkdir -p build/lint && cp -Rp api build/lint/teenyc && cp pyproject.toml build/lint
	cp -Rp ir frontend passes backend executor runtime tools nn build/lint/teenyc
	cd build/lint && $(abspath $(BIN))/mypy -p teenyc && PYTHONPATH=. $(abspath $(BIN))/lint-imports

clean:
	rm -rf $(VENV) build teenyc.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "teenyc needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# torch is large, so the example gets it only where a GPU can use it.
$(VENV)/.run: pyproject.toml | $(BIN)/pip
	@echo "Installing teenyc and Triton in $(VENV)"
	$(INSTALL) -e '.$(if $(HAS_GPU),[torch])'
	@touch $@

# Most of these packages' files are never imported, so each is compiled only if it is.
$(VENV)/.dev: pyproject.toml Makefile | $(BIN)/pip
	@echo "Installing teenyc, Triton, torch and the test tools in $(VENV)"
	$(INSTALL) --no-compile -e '.[dev,torch]' $(PACKAGES)
	@touch $@ $(VENV)/.run
