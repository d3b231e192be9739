# The first of these that runs and is supported. onnxruntime has no build for Python 3.15.
CANDIDATES := python$(file < .python-version) python3.13 python3.12 python3
IS_SUPPORTED := import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15))
PYTHON ?= $(shell for name in $(CANDIDATES); do \
	$$name -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
# Builds run in child processes, each of which would otherwise compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/fftconvert convert models/log_mel.onnx -o build/log_mel.onnx --engine build/log_mel.engine

test: .venv/installed-dev
	FFTCONVERT_LEAN=$(CURDIR)/.venv/lean FFTCONVERT_TRITONCLIENT=$(CURDIR)/.venv/tritonclient \
		$(BIN)/pytest -q -n auto

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/installed: pyproject.toml .python-version
	$(or $(PYTHON),$(error Install Python 3.14 (3.12 or 3.13 also works) and put it on PATH)) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[rtx]'
	touch $@

# The lean runtime goes apart, where only the test of it will find it. So does Triton's
# client, which pins an old ml-dtypes, and of which the tests need only the protobuf schema.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --upgrade --target .venv/lean tensorrt-lean
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/tritonclient tritonclient
	touch $@
