# Also tried outside this folder, since a pyenv shim here obeys .python-version even if pyenv lacks that version.
ifndef PYTHON
PYTHON := $(shell for name in $(addprefix python,$(shell cat .python-version 2>/dev/null)) python3; do for folder in / .; do \
	(cd $$folder && $$name -c 'import sys; print(sys.executable)') 2>/dev/null && exit; done; done; echo python3)
endif
BIN := .venv/bin
version_of = $(shell "$(1)" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)
VERSION := $(call version_of,$(PYTHON))

.PHONY: install demo test check linters pytest quick-pytest bench programs

install: .venv/.installed

ifneq ($(VERSION),$(call version_of,$(BIN)/python))
.PHONY: .venv/.installed
VENV_OPTIONS := --clear
endif

.venv/.installed: pyproject.toml
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { \
		echo "$(PYTHON) is not Python 3.14 or later. Install one, or name it: make PYTHON=/path/to/python" >&2; exit 1; }
	@echo "Installing into .venv with Python $(VERSION). The first time takes a few minutes."
	@"$(PYTHON)" -m venv $(VENV_OPTIONS) .venv
	@$(BIN)/pip install -qq --disable-pip-version-check -e '.[dev]'
	@touch $@

demo: install
	@$(BIN)/medvlfm demo

# Two jobs at a time: the programs install beside the packages, and the linters run beside the tests.
test:
	$(MAKE) -j2 --keep-going linters pytest

check:
	$(MAKE) -j2 --keep-going linters quick-pytest

linters: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The files are dealt in the order of collection, which has the slow ones first.
# Each process that a test starts would otherwise compile the source anew.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

pytest: install programs
	$(PYTEST)

quick-pytest: install
	$(PYTEST) -m 'not process'

bench: install programs
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks small smolvlm traffic data scoring

# Each part needs no network, data or Java, and can be made alone. NARROWER=8 tries them on a CPU.
NARROWER ?= 1
GPU_BENCHMARKS := gpu-headline gpu-training gpu-options gpu-agreement gpu-captioning \
	gpu-medgemma gpu-medgemma-captioning gpu-medgemma-compiled-peer
.PHONY: gpu-check gpu-tests $(GPU_BENCHMARKS)

gpu-check: install
	@$(MAKE) -j1 --keep-going --no-print-directory $(GPU_BENCHMARKS) gpu-tests

$(GPU_BENCHMARKS): install
	$(BIN)/python -m benchmarks $@ --narrower $(NARROWER) --out runs/$@.json

# Only files with such tests are collected, since others import packages that a GPU node may lack.
gpu-tests: install
	$(BIN)/pytest -m gpu -v --junitxml="$${OUT:-runs}/$@.xml" $$(grep -rlE --include='test_*.py' 'mark\.gpu\b' tests)

# METEOR runs on Java, the report is tested in Chromium, and DICOM against dcmtk.
# Where one cannot be installed unasked, its tests skip and say why.
programs:
	@missing="$$(command -v java >/dev/null || echo default-jre-headless) $$(command -v chromium >/dev/null || echo chromium)"; \
	missing="$$missing $$(command -v dcmj2pnm >/dev/null || echo dcmtk)"; \
	if [ "$$missing" != "  " ] && command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends $$missing; \
	fi
