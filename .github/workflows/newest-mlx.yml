# qsabench leans on parts of MLX that it does not promise, such as its drawing of a graph and the layout of its
# arrays. This finds a release that changes one, also while nobody pushes.
name: Newest MLX

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make install
      - name: Take the newest MLX, even a pre-release
        run: |
          .venv/bin/pip install --upgrade --pre "mlx${{ runner.os == 'Linux' && '[cpu]' || '' }}" mlx-lm
          .venv/bin/pip list | grep -i mlx
      - run: make test
