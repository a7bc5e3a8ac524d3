PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test test-gpu test-oldest test-newest lint soak bench

demo: $(VENV)/.base
	$(BIN)/samestep demo

QUICK := tests/test_contract.py tests/engine tests/losses tests/checkpoint/test_store.py \
	tests/training/test_learner.py tests/training/test_loop.py tests/data/test_cut.py

quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not slow and not soak" $(QUICK)

# A third worker fills two cores while a test waits for a launcher or a timeout.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

# One process is benchmarked on one GPU, and two as well where there are two.
test-gpu: $(VENV)/.dev
	@gpus=$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count())'); \
	if [ "$$gpus" = 0 ]; then \
		echo "torch $$($(BIN)/python -c 'import torch; print(torch.__version__)') finds no CUDA GPU here, so nothing was tested."; \
		exit 1; \
	fi; \
	$(BIN)/python -m pytest -m gpu -rs && \
	$(BIN)/python -m benchmarks --device cuda --processes $$([ "$$gpus" = 1 ] && echo 1 || echo 1,2) $(ARGS)

# For a part of the tests: make test-oldest ARGS="tests/test_contract.py"
test-oldest: .venv-uv/.uv
	OMP_NUM_THREADS=1 .venv-uv/bin/python tests/oldest.py $(ARGS)

# uv finds this Python or downloads it. It may also be the path of an interpreter.
NEWEST_PYTHON ?= 3.15
test-newest: .venv-uv/.uv
	.venv-uv/bin/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	.venv-uv/bin/uv pip install --quiet --python .venv-newest --upgrade --editable ".[dev]"
	@.venv-uv/bin/uv pip tree --python .venv-newest --package samestep --depth 1
	OMP_NUM_THREADS=1 .venv-newest/bin/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m soak --timeout 7200

# For example: make bench ARGS="--data path/to/data --device cuda"
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# torch is pinned for this environment only, and comes first so that nothing picks another build.
$(VENV)/.torch: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.base: $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.base

.venv-uv/.uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv pytest
	touch $@
