PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test peers lint resolve docs gpu-check gpu-import python-version

demo: $(VENV)/installed
	@$(BIN)/python scripts/demo.py

# The tests share the cores, so a peer's threads that spin would only take them from another test.
test: $(VENV)/installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# What the peers' tests need. It takes a C++ compiler, and on Linux torch is some gigabytes.
peers: $(VENV)/installed-peers

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

resolve: $(VENV)/installed-dev
	$(BIN)/python scripts/resolve_installs.py

docs: $(VENV)/installed
	$(BIN)/python scripts/performance_page.py

# A Python that already has the dependencies is used as it is, with no install and no network.
gpu-check: python-version
	@$(PYTHON) scripts/gpu_check.py $(if $(filter yes,$(INSTALL)),--install) \
		$(if $(GGML),--ggml-lib "$(GGML)") $(PART)

gpu-import: $(VENV)/installed
	$(if $(ARCHIVE),,$(error Name the archive of gpu-check: make gpu-import ARCHIVE=FILE))
	$(BIN)/python scripts/gpu_import.py "$(ARCHIVE)"
	$(BIN)/python scripts/performance_page.py

python-version:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "ggbench needs Python 3.11 or later. Name one: make PYTHON=python3.13 ..." >&2; exit 1; }

$(BIN)/pip: | python-version
	$(PYTHON) -m venv $(VENV)

# scripts/resolve_installs.py reads these sets.
$(VENV)/installed: PACKAGES := "."
$(VENV)/installed-dev: PACKAGES := ".[dev]"
$(VENV)/installed-peers: PACKAGES := ".[dev,cuda13,torch,ggml]" torch==2.13.0
$(addprefix $(VENV)/,installed installed-dev installed-peers): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable $(PACKAGES)
	@touch $@
