PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.demo-installed
	$(BIN)/python examples/digits.py

test: .venv/.dev-installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev-installed
	$(BIN)/python -m pip install --quiet --editable ".[benchmarks]"
	@# Their pins would downgrade packages that the benchmarks do not use.
	$(BIN)/python -m pip install --quiet --no-deps qpth torchattacks
	$(BIN)/python -m benchmarks --plot docs/images/speed.png

# Installs dl2c with the extra that the file's name gives.
.venv/.%-installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
