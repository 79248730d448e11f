name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # The runner has Chrome, and Ubuntu's Chromium is a snap.
      CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install stable --component clippy,rustfmt --target wasm32-unknown-unknown
      - uses: Swatinem/rust-cache@v2
      # The tests trace processes, make namespaces and act as other users, who must be able to reach the checkout.
      - run: sudo chmod o+x "$HOME"
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
      - run: sudo chown -R "$USER" "$HOME/.cargo" .
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error
