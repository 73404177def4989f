name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The runners' GPU is virtual: it runs the Metal kernels, but its timings say nothing about a real chip.
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install -e '.[dev]'
      - name: Show the device
        run: |
          .venv/bin/python - <<'PYTHON'
          import mlx.core as mx
          from qsabench.kernels.matmul.metal import mpp_unavailable

          print(mx.device_info())
          print(mpp_unavailable() or "MPP works")
          PYTHON
      - run: make test

  # The virtual GPU may be unable to run MPP, which skips those tests. Apple's compiler needs no GPU.
  compile:
    runs-on: macos-26
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          pip install -e '.[dev]'
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Export the kernels' generated source
        run: python -m tests.metal_emulation.sources "$RUNNER_TEMP/metal"
      - name: Compile each for the oldest system that may run it, and for macOS 26.2
        run: |
          include=$(python -c 'import mlx.core, pathlib; print(pathlib.Path(mlx.core.__file__).with_name("include"))')
          status=0
          compile() {
            xcrun -sdk macosx metal "-std=metal$2" "-mmacosx-version-min=$3" -fno-fast-math -I "$include" \
              -c "$1" -o "$RUNNER_TEMP/kernel.air" || status=1
          }
          for source in "$RUNNER_TEMP"/metal/*.metal; do
            echo "${source##*/}"
            compile "$source" 4.0 26.2
            [[ ${source##*/} == mpp-* ]] || compile "$source" 3.1 14.0
          done
          exit "$status"
