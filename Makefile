PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test bench gpu-check gpu-tests gpu-training gpu-options gpu-agreement gpu-captioning java chromium

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

demo: install
	$(BIN)/medvlfm demo

test: install java chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

bench: install java
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks small traffic data scoring

# Each part needs no network or data, and can be made alone.
gpu-check: gpu-tests gpu-training gpu-options gpu-agreement gpu-captioning

gpu-tests: install
	$(BIN)/pytest -m gpu

gpu-training gpu-options gpu-agreement gpu-captioning: install
	$(BIN)/python -m benchmarks $@ --out runs/$@.json

# METEOR runs on Java, and the report is tested in Chromium.
# Where one cannot be installed unasked, its tests skip and say why.
java: PACKAGE := default-jre-headless
chromium: PACKAGE := chromium
java chromium:
	@if ! command -v $@ >/dev/null && command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends $(PACKAGE); \
	fi
