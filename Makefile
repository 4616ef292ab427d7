PYTHON ?= python3
VENV ?= .venv
WHEELS ?= wheels
WHEELS_FOR ?= 3.12
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed

# Compiling every installed file takes longer than compiling those that are imported.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

# The tests of the reference, the mechanism and the readers that start no further process.
CORE_TESTS := tests/data tests/settings tests/tasks/test_encode.py tests/gradients/state \
	tests/gradients/test_api.py tests/gradients/clipping/test_bound.py \
	tests/privacy/test_mechanism.py tests/privacy/test_noise.py tests/privacy/test_sampling.py \
	tests/privacy/test_statement.py tests/training/private/test_checks.py \
	tests/compat/opacus/test_refusals.py tests/docs/test_references.py tests/docs/test_trusted_core.py

.PHONY: install demo test quick lint types cases core-cases wheels gpu-check

install: $(INSTALLED)

$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python scripts/install_torch.py
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(RUNNABLE)
	$(BIN)/python examples/demo/demo.py

test: lint
	$(MAKE) --jobs 2 --keep-going types cases

quick: lint
	$(MAKE) --jobs 2 --keep-going types core-cases

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: $(INSTALLED)
	$(BIN)/mypy

cases: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

core-cases: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(CORE_TESTS)

# These two use PYTHON, which already has torch on the machine with the GPU, and make no venv.
wheels:
	$(PYTHON) scripts/offline_wheels.py download $(WHEELS) --python-version $(WHEELS_FOR)

gpu-check:
	mkdir -p $(WHEELS)
	$(PYTHON) scripts/offline_wheels.py install $(WHEELS)
	PYTHONPATH=src:.:$(WHEELS)/installed $(PYTHON) -m benchmarks.gpu_check
