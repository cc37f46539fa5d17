PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEMO := --config small.yaml --config demo.yaml --fold 1

.PHONY: install demo bench bench-fewshot test test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/unidense-pl render --out data/demo/raw --views 400 --held-out 120 --size 112
	$(BIN)/unidense-pl prepare data/demo/raw --out data/demo/shards --size 112
	$(BIN)/unidense-pl fit --config pretrain.yaml $(DEMO)
	$(BIN)/unidense-pl fit --config meta.yaml $(DEMO)
	$(BIN)/unidense-pl test $(DEMO)

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed

bench-fewshot: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/fewshot.py

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow -rP

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
