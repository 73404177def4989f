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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install -e '.[dev]'
      # A virtual GPU may be unable to run MPP, which counts as a failure here.
      - run: .venv/bin/qsabench doctor
        continue-on-error: true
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
          sudo xcode-select --switch "$(printf '%s\n' /Applications/Xcode_*.app | sort -V | tail -n 1)"
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Export the kernels' generated source
        run: python -m tests.metal_emulation.sources "$RUNNER_TEMP/metal"
      - name: Compile each for the oldest system that may run it, for macOS 26.2, and as Metal 4.1
        run: |
          include=$(python -c 'import mlx.core, pathlib; print(pathlib.Path(mlx.core.__file__).with_name("include"))')
          status=0
          compile() {
            xcrun -sdk macosx metal "-std=metal$2" "-mmacosx-version-min=$3" -fno-fast-math -I "$include" \
              -c "$1" -o "$RUNNER_TEMP/kernel.air" || status=1
          }
          # Metal 4.1 is what MLX asks for on macOS 27. Only that system's tools know it.
          newest=$(xcrun -sdk macosx --show-sdk-version)
          ((${newest%%.*} >= 27)) || echo "::warning::The SDK is $newest, so nothing was compiled as Metal 4.1."
          for source in "$RUNNER_TEMP"/metal/*.metal; do
            echo "${source##*/}"
            compile "$source" 4.0 26.2
            ((${newest%%.*} < 27)) || compile "$source" 4.1 27.0
            [[ ${source##*/} == mpp* ]] || compile "$source" 3.1 14.0
          done
          exit "$status"
