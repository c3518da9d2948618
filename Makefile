PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow wheel lint docs bench bench-gpu bench-peers

run: .venv/dev
	test -f demo/pipeline.yaml || $(BIN)/feedline init demo
	$(BIN)/feedline run demo/pipeline.yaml

# The tests start many processes, which would each compile the package where Python keeps no bytecode.
test: .venv/dev
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/pytest -q -n auto --dist worksteal -m "not slow"

# By file, since a file's tests share one cluster or one set of torchrun jobs.
test-slow: .venv/dev-slow
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

wheel: .venv/dev
	.ci/wheel

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/feedline stages --format markdown > .venv/stages.md
	mv .venv/stages.md docs/reference/stages.md
	$(BIN)/python scripts/codes_page.py > .venv/codes.md
	$(BIN)/python scripts/api_page.py > .venv/api.md
	mv .venv/codes.md .venv/api.md docs/reference

# Streams are also timed with gigatoken and from S3, whose packages the quick tests do without.
bench: .venv/dev-slow
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-gpu: .venv/dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-peers: .venv/dev .venv-peers/installed
	$(BIN)/python benchmarks/peers.py $(ARGS)

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Pip would compile on one core. Some packages ship files for a newer Python, which is no fault.
.venv/dev .venv/dev-slow: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e ".[$(@F)]"
	$(BIN)/python -m compileall -qq -j0 -x '/tests?/|/transformers/models/|/rllib/' .venv/lib || true
	touch $@
