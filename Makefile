PYTHON ?= python3
OUT ?= outputs/$(if $(IMAGES),photos,demo)
BIN := .venv/bin
READY := .venv/.ready
PEER_WEIGHTS := .venv/peer-weights

.PHONY: demo docs test benchmark peer-weights browser

demo: $(READY)
	$(BIN)/oma $(if $(IMAGES),reconstruct "$(patsubst ~/%,$(HOME)/%,$(IMAGES))",demo) --out "$(OUT)"

docs: $(READY)
	$(BIN)/mkdocs build

test: $(READY) docs peer-weights browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

benchmark: $(READY) peer-weights
	$(BIN)/python zoo/benchmark.py $(ARGS)

# If this fails, the tests that need these weights are skipped, and say so.
peer-weights: $(READY)
	-test -d $(PEER_WEIGHTS) || $(BIN)/python -m tests.peer_weights $(PEER_WEIGHTS)

# The same holds for the browser in which the report is tested.
browser: $(READY)
	-$(BIN)/python -m tests.browser

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
