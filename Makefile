PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo demo-scripted test lint bench

demo: $(VENV)/has-local
	$(VENV)/bin/python -m middlewares.demo $(ARGS)

demo-scripted: $(VENV)/has-core
	$(VENV)/bin/python -m middlewares.demo --model scripted $(ARGS)

test: $(VENV)/has-dev
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict pipeline middlewares
	$(VENV)/bin/lint-imports --no-cache

# The peers get an environment of their own, so that they constrain nothing else.
bench:
	$(PYTHON) -m venv $(VENV)-bench
	$(VENV)-bench/bin/python -m pip install --quiet -e . -r tests/benchmarks/requirements.txt
	$(VENV)-bench/bin/python tests/benchmarks/run.py $(ARGS)
	$(VENV)-bench/bin/python tests/benchmarks/ratios.py
	$(VENV)-bench/bin/python -m tests.benchmarks.everyday

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: setup.cfg | $(VENV)/bin/python
	$(PIP) -e .
	touch $@

$(VENV)/has-local: setup.cfg | $(VENV)/bin/python
	@echo "Installing PyTorch and transformers. This takes a few minutes."
	$(PIP) torch==2.13.0 -e '.[local]'
	touch $@

$(VENV)/has-dev: setup.cfg | $(VENV)/bin/python
	$(PIP) -e '.[dev]'
	touch $@
