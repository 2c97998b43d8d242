PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
PEERS := .venv-peers
MARO := integrations/maro
MARO_FILES := $(MARO)/pyproject.toml $(wildcard $(MARO)/src/*/*.py)
FLOORS := .venv-floors
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-slow test-floors lint format docs benchmark benchmark-replay benchmark-scaling
.PHONY: benchmark-soft scoreboard scoreboard-few-steps race soak suite gpu-check maro-demo maro-test

demo: .venv/installed-demo
	$(BIN)/surestep train HalfCheetah-v5 --steps 1M --out $(DEMO)
	$(BIN)/surestep eval $(DEMO)
	@echo "The learning curve is in $(DEMO)/curve.png"

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

# The extra onnx needs a newer torch than the rest does, so it gets a second pass.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet uv packaging
	$(call install-floors,base,atari minari mlflow mujoco pettingzoo ray tensorboard tune video wandb)
	$(FLOORS)/bin/python -m pytest -q tests/test_floors.py -k "not onnx"
	$(FLOORS)/bin/python -m pytest -q tests/test_demonstrations.py -k minari
	$(call install-floors,all,onnx)
	$(FLOORS)/bin/python -m pytest -q tests/test_floors.py -k onnx

define install-floors
	$(FLOORS)/bin/python tests/floors.py $(1) > $(FLOORS)/floors.txt
	$(FLOORS)/bin/uv pip install --quiet --python $(FLOORS) -c $(FLOORS)/floors.txt -e . \
		-r pyproject.toml $(addprefix --extra ,$(2)) pytest pytest-timeout hypothesis onnxruntime pandas
endef

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .
	$(BIN)/python -m tools.generated_docs

docs: .venv/installed
	$(BIN)/mkdocs build
	@echo "The manual is in site/index.html. For its search, run $(BIN)/mkdocs serve"

# pip has compiled the peers. An editable install may have no bytecode.
benchmark: .venv/installed $(PEERS)/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.speed --peers $(PEERS) $(ARGS)

benchmark-replay: .venv/installed $(PEERS)/installed
	$(BIN)/python -m benchmarks.replay_speed --peers $(PEERS) $(ARGS)

benchmark-scaling: .venv/installed
	$(BIN)/python -m benchmarks.scaling $(ARGS)

benchmark-soft: .venv/installed $(PEERS)/installed
	$(BIN)/python -m benchmarks.soft_speed --peers $(PEERS) $(ARGS)

scoreboard-few-steps: .venv/installed .venv/robotics
	$(BIN)/python -m benchmarks.few_steps $(ARGS)

scoreboard: .venv/installed $(PEERS)/installed
	$(BIN)/python -m benchmarks.scoreboard --peers $(PEERS) $(ARGS)

race: .venv/installed $(PEERS)/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.race --peers $(PEERS) $(ARGS)

suite: .venv/installed .venv/pybullet
	$(BIN)/python -m benchmarks.suite $(ARGS)

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu-check: .venv/installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no CUDA device.'"
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python -m benchmarks.batched_speed --device cuda --rounds 1
	$(BIN)/python -m benchmarks.devices

maro-demo: .venv-maro/installed .venv/installed-demo
	$(BIN)/surestep serve --launch ".venv-maro/bin/surestep-maro client" --copies 2 \
		--config $(MARO)/examples/cim.toml --out $(DEMO)-maro
	.venv-maro/bin/surestep-maro evaluate $(DEMO)-maro --surestep $(BIN)/surestep

maro-test: .venv-maro-test/installed .venv/installed
	.venv-maro-test/bin/python -m pytest -q $(MARO)

# The demos need only surestep and MuJoCo.
.venv/installed-demo: pyproject.toml constraints.txt | .venv/made
	$(INSTALL) -e ".[mujoco]"
	touch $@

# The dev extra goes into the same environment. It includes all that the demos need.
.venv/installed: pyproject.toml constraints.txt | .venv/made
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/installed-demo

# FetchReach fails on MuJoCo 4, so it gets an older one that no other task sees.
.venv/robotics: | .venv/made
	$(BIN)/python -m pip install --quiet --no-deps --target $@ gymnasium-robotics==1.4.2 mujoco==3.3.7

.venv/pybullet: | .venv/made
	$(INSTALL) pybullet-envs-gymnasium==0.6.0
	touch $@

.venv/made:
	$(PYTHON) -m venv .venv
	touch $@

# The peers get an environment of their own, with the same torch and simulators.
$(PEERS)/installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet -c constraints.txt -r $<
	touch $@

# MARO needs Python 3.9. Only its trainers need torch, so the demo's environment has none.
.venv-maro/installed: $(MARO_FILES)
	test -x $(@D)/bin/pip || $(MARO)/make_environment.sh $(@D)
	$(@D)/bin/python -m pip install --quiet ./$(MARO)
	touch $@

.venv-maro-test/installed: $(MARO_FILES)
	test -x $(@D)/bin/pip || $(MARO)/make_environment.sh $(@D) with-torch
	$(@D)/bin/python -m pip install --quiet "./$(MARO)[dev]"
	touch $@
