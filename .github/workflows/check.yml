# What needs no lab, on each pull request.
name: check

on: pull_request

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        target: [check, deny]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - if: matrix.target == 'deny'
        run: cargo install --locked cargo-deny@0.19.0
      - run: make ${{ matrix.target }}
