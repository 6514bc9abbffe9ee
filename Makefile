# Both targets build into .venv, and need only Python 3.14 or later. Without a C compiler the demo
# runs on the pure core, and the tests fail, since half of them are for the compiled one.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := setup.py pyproject.toml $(shell find tensorconv -type f ! -name '*.pyc')

.PHONY: demo test clean

demo: .venv/built
	$(BIN)/python benchmarks/demo.py

test: .venv/built .venv/test-tools
	TENSORCONV_CORE=compiled $(BIN)/pytest -q -n auto --core compiled
	TENSORCONV_CORE=pure $(BIN)/pytest -q -n auto --core pure

clean:
	rm -rf .venv .nox build dist site *.egg-info

.venv/created:
	$(PYTHON) -m venv .venv
	touch $@

.venv/built: .venv/created $(SOURCES)
	rm -rf build
	$(BIN)/python -m pip install -q .
	touch $@

.venv/test-tools: .venv/created pyproject.toml
	$(BIN)/python -m pip install -q --group test
	touch $@
