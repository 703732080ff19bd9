PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint console test-peers

demo: .venv/installed
	$(BIN)/python -m reid_jax.main --config=configs/fsp.py

test: .venv/installed
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

console: demo
	$(BIN)/reid-jax serve --model runs/demo --open

# Checks against PyTorch and timm. They download both, and ImageNet weights.
test-peers: .venv/installed
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(BIN)/pytest -q --override-ini=addopts= tests/peers

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
