PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-combinations test-gpu lint bench

demo: .venv/.installed
	$(BIN)/safedist launch demo --nproc 2

# Many tests wait for a signal or a timeout, so two run at once. Idle OpenMP threads must then not spin.
# Where Python may not write bytecode, every process that a test starts would compile safedist again.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q safedist
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not long' $(ARGS)

test-long:
	$(MAKE) test ARGS='-m long $(ARGS)'

DRAWS ?= 1000
test-combinations:
	SAFEDIST_DRAWS=$(DRAWS) $(MAKE) test ARGS='tests/training/test_drawn_combinations.py $(ARGS)'

# Two ranks over NCCL, also on one GPU. Where that does not work, tests.gpus says so and chooses gloo.
test-gpu: .venv/.installed-dev
	@set -e; backend=$$($(BIN)/python -m tests.gpus); echo "two ranks over $$backend"; \
	SAFEDIST_GPU_BACKEND=$$backend $(BIN)/pytest -m cuda $(ARGS); \
	$(BIN)/python benchmarks/gpu_step.py --rows 0 --only safedist 'safedist, compiled' 'safedist, global' \
		'safedist, global, compiled'

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-bench
	@set -e; for program in $$(grep -l '^if __name__' benchmarks/*.py); do echo "== $$program"; $(BIN)/python $$program; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	@touch $@ .venv/.installed
