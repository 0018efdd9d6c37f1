PYTHON ?= python3
BIN := .venv/bin
FLOORS := build/floors
INSTALLED := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-fast test-floors lint check-wheel

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/wsi-ipf demo -o demo

test: $(INSTALLED)
	$(PYTEST)

test-fast: $(INSTALLED)
	$(PYTEST) -m "not slow"

# The tests on the lowest version of each dependency that pyproject.toml allows. It installs a second torch.
test-floors: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --python $(FLOORS) --resolution lowest-direct --editable '.[ct,slurm,tensorboard]'
	$(BIN)/uv pip install --python $(FLOORS) hypothesis ipykernel nbclient playwright pytest pytest-xdist webdataset
	$(subst $(BIN),$(FLOORS)/bin,$(PYTEST)) --ignore tests/stand_in

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs a shortened demo from a built wheel, outside the checkout. The dependencies are those of .venv.
check-wheel: $(INSTALLED)
	set -e; python=$(CURDIR)/$(BIN)/python; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	mkdir $$scratch/source; cp -r pyproject.toml README.md LICENSE wsi_ipf gan classify $$scratch/source; cd $$scratch; \
	$$python -m pip wheel --quiet --no-deps ./source; $$python -m pip install --quiet --no-deps --target site *.whl; \
	diff -r -x __pycache__ source/wsi_ipf site/wsi_ipf; export PYTHONPATH=site; site/bin/wsi-ipf doctor; \
	$$python -m pytest -q -p no:cacheprovider $(CURDIR)/tests/pathology/demo
