# Each target installs its dependencies in .venv. PYTHON may be the path of an interpreter of the version in .python-version.
BIN := .venv/bin
INSTALL ?= $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: serve demo test lint bench

serve: .venv/.server
	$(BIN)/threadledger serve $(ARGS)

demo: .venv/.server
	$(BIN)/threadledger demo $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 3 --dist loadscope --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/bin/rotel-agent
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	.ci/create-venv

.venv/.server: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/.dev: pyproject.toml sdk/pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[dev]' -e './sdk[langgraph]'
	touch $@ .venv/.server

# Rotel, the benchmark baseline, loads the system's libpython. It has builds for Python 3.10 to 3.13.
ROTEL_PYTHON_VERSION ?= $(shell /usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
.venv/bin/rotel-agent: | $(BIN)/pip
	$(INSTALL) --target .venv/rotel --python-version $(ROTEL_PYTHON_VERSION) --only-binary :all: --no-deps 'rotel>=0.0.1a15'
	ln -sf ../rotel/rotel/rotel-agent $@
