# Every target but gpu-check installs what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
RESULTS ?= benchmarks/results
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Only pyg_st_ext/ops may ask these.
DEVICE_QUERIES := \.is_(cuda|cpu|mps)\b|device\.type|torch\.(cuda|backends|utils\.checkpoint)|use_backend|select_kernel
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

.PHONY: demo test test-full lint docs gpu-check bench accuracy

demo: $(VENV)/.package
	$(BIN)/pyg-st demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-full: $(VENV)/.compiled
	$(BIN)/python -c "import torch_scatter, torch_sparse"
	$(PYTEST) $(OPTIONS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	! grep -rnE --include='*.py' '$(DEVICE_QUERIES)' $(addprefix pyg_st_ext/,nn models dropin links)

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# Installs nothing: $(PYTHON) must have a CUDA build of torch, the other required packages, pytest and pytest-xdist.
# The benchmark gets what the tests leave of 8 minutes, and resumes from gpu.csv.
gpu-check:
	$(PYTHON) -c "import torch, sys; sys.exit(None if torch.cuda.is_available() else 'This torch finds no GPU.')"
	deadline=$$(($$(date +%s) + 460)); \
	OMP_NUM_THREADS=1 timeout -s INT -k 5 200 $(PYTHON) -m pytest tests/gpu tests/ops/test_registry.py --confcutdir tests/gpu \
		--ignore tests/gpu/test_compilation.py --numprocesses auto --maxprocesses 14 --junitxml $(RESULTS)/gpu-tests.xml; status=$$?; \
	$(PYTHON) -m benchmarks.gpu --out $(RESULTS)/gpu.csv --seconds $$((deadline - $$(date +%s))) $(OPTIONS) && exit $$status

bench: $(VENV)/.peers
	for part in speed shapes dropin interfaces preparation scale events files; do \
		$(BIN)/python -m benchmarks.$$part --out $(RESULTS)/$$part.csv || exit; \
	done
	$(BIN)/python -m benchmarks.page --results $(RESULTS)

# glibc keeps its freed memory here, which saves time and changes no score.
accuracy: $(VENV)/.package
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000 \
		$(BIN)/python -m benchmarks.accuracy --out $(RESULTS)/accuracy.csv $(ROWS)
	$(BIN)/python -m benchmarks.page --results $(RESULTS)

$(VENV)/.package: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip setuptools wheel
	$(INSTALL) --editable .
	touch $@

# PyG-T comes without its compiled requirements; the tests supply the one name that it takes from them.
$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps torch-geometric-temporal
	touch $@

# Needs a C++ compiler, and about 13 minutes on two cores the first time; pip then caches the wheels.
$(VENV)/.compiled: $(VENV)/.dev
	$(INSTALL) ninja
	PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation torch-scatter torch-sparse
	touch $@

$(VENV)/.peers: $(VENV)/.compiled
	$(INSTALL) torch-spatiotemporal
	touch $@
