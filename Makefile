PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint docs gpu-check

demo: .venv/installed
	@$(BIN)/python scripts/demo.py

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python scripts/performance_page.py

# A Python that already has the dependencies is used as it is, with no install and no network.
gpu-check:
	@if $(PYTHON) -c "import cupy, hypothesis, pytest, ggbench.cli.main, ggbench.cli.measuring" 2>/dev/null; \
	then PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) scripts/gpu_check.py $(PART); \
	else $(MAKE) .venv/installed-gpu && $(BIN)/python scripts/gpu_check.py $(PART); fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: EXTRAS :=
.venv/installed-dev: EXTRAS := [dev,torch,cuda12,ggml]
.venv/installed-gpu: EXTRAS := [dev,torch,cuda12]
.venv/installed .venv/installed-dev .venv/installed-gpu: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".$(EXTRAS)"
	@touch $@
