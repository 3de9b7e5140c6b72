PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench

demo: $(VENV)/.local $(VENV)/.server
	$(BIN)/cuecard explain examples/assistant.yaml --state user_name=Alex $(BRIEF)
	$(BIN)/cuecard chat --agent examples/orders.agent --actions examples/orders_actions.py --model local < examples/orders.txt
	head -2 examples/personas.txt | $(BIN)/cuecard chat --agent examples/personas.agent --model local $(BRIEF)

BRIEF := --append-system-prompt "Answer in two sentences."

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The local model's benchmarks and benchmarks/kills.py take long, and are run on their own.
bench: $(VENV)/.dev
	$(INSTALL) uv
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/compare.py setup all
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/adapters.py
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/bill.py setup measure report
	$(BIN)/python benchmarks/server_load.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# `.venv/.NAME` marks that the extra NAME is installed.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@
