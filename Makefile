# Each target sets up what it needs in .venv. It takes Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo yes)
# More requirements for `make test` and `make lint`. With no GPU, they take the torch that CI has.
PACKAGES ?= $(if $(HAS_GPU),,torch==2.13.0)
PYTEST_FLAGS ?= -n 2 --dist worksteal

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test lint clean

run: $(VENV)/.run
	$(BIN)/teenyc compile examples/matmul.rs $(if $(HAS_GPU),,--arch sm_90 --arch cpu) -o build
	$(BIN)/python examples/matmul.py build

# The workers fill the cores, and the idle threads of torch and NumPy would spin.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

# mypy and import-linter see the package only in a strict editable install, which misses files added later.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -f $(VENV)/.run $(VENV)/.dev
	$(INSTALL) --no-deps --no-build-isolation -e . --config-settings editable_mode=strict
	$(BIN)/mypy -p teenyc
	$(BIN)/lint-imports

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

$(VENV)/.dev: pyproject.toml Makefile | $(BIN)/pip
	@echo "Installing teenyc, Triton, torch and the test tools in $(VENV)"
	$(INSTALL) -e '.[dev,torch]' $(PACKAGES)
	@touch $@ $(VENV)/.run
