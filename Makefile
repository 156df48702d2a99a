# Every target but `gpu` sets up its own environment. ARGS is passed on to pytest or to the race.
PYTHON ?= python3
PYTHON314 ?= python3.14
BIN := .venv/bin

.PHONY: test demo lint test-targets test-oldest test-python314 test-install test-third-party test-sizes opinfo opinfo-sizes fuzz fuzz-histories bench bench-jobs bench-memory gpu

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

demo: .venv/installed
	$(BIN)/python -m tgrad demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Also compiles every kernel for each supported GPU.
test-targets: .venv/installed
	$(BIN)/python -m pytest -n 2 --targets=sm_80,sm_90,sm_100,gfx942 $(ARGS)

# The oldest torch and Triton that tgrad supports.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n 2 $(ARGS)

# Tracing reads bytecode and frames, which change with each release of Python.
TRACING_TESTS := tests/frontend/guards $(addprefix tests/frontend/test_,effects.py results.py symbolic.py) tests/runtime
test-python314: .venv-python314/installed
	.venv-python314/bin/python -m pytest -n 2 $(TRACING_TESTS) $(ARGS)

# Training jobs on other people's libraries, against eager. Downloads DistilGPT2.
# Output is not captured: e3nn can reach sys.stderr, and a readable file in its place would make that job eager.
test-third-party: .venv-third-party/installed
	.venv-third-party/bin/python -m pytest -s tests/third_party/check.py $(ARGS)

# The workloads at changing sizes on generated C, where `make test` uses the interpreter.
test-sizes: .venv/installed
	$(BIN)/python -m pytest -n 2 tests/end_to_end/test_changing_sizes.py --sizes-backend=c $(ARGS)

# Every OpInfo sample against eager. Rewrites docs/operators.md, unless ARGS gives other options.
opinfo: .venv/installed
	$(BIN)/python -m tests.opinfo_sweep --jobs 2 $(or $(ARGS),--page docs/operators.md)

# OpInfo samples again, with each jitted function called at seven sizes. ARGS=--retraces also lists what fixes a size.
opinfo-sizes: .venv/installed
	$(BIN)/python -m tests.opinfo_sizes $(ARGS)

# Random programs against eager, each at five sizes, on each back end. ARGS="--seed N --jobs J" gives other programs.
FUZZ = $(BIN)/python -m tests.fuzz --jobs 2
fuzz: .venv/installed fuzz-histories
	$(FUZZ) --backend interpreter --programs 8000 $(ARGS)
	$(FUZZ) --backend planner --programs 4000 --steps 20 $(ARGS)
	$(FUZZ) --backend c --programs 1200 $(ARGS)
	$(FUZZ) --backend c --programs 150 --asan $(ARGS)
	$(FUZZ) --backend triton --programs 400 --target sm_90 $(ARGS)

# Random histories of a training loop against eager. Then again without some fixes, whose faults they must find.
fuzz-histories: .venv/installed
	$(BIN)/python -m tests.fuzz.histories --jobs 2 --histories 5000 $(ARGS)
	$(BIN)/python -m tests.fuzz.histories --jobs 2 --histories 200 --backend c $(ARGS)
	$(BIN)/python -m tests.fuzz.histories.fixes

# Installs from a wheel and from a git URL, and runs each outside the checkout.
test-install: .venv/installed
	tests/install_check.sh $(BIN)/python

bench: .venv/installed
	$(BIN)/python -m benchmarks.race $(ARGS)

# Whole training and decoding jobs, compilation included.
bench-jobs: .venv/installed
	$(BIN)/python -m benchmarks.jobs $(ARGS)

# Time and peak memory of a transformer, under checkpoints and memory budgets.
bench-memory: .venv/installed
	$(BIN)/python -m benchmarks.memory $(ARGS)

# Tests and races on this machine's GPU, with its own python3. Logs go to OUT (default: build/gpu).
gpu:
	benchmarks/gpu_check.sh $(if $(OUT),"$(OUT)")

.venv-oldest/installed: PINS := "torch==2.11.*" "triton==3.6.*; sys_platform == 'linux'"
.venv-python314/installed: override PYTHON := $(PYTHON314)
.venv-third-party/installed: PINS := -r tests/third_party/requirements.txt
.venv-third-party/installed: tests/third_party/requirements.txt
.venv/installed .venv-oldest/installed .venv-python314/installed .venv-third-party/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -e ".[dev]" $(PINS)
	touch $@
