PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed

# Compiling every installed file takes longer than compiling those that are imported.
export PIP_COMPILE := 0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test types cases gpu-check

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

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --jobs 2 --keep-going types cases

types: $(INSTALLED)
	$(BIN)/mypy

cases: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

gpu-check: $(INSTALLED)
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit( \
		f'gpu-check needs an NVIDIA GPU, and torch {torch.__version__} finds none.')"
	TRUETUNE_TEST_DEVICE=cuda $(BIN)/pytest -q -rfEs tests/gpu
	$(BIN)/python -m benchmarks.runs --quick
