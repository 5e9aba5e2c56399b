PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.core
	$(BIN)/python examples/train_voc_lightning.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[timm]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.core

# Ultralytics asks for an OpenCV wheel that clashes with the one albumentations asks for.
.venv/.peers: .venv/.dev benchmarks/requirements.txt
	$(BIN)/python -m pip install -r benchmarks/requirements.txt
	$(BIN)/python -m pip install --no-deps ultralytics
	touch $@
