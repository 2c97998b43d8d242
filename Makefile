PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-slow lint format benchmark benchmark-replay benchmark-scaling

demo: .venv/installed
	$(BIN)/surestep train HalfCheetah-v5 --steps 1M --out $(DEMO)
	$(BIN)/surestep eval $(DEMO)
	@echo "The learning curve is in $(DEMO)/curve.png"

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .
	$(BIN)/python -m tests.settings_tables

benchmark: .venv/installed $(PEERS)/installed
	$(BIN)/python -m benchmarks.speed --peers $(PEERS) $(ARGS)

benchmark-replay: .venv/installed $(PEERS)/installed
	$(BIN)/python -m benchmarks.replay_speed --peers $(PEERS) $(ARGS)

benchmark-scaling: .venv/installed
	$(BIN)/python -m benchmarks.scaling $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# The peers get an environment of their own, with the same torch and simulators.
$(PEERS)/installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet -c constraints.txt -r $<
	touch $@
