# Each target makes the virtual environment and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test fuzz bench clean

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p npucc
	@# The tests start many short processes, which may not be allowed to keep bytecode.
	$(BIN)/python -m compileall -q npucc dialects passes runtime
	$(BIN)/lit -sv test/lit
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

fuzz: $(VENV)/installed-test
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 5000
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 500 --simulator
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 1000 --simulator --products
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 500 --orders
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 200 --simulator --orders
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 500 --moves
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 500 --levels
	PYTHONPATH=test $(BIN)/python -m fuzz --programs 100 --simulator --levels

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

EXTRAS_test := [test]
EXTRAS_bench := [bench]

$(VENV)/installed-%: setup.py constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".$(EXTRAS_$*)"
	touch $@

clean:
	rm -rf .venv build dist npucc.egg-info .mypy_cache .pytest_cache .ruff_cache
