# Each target sets up what it needs in .venv. It takes Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# More requirements for `make test` and `make lint`, such as torch, whose tests are skipped without it.
PACKAGES ?=
PYTEST_FLAGS ?= -n 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# torch is large, so it is installed only where a GPU can use it.
TORCH := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo torch)
comma := ,

.PHONY: run test lint clean

run: $(VENV)/.run
	$(BIN)/teenyc compile examples/matmul.rs -o build
	$(BIN)/python examples/matmul.py build

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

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

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	@echo "Installing teenyc and Triton in $(VENV)"
	$(INSTALL) -e '.$(if $(TORCH),[torch])'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	@echo "Installing teenyc, Triton and the test tools in $(VENV)"
	$(INSTALL) -e '.[dev$(if $(TORCH),$(comma)torch)]' $(PACKAGES)
	@touch $@ $(VENV)/.run
