PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo docs test test-gpu test-vllm lint format benchmark pins

demo: $(READY)
	$(BIN)/tersely demo $(ARGS)

# Whole files go to a worker, so that a file's slow fixture is built once. In their order, the quick ones come last.
test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest --numprocesses 4 -m "gpu or kernels" $(ARGS)
	$(BIN)/python benchmarks/gpu_step.py

test-vllm: $(READY)
	@test -n "$(VLLM_PYTHON)" || { echo "Name a Python that has vLLM: make test-vllm VLLM_PYTHON=PATH"; exit 2; }
	VLLM_PYTHON="$(VLLM_PYTHON)" $(BIN)/pytest -m vllm $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(READY)
	$(BIN)/python docs/generate_reference.py

benchmark: $(READY)
	$(BIN)/python benchmarks/step_speed.py $(ARGS)

# The newest releases that work together, around the torch named here.
pins:
	$(PYTHON) -m venv --clear .venv-pins
	.venv-pins/bin/pip install --quiet torch==2.13.0 '.[dev]'
	.venv-pins/bin/pip list --format=freeze --exclude tersely --exclude pip | sed 's/+.*//' > constraints.txt
	rm -r .venv-pins

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tersely needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
