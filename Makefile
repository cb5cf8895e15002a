# Everything is installed under this folder: uv in .tools, and the project in .venv.
PYTHON ?= python3
PYTEST ?= .venv/bin/pytest -n auto
UV := .tools/bin/uv
SYNC := $(UV) sync --quiet --locked --inexact --compile-bytecode

.PHONY: run test lint install bench

run: $(UV)
	@echo "Installing the engine and its dependencies into .venv. The first time takes a minute or so."
	@$(SYNC) --no-dev
	@echo "Comparing three simulated judges: how often does each pick the right answer, in 400 pairs?"
	.venv/bin/engine run --n-concurrent 64

test: install
	$(PYTEST) $(TESTS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

install: $(UV)
	$(SYNC)

# The peers get an environment of their own, as they pin other versions of our dependencies.
bench: install
	$(UV) venv --quiet --allow-existing .cache/peers
	$(UV) pip install --quiet --compile-bytecode -p .cache/peers -r benchmarks_perf/peers.txt
	.venv/bin/python -m benchmarks_perf.$(or $(ONLY),judge_sweep)

$(UV):
	@echo "Installing uv, the package installer, into .tools."
	@$(PYTHON) -m venv .tools
	@.tools/bin/pip install --quiet "uv>=0.13,<0.14"
