# The newest supported Python on the PATH or under pyenv. Override it with PYTHON=...
PYTHON ?= $(shell sh tools/find-python.sh 3.14 3.13 3.12 3.11)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart install test lint benchmark requirements

quickstart: install
	$(BIN)/pdlm train --workdir=runs/quick

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist=worksteal $(TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(if $(ROWS),--rows=$(ROWS))

# Pins the newest releases, for every supported Python at once. Needs uv.
PIN := uv pip compile --quiet --universal --python-version=3.11 --no-annotate --custom-compile-command="make requirements"
requirements:
	$(PIN) --upgrade pyproject.toml --extra=ptb --extra=bert -o requirements.txt
	$(PIN) --upgrade --group=dev -c requirements.txt -o requirements-dev.txt

$(BIN)/pip:
	@python="$(PYTHON)"; test -n "$$python" && echo "$$python -m venv $(VENV)" && "$$python" -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/pip
	@echo "Installing pdlm in $(VENV), which takes a minute or two."
	$(BIN)/pip install --quiet -r requirements.txt -e .
	@touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	@echo "Installing the test tools. On Linux, PyTorch is a download of about 3 GB."
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@
