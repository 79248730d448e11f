# Everything that these targets install goes under .tools, but for Chromium, which is the system's.

PYTHON ?= python3
BUILD_ENV := .tools/build
TEST_ENV := .tools/venv
INSTALLED := build/installed
PIP = -m pip --disable-pip-version-check --quiet
UV_ENV := .tools/uv
WITH_WHEEL = PYTHONPATH="$(CURDIR)/$(INSTALLED)"

# Packages are installed without bytecode, and a test would otherwise compile them again in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run wheel installed test adapter-test standin quick lint format dev dev-test page reference gpu-test matrix aarch64-wheel aarch64-test bench fuzz

run:
	$(PYTHON) tools/editable.py
	build/dev/bin/vramscope serve $(ARGS)

wheel: $(BUILD_ENV)/ready
	rm -rf dist
	$(BUILD_ENV)/bin/python -m build --wheel --no-isolation

# Outside every environment, so that tests can start kernels which have never heard of vramscope.
installed: wheel
	rm -rf $(INSTALLED)
	$(BUILD_ENV)/bin/python $(PIP) install --no-index --root-user-action=ignore --target $(INSTALLED) dist/*.whl

# The large environments come first, and each is deleted before the next, which keeps the disk's peak low. For the same
# reason the wheel's tools, which are quick to fetch again, are deleted too.
test: export CARGO_INCREMENTAL = 0
test: installed standin $(UV_ENV)/ready
	rm -rf notebook-ext/node_modules $(BUILD_ENV)
	$(WITH_WHEEL) $(PYTHON) tools/matrix.py 2.1
	$(WITH_WHEEL) $(PYTHON) tools/adapter_tests.py
	$(MAKE) quick
	$(WITH_WHEEL) $(TEST_ENV)/bin/python -m pytest -n 4 --dist worksteal $(ARGS)

matrix: installed standin $(UV_ENV)/ready
	$(WITH_WHEEL) $(PYTHON) tools/matrix.py $(ARGS)

adapter-test: $(UV_ENV)/ready
	PYTHONPATH="$(CURDIR)/build/dev" $(PYTHON) tools/adapter_tests.py $(ARGS)

standin:
	cargo build --locked --package standin-driver

quick: lint
	cargo test --locked --quiet --tests

dev:
	$(PYTHON) tools/editable.py --for-tests

# It builds nothing. After a change to Rust, run `make dev` first.
dev-test: $(TEST_ENV)/ready
	PYTHONPATH="$(CURDIR)/build/dev" $(TEST_ENV)/bin/python -m pytest $(ARGS)

page:
	$(PYTHON) tools/page.py

reference:
	$(PYTHON) tools/python_reference.py >docs/python.md

format: $(TEST_ENV)/ready
	cargo fmt --all
	$(TEST_ENV)/bin/ruff format

lint: $(TEST_ENV)/ready
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	$(TEST_ENV)/bin/ruff format --check
	$(TEST_ENV)/bin/ruff check
	$(TEST_ENV)/bin/mypy
	.tools/node/node_modules/.bin/eslint --config .tools/node/eslint.config.mjs web/static tools notebook-ext/src

# These two test the vramscope that is installed for $(PYTHON), and need no Rust, browser or network.
gpu-test:
	$(PYTHON) -m pytest --real-driver tests/probe/test_driver.py tests/probe/test_pytorch_allocator.py tests/probe/test_swap.py \
		tests/probe/test_after_swap.py tests/gpu $(ARGS)

bench:
	PYTHONPATH="tests:$$PYTHONPATH" $(PYTHON) -m bench $(ARGS)

aarch64-wheel: $(BUILD_ENV)/ready
	VRAMSCOPE_ARCH=aarch64 $(BUILD_ENV)/bin/python -m build --wheel --no-isolation --outdir build/aarch64/dist

aarch64-test: $(TEST_ENV)/ready aarch64-wheel
	$(BUILD_ENV)/bin/python tools/aarch64.py $(ARGS)

# libFuzzer's coverage on stable Rust. Naming the target keeps these flags from build scripts.
FUZZ_TARGET = $(shell rustc -vV | sed -n 's/^host: //p')
FUZZ_FLAGS = -Cpasses=sancov-module -Coverflow-checks -Cdebug-assertions \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
fuzz:
	mkdir -p build/corpus
	for name in graphs-streams libtorch-leak fragmented-oom; do gzip -dc tests/snapshots/$$name.pickle.gz >build/corpus/$$name; done
	RUSTFLAGS="$(FUZZ_FLAGS)" cargo run --locked --release --package vramscope-fuzz --target $(FUZZ_TARGET) -- \
		build/corpus -artifact_prefix=build/ -timeout=10 -max_total_time=300 $(ARGS)

$(BUILD_ENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(BUILD_ENV)
	$(BUILD_ENV)/bin/python $(PIP) install build $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
	touch $@

$(UV_ENV)/ready:
	$(PYTHON) -m venv $(UV_ENV)
	$(UV_ENV)/bin/python $(PIP) install uv==0.13.15
	touch $@

$(TEST_ENV)/ready: $(UV_ENV)/ready tools/test-requirements.txt tools/test-setup.sh tools/eslint.config.mjs
	PYTHON="$(PYTHON)" sh tools/test-setup.sh $(TEST_ENV)
	touch $@
