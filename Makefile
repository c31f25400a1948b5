PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
EXPERIMENTS := $(basename $(notdir $(wildcard conf/experiment/*.yaml)))

.PHONY: help run test lint reproduce gallery api bench

help: ## List the targets
	@grep -E '^[a-z]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 12

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: $(READY) ## Fit the Kubo oscillator; ARGS="key=value ..." changes the run
	$(BIN)/python -m sdeid system=kubo learner=gauss3 $(ARGS)

lint: $(READY) ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint ## Run the checks and all tests
	$(BIN)/python -m compileall -q sdeid
	$(BIN)/pytest --numprocesses 2 --dist worksteal

reproduce: $(READY) ## Reproduce the papers into outputs/reproduce; run it again to resume
	@set -e; for name in $(EXPERIMENTS); do \
		$(BIN)/python -m sdeid experiment=$$name hydra/launcher=joblib \
			hydra.sweep.dir=outputs/reproduce/$$name $(ARGS); \
	done

gallery: $(READY) ## Make the pictures of the README and of docs/gallery.md
	$(BIN)/python docs/gallery.py

api: $(READY) ## Write docs/api.md from the docstrings
	$(BIN)/python docs/api.py

.venv-peer/.installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet stochasticforceinference==2.0.4 pandas
	touch $@

bench: $(READY) .venv-peer/.installed ## Time sdeid beside its peers; ARGS names the sections
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(ARGS)
