PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTEST_FLAGS ?= -n auto --maxprocesses 8

# The oldest Triton that pyproject.toml allows. A fresh environment has the newest.
OLDEST_TRITON := $(shell sed -n 's/.*"triton>=\([0-9.]*\).*/\1/p' pyproject.toml)
SIDE_FOLDER := $(VENV)/triton-$(OLDEST_TRITON)
IS_OLDEST := import triton; assert triton.__version__.startswith("$(OLDEST_TRITON).")
# Every template in the interpreter, one of each kind through the compiler, and a plugin in both.
TRITON_TESTS := tests/compiler/templates/test_templates.py \
	tests/compiler/test_triton_versions.py tests/plugins/test_examples.py \
	-m 'not thorough and not gpu' -k 'test_triton_versions \
	or (emulator and (fp16-False or bf16 or tma and False or snake)) \
	or (no_gpu and snake) \
	or (sm_90 and (matmul-deep or conv-strided or filled-mask or norm or scan or gather))'

NATIVE_LINT := $(VENV)/native-lint

CUDA_12 := $(VENV)/cuda-12
IS_THE_WHEEL_WITH_12 := import glassrt, os; from cuda.bindings import driver; \
	assert driver.CUDA_VERSION // 1000 == 12 and glassrt.__file__.startswith(os.getcwd())
CUDA_12_TESTS := tests/runtime/test_mock_gpu.py tests/runtime/test_cuda_threads.py \
	tests/runtime/test_cuda_lifetimes.py tests/runtime/test_dlpack.py \
	tests/compiler/test_cuda_12.py tests/compiler/test_hardware.py \
	-m 'not thorough and not gpu' -k 'not test_hardware or driver'

# PyPI's PyTorch for Linux is a CUDA build of several gigabytes. Only the CPU build has "+cpu".
TORCH := torch==2.13.0$(if $(filter Linux,$(shell uname)),+cpu)
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-oldest-triton test-cuda-12 lint lint-native format clean
.PHONY: install install-test install-torch install-native-tools

demo: install
	$(BIN)/python -m glassrt demo

test: install-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

test-oldest-triton: install-test
	test -d $(SIDE_FOLDER) || $(BIN)/python -m pip install --quiet --disable-pip-version-check \
		--no-deps --target $(SIDE_FOLDER) 'triton==$(OLDEST_TRITON).*'
	export PYTHONPATH="$$(cd $(SIDE_FOLDER) && pwd)" OPENBLAS_NUM_THREADS=1 && \
		$(BIN)/python -c '$(IS_OLDEST)' && $(BIN)/python -m pytest $(TRITON_TESTS)

# The wheel, beside cuda-bindings 12. The tests are copied, so that they cannot import the checkout.
test-cuda-12: install-test
	rm -rf $(CUDA_12) && mkdir -p $(CUDA_12)/sources
	cp -R glassrt native pyproject.toml setup.py README.md LICENSE $(CUDA_12)/sources
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation \
		--wheel-dir $(CUDA_12)/sources $(CUDA_12)/sources
	$(PIP_INSTALL) --no-deps --target $(CUDA_12) $(CUDA_12)/sources/*.whl 'cuda-bindings==12.*'
	PYTHONPATH=$(CUDA_12) $(PIP_INSTALL) --dry-run --no-index \
		$(CUDA_12)/sources/*.whl 'cuda-bindings==12.*'
	cp -R tests zoo pyproject.toml $(CUDA_12)
	python="$$(cd $(BIN) && pwd)/python" && cd $(CUDA_12) && \
		export PYTHONPATH="$$PWD" OPENBLAS_NUM_THREADS=1 && \
		"$$python" -c '$(IS_THE_WHEEL_WITH_12)' && "$$python" -m pytest $(CUDA_12_TESTS)

lint: install-test lint-native
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache

# Each library is one translation unit, which CMake writes.
lint-native: install-test install-native-tools
	cmake -S native -B $(NATIVE_LINT) -DPython3_EXECUTABLE=$(abspath $(BIN))/python > /dev/null
	clang-tidy --quiet -p $(NATIVE_LINT) --config-file native/.clang-tidy \
		$(NATIVE_LINT)/CMakeFiles/glassrt*.dir/Unity/*.cxx \
		$(NATIVE_LINT)/nvinfer/CMakeFiles/nvinfer.dir/Unity/*.cxx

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

# A PyTorch that is already there stays. The tests that need one are skipped without it.
install-torch: install-test
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(PIP_INSTALL) '$(TORCH)' 2>/dev/null || \
		$(PIP_INSTALL) --index-url https://download.pytorch.org/whl/cpu '$(TORCH)'
	$(PIP_INSTALL) onnxscript

# With Debian's names. On another system, install them yourself.
install-native-tools:
	@for tool in g++ cmake clang-tidy; do \
		command -v $$tool > /dev/null || \
			{ apt-get update -qq && apt-get install -qq --no-install-recommends $$tool; } > /dev/null || \
			{ echo "Checking the C++ needs $$tool, which could not be installed" >&2; exit 1; }; \
	done

clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
