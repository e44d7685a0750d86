PY := .venv/bin/python
TEXT_OPTION = $${TEXT:+--text "$$TEXT"}

# Two processes, or one on a host with NPUs. The tests of a file share ranks and references.
PYTEST := $(PY) -m pytest -n auto --dist loadfile

.PHONY: setup demo test test-slow test-long lint test-contract test-frameworks test-matrix record-cuda bench docs

setup:
	@ci/setup

# make demo TEXT=book.txt trains on a file of your own.
demo: setup
	@$(PY) examples/demo.py $(TEXT_OPTION)

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	ci/typecheck

test: lint
	$(PYTEST) -m "not slow"

test-slow: setup
	$(PYTEST) -m "slow and not long"

test-long: setup
	$(PYTEST) -m long

test-contract: setup
	ci/contract

test-frameworks: setup
	ci/frameworks

test-matrix: setup
	ci/matrix --parity --update

# On a host with a GPU. TEST_CUDA_PYTHON names the Python that has TransformerEngine.
record-cuda: setup
	TEST_CUDA=record $(PY) -m pytest -n 4 tests/cuda/test_jobs.py -m "not slow"

bench: setup
	$(PY) -m benchmarks

docs: setup
	$(PY) ci/pages.py
