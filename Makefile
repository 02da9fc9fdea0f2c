PYTHON ?= python3
BIN := .venv/bin

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# Crashes, NAT, hostile peers, simulated swarms and other projects' libraries, and several devices.
SLOW := tests/conformance tests/hostile/test_peers.py tests/simulation tests/verifiers_bridge \
	tests/environments/grading/test_model_judges.py tests/stored \
	tests/system/test_agents.py tests/system/test_crashes.py tests/system/test_home_routers.py \
	tests/system/test_scaling.py tests/trainer/test_parallelism.py tests/manual/test_guides.py tests/vllm_engine

.PHONY: setup demo test test-slow lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/commonweight demo

test: setup
	$(PYTEST) $(addprefix --ignore=,$(SLOW))

test-slow: setup
	python=$$(.ci/vllm-environment $(BIN)/python) && VLLM_PYTHON=$$python $(PYTEST) $(SLOW)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
