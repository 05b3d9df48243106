name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.11", cache: pip }
      - run: pip install -e '.[test,lint,docs]'
      - run: ruff check . && mypy && lint-imports && mkdocs build
      - uses: actions/upload-artifact@v5
        with: { name: site, path: build/site/ }

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
        include:
          - { os: ubuntu-24.04-arm, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "${{ matrix.python }}", cache: pip }
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: pip install -e '.[test]'
      # JAX has GPUs only on Linux.
      - run: pytest -q -n auto ${{ runner.os != 'Linux' && '--ignore tests/gpu' || '' }}

  dependencies:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - run: .ci/platforms wheels
      - run: .ci/platforms lowest

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.15", allow-prereleases: true }
      - run: pip install build twine && python -m build && twine check --strict dist/*
      - name: Train from the wheel, outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv fresh
          fresh/bin/pip install --only-binary :all: "$GITHUB_WORKSPACE"/dist/*.whl
          fresh/bin/minicaffe train lenet --iterations 100
          fresh/bin/minicaffe run python -c 'import caffe'
      - uses: actions/upload-artifact@v5
        with: { name: dist, path: dist/ }
