PYTHON ?= python3
VENV ?= .venv
# Many tests mostly wait, so four workers pay even on two cores.
WORKERS ?= 4
BIN := $(VENV)/bin
# The tests start hundreds of processes, which would each compile the source if none may cache it.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n $(WORKERS)

.PHONY: demo test test-slow test-isolation bench lint protos

demo: $(VENV)/installed
	$(BIN)/python tools/demo.py

# By default xdist runs the files with the fewest tests last, and those are among the slowest.
test: $(VENV)/installed-test
	$(PYTEST) --dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/installed-test
	$(PYTEST) --dist loadfile -m slow

# The guest cannot keep what it compiles. ARGS go to pytest, as in ARGS="-k restart".
test-isolation: $(VENV)/installed-test
	$(BIN)/python -m compileall -q instance_manager storage tests/support
	$(BIN)/python -m tools.guest $(ARGS)

bench: $(VENV)/installed-test $(VENV)/installed-ray
	$(BIN)/python -m tools.bench $(if $(QUICK),--quick)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos:
	$(PYTHON) tools/generate_protos.py

# pip reads dependency groups from 25.1 on.
$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gim needs Python 3.11 or later; name one with PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.PRECIOUS: $(VENV)/installed-%
$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
