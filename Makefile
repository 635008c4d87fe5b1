PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTEST_FLAGS ?= -n auto --maxprocesses 8

.PHONY: demo test lint format install install-test clean

demo: install
	$(BIN)/python -m glassrt demo

test: install-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: install-test
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

format: install-test
	$(BIN)/python -m ruff check --fix-only .
	$(BIN)/python -m ruff format .

# A stamp holds the pyproject.toml and the folder that were installed. The environment is also
# asked for the package, because it may have been changed since.
define install
	@if ! $(BIN)/python -c '$(NEW_ENOUGH)' 2>/dev/null; then \
		$(PYTHON) -c '$(NEW_ENOUGH)' || \
			{ echo "GlassRT needs Python 3.11 or newer: add PYTHON=python3.11" >&2; exit 1; }; \
		rm -f $(BIN)/python $(BIN)/python3 && $(PYTHON) -m venv $(VENV); \
	fi
	@if ! { pwd; cat pyproject.toml; } | cmp -s - $(VENV)/.$@-stamp || \
		! $(BIN)/python -I -c 'import $(2)' 2>/dev/null; then \
		echo "Installing into $(VENV)"; \
		{ $(BIN)/python -c 'import pip' 2>/dev/null || $(BIN)/python -m ensurepip; } && \
		$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '$(1)' && \
		{ pwd; cat pyproject.toml; } > $(VENV)/.$@-stamp; \
	fi
endef

install:
	$(call install,.,glassrt.cli; import onnx)

install-test:
	$(call install,.[test],glassrt.cli; import onnx; import onnxruntime; import xdist)

clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
