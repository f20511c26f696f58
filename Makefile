# Every target does its own set-up, in .venv.
PYTHON ?= python3
# How many processes run the tests. With 0 they run in pytest's own, as a debugger needs.
JOBS ?= auto
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
PROTO := router/kvroute_router/inputs/grpc/kserve
PROTOC := $(BIN)/python -m grpc_tools.protoc -I router $(PROTO).proto --descriptor_set_out
# With a network of its own, and so that no process outlives it.
ISOLATED := unshare --map-root-user --net --pid --kill-child --mount-proc
TEST_DEPLOY := $(BIN)/pytest tests/deploy -rsfP --show-capture stdout $(ARGS) -m
export PATH := $(PATH):$(CURDIR)/$(BIN)
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-install chaos fuzz soak stress test-gpu test-vllm test-sglang test-llama test-deploy
.PHONY: test-agents lint format install nats-server

serve: .venv/.serve
	@exec $(BIN)/kvroute serve --num-workers 2 $(ARGS)

# A file stays in one process, with its fixtures. Files start in order of name, which puts the longest early.
test: install nats-server
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-install: install nats-server
	$(BIN)/pytest tests/end_to_end/installed.py $(ARGS)

chaos: install nats-server
	$(BIN)/python -m tests.faults.chaos $(ARGS)
	$(BIN)/python -m tests.faults.engine_chaos $(ARGS)
	$(BIN)/python -m tests.faults.mass_failure

# Ten minutes for each parser. ARGS=--help lists them.
fuzz: install
	$(BIN)/python -m tests.fuzz $(ARGS)

# Half an hour of light load and faults.
soak: install nats-server
	$(BIN)/python -m tests.soak $(ARGS)

# Heavy and careless clients, and floods, against real processes.
stress: install nats-server
	$(BIN)/python -m tests.stress $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

# Real engines on the CPU. They are installed outside the repository, in TEST_ENGINES_DIR if that is set.
test-vllm test-sglang test-llama: test-%: install nats-server
	PYTHON=$(BIN)/python sh scripts/ensure-engine.sh $*
	$(BIN)/pytest tests/engines -m $* $(ARGS)

# The real Claude Code, Codex and opencode, with no network but loopback. ARGS="-k own" leaves the engines idle.
test-agents: install
	sh scripts/ensure-agents.sh
	for engine in vllm sglang; do PYTHON=$(BIN)/python sh scripts/ensure-engine.sh $$engine || exit; done
	$(BIN)/python -c 'from tests.support.random_model import default_model_folder as fetch; fetch()'
	HF_HUB_OFFLINE=1 $(ISOLATED) sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest tests/agents -m agents $(ARGS)

# The chart on a real API server, and the compose files in containers. A test that lacks a program is skipped.
test-deploy: install nats-server
	if $(ISOLATED) true; then $(ISOLATED) $(TEST_DEPLOY) cluster; else echo "Skipped the cluster."; fi
	$(TEST_DEPLOY) containers

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check-seams.py
	$(BIN)/python scripts/write-configuration.py --check
	$(PROTOC)=.venv/kserve.binpb && cmp .venv/kserve.binpb $(PROTO).binpb

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/python scripts/write-configuration.py
	cp deploy/monitoring/prometheus/alerts.yaml deploy/helm/kvroute/
	$(PROTOC)=$(PROTO).binpb

install: .venv/.install

nats-server: | $(BIN)/python
	@sh scripts/ensure-nats-server.sh $(BIN)

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e '.[torch]'
	@touch $@

.venv/.install: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e '.[torch,harness,grpc,otel,dev]'
	@# The tests run the CUDA kernels in Triton's interpreter. A CUDA build of torch pins its own Triton.
	[ "$$(uname)" != Linux ] || $(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) --no-deps 'triton==3.9.0'
	@touch $@ .venv/.serve

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvroute needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
