# make run [ARGS="run mpp"]     make test [ARGS="tests/stats"]     make test-quick     make lint
# The first that is new enough. A Mac's own python3 is 3.9, and a newer one often has only its full name.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for each in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$each $(NEW_ENOUGH) 2>/dev/null && echo $$each && exit; done; echo python3)
VENV ?= .venv
BIN := $(VENV)/bin

# A Mac's MLX comes with Metal. On Linux the back end is an extra: BACKEND=cpu or BACKEND=cuda overrides this.
ifeq ($(shell uname -s),Darwin)
BACKEND ?= metal
else
BACKEND ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo cuda || echo cpu)
endif
COMMA := ,
RUN_EXTRA := $(filter-out metal,$(BACKEND))
# The tests run in a process for each core, but in at most one for each 6 GB of an NVIDIA GPU. A Mac's GPU
# shares the machine's memory, so there it is one for each 2 GB of that.
MAC_JOBS = $(shell sysctl -n hw.memsize hw.ncpu | xargs | awk '{ n = int($$1 / 2^31); print (n < $$2 ? n : $$2) }')
GPU_JOBS = $(shell nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null | \
	awk -v cores="$$(nproc)" 'NR == 1 { n = int($$1 / 6000); print (n < cores ? n : cores) }')
JOBS ?= $(if $(filter cpu,$(BACKEND)),auto,$(or $(if $(filter cuda,$(BACKEND)),$(GPU_JOBS),$(MAC_JOBS)),0))

.PHONY: run test test-quick lint install

run: $(VENV)/.run-$(BACKEND)
	@$(BIN)/qsabench $(or $(ARGS),run attention)

# The tests start hundreds of processes, which would each compile the package where PYTHONDONTWRITEBYTECODE is set.
test: install
	@$(BIN)/python -m compileall -q qsabench
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

# The tests of the core, less the sweeps and those that run the command or use another array library.
CORE_TESTS := $(addprefix tests/,base result stats tables trial)
test-quick: install
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal $(CORE_TESTS) -m 'not sweep' -k 'not runs_command and not torch and not jax' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/.test-$(BACKEND)

$(BIN)/python:
	@$(PYTHON) $(NEW_ENOUGH) || \
		{ echo "qsabench needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 2; }
	@$(PYTHON) -c 'import ensurepip' || \
		{ echo "$(PYTHON) cannot make a virtual environment. Install python3-venv." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

# The stamps keep pip, and so the network, out of later calls.
$(VENV)/.run-$(BACKEND): pyproject.toml | $(BIN)/python
	@! ls $(VENV)/.run-* 2>/dev/null | grep -qv -- '-$(BACKEND)$$' || \
		{ echo "$(VENV) has another of MLX's back ends, and they exclude each other. Remove it." >&2; exit 2; }
	$(BIN)/python -m pip install --quiet --editable '.$(if $(RUN_EXTRA),[$(RUN_EXTRA)])'
	@touch $@

$(VENV)/.test-$(BACKEND): $(VENV)/.run-$(BACKEND)
	$(BIN)/python -m pip install --quiet --editable '.[$(if $(RUN_EXTRA),$(RUN_EXTRA)$(COMMA))capture,dev]'
	@touch $@
