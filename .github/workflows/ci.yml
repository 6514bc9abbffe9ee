name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.14", "3.14t", "3.15", "3.15t"]
        core: [compiled, pure]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: pipx run nox -s "tests-${{ matrix.python }}(${{ matrix.core }})"

  checks:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [lint, docs, install, oldest_numpy, peers, older_peers, sanitizers]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.14
            3.15
      - run: pipx run nox -s ${{ matrix.session }}
