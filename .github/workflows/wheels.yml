# Builds and tests what a release would hold, and keeps it as artifacts. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/wheels.yml, MANIFEST.in, pyproject.toml, setup.py, "**.pyx", "**.pxd", "**.h"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compiled:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    env:
      CIBW_BUILD: cp314-* cp314t-* cp315-* cp315t-*
      CIBW_ARCHS: auto64
      # The tests' dependencies have no wheels for musl.
      CIBW_SKIP: "*-musllinux_*"
      # Otherwise a failure to compile would give a wheel with the pure core.
      CIBW_ENVIRONMENT: TENSORCONV_CORE=compiled
      CIBW_TEST_GROUPS: test
      CIBW_TEST_COMMAND: pytest -q -n auto {project}/tests --core compiled
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install "cibuildwheel~=4.4"
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  pure:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install build
      # It builds the sdist, and the wheel from that.
      - run: python -m build
        env:
          TENSORCONV_CORE: pure
      - run: python -m pip install dist/*-py3-none-any.whl --group test
      - run: pytest -q -n auto --core pure
      - uses: actions/upload-artifact@v7
        with:
          name: pure-wheel-and-sdist
          path: dist/*
          if-no-files-found: error
