PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: train test lint gpu benchmark chart checkpoints pictures

train: .venv/installed
	$(BIN)/mlp-torch train $(ARGS)

# The tests run in two processes, whose idle threads must sleep so as not to slow each other.
test: .venv/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Uses $(PYTHON) as it is if that has the packages, and otherwise sets up .venv.
NEEDED := torch torchvision triton lightning yaml matplotlib pandas pyarrow rich filelock charset_normalizer pytest
gpu:
	@if $(PYTHON) -c 'import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' $(NEEDED); \
	then $(PYTHON) scripts/gpu.py $(ARGS); \
	else $(MAKE) .venv/peers && $(BIN)/python scripts/gpu.py $(ARGS); fi

benchmark: .venv/peers
	$(BIN)/python scripts/benchmark.py $(ARGS)

chart: .venv/peers
	$(BIN)/python scripts/benchmark.py --workloads small table image --turns 12 --chart docs/speed.png $(ARGS)

checkpoints: .venv/installed
	$(BIN)/python scripts/build_checkpoints.py $(ARGS)

pictures: .venv/installed
	$(BIN)/mlp-torch graph --sizes 2 3 2 --values docs/example.json --out docs/graph.svg
	$(BIN)/mlp-torch graph --sizes 2 3 2 --values docs/example.json --view neurons --out docs/neurons.svg
	$(BIN)/mlp-torch plot losses --out docs/losses.png
	$(BIN)/mlp-torch plot cloud checkpoints/shapes.ckpt shapes --row 299 --out docs/cloud.png

.venv/peers: .venv/installed
	$(BIN)/pip install -e ".[peers]" $(if $(shell command -v nvidia-smi),"jax[cuda13]")
	touch $@

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
