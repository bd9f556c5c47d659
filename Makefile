PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test checks pytest bench gpu-check gpu-tests gpu-training gpu-options gpu-agreement gpu-captioning programs

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

demo: install
	$(BIN)/medvlfm demo

# Two jobs at a time: the programs install beside the packages, and the checks run beside the tests.
test:
	$(MAKE) -j2 --keep-going checks pytest

checks: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install programs
	$(BIN)/pytest

bench: install programs
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks small traffic data scoring

# Each part needs no network or data, and can be made alone.
gpu-check: gpu-tests gpu-training gpu-options gpu-agreement gpu-captioning

gpu-tests: install
	$(BIN)/pytest -m gpu

gpu-training gpu-options gpu-agreement gpu-captioning: install
	$(BIN)/python -m benchmarks $@ --out runs/$@.json

# METEOR runs on Java, and the report is tested in Chromium.
# Where one cannot be installed unasked, its tests skip and say why.
programs:
	@missing="$$(command -v java >/dev/null || echo default-jre-headless) $$(command -v chromium >/dev/null || echo chromium)"; \
	if [ "$$missing" != " " ] && command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends $$missing; \
	fi
