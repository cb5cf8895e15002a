# Everything is installed under this folder: uv in .tools, and the project in .venv.
PYTHON ?= python3
UV := .tools/bin/uv
SYNC := $(UV) sync --quiet --locked --inexact --compile-bytecode

.PHONY: run test lint install bench

run: $(UV)
	$(SYNC) --no-dev
	.venv/bin/engine run --n-concurrent 64

test: install
	.venv/bin/pytest -n auto --dist loadfile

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
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.13,<0.14"
