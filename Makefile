PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# gpu-check installs nothing, so that it also runs in a container that has only the training libraries.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo test install lint bench study soak gpu-check

demo: $(INSTALLED)
	$(BIN)/echo-pretrain demo

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

install: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ONLY)

study: $(INSTALLED)
	$(BIN)/python -m benchmarks.study "$(ARCHIVE)" runs/study

soak: $(INSTALLED)
	SOAK=1 $(BIN)/python -m pytest tests/engine/test_survival.py tests/shards/test_removal.py

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check

$(INSTALLED): setup.py pyproject.toml constraints.txt $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dali,dev]'
	touch $@
