PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-lowest lint docs reference notebooks bench

demo: .venv/.core
	$(BIN)/python examples/train_voc_lightning.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-gpu: .venv/.dev
	$(BIN)/python -m pytest tests/gpu -rs
	$(BIN)/python -m benchmarks.gpu_feeding

test-lowest: .venv-lowest/.dev
	.venv-lowest/bin/python -m pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.docs
	rm -rf site docs/reference/api
	$(BIN)/sphinx-build --fail-on-warning --quiet docs site
	@echo "Open site/index.html"

reference: .venv/.docs
	$(BIN)/python docs/tools/write_codes.py
	$(BIN)/python docs/tools/write_command.py

notebooks: .venv/.docs
	$(BIN)/python docs/tools/run_notebooks.py

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[timm]'
	touch $@

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[docs]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.core .venv/.docs

.venv-lowest/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) .ci/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install -c .venv-lowest/constraints.txt -e '.[dev]'
	touch $@

# Ultralytics asks for an OpenCV wheel that clashes with the one albumentations asks for.
.venv/.peers: .venv/.dev benchmarks/requirements.txt
	$(BIN)/python -m pip install -r benchmarks/requirements.txt
	$(BIN)/python -m pip install --no-deps ultralytics
	touch $@
