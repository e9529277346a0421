# Each target sets up what it needs in $(VENV). To choose the interpreter: make test PYTHON=/path/to/python

VENV ?= .venv
TESTS ?= tests
SUPPORTED = import ensurepip, sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3.12 python3.11 python3 python; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)

# Packages are installed without bytecode, so let Python keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint clean
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-sklearn
	$(VENV)/bin/python losses/demo.py

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

clean:
	rm -rf .venv* build dist

$(VENV)/bin/pip:
	$(if $(PYTHON),,$(error Found no Python 3.11 or newer with the venv module. Install one, or pass PYTHON=/path/to/python))
	$(PYTHON) -m venv $(VENV)

# has-NAME records that the package is installed with the extra NAME.
$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
