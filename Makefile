PYTHON ?= python3
FAULTS ?= 250
SCHEDULES ?= 100000
SEED ?= 1
BIN := .venv/bin

# uv compiles nothing when it installs, so each module must keep its bytecode from its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab docs test test-full faults schedules test-gke lint bench pictures

demo: .venv/demo
	mkdir -p build
	cd notebooks && PATH="$(CURDIR)/$(BIN):$$PATH" JAX_PLATFORMS=cpu papermill --kernel python3 01-quickstart.ipynb ../build/quickstart.ipynb
	$(BIN)/jupyter nbconvert --log-level WARN --to html build/quickstart.ipynb
	@echo "The rendered notebook is $(CURDIR)/build/quickstart.html"

lab: .venv/lab
	PATH="$(CURDIR)/$(BIN):$$PATH" binder/start jupyter lab $(LAB_FLAGS) --LabApp.default_url=/lab/tree/notebooks/01-quickstart.ipynb

docs: .venv/dev
	$(BIN)/mkdocs build --strict
	@echo "The docs begin at $(CURDIR)/build/site/index.html"

# Two at a time: one has the test cluster, and the other the rest.
test: lint
	$(BIN)/pytest --quick --numprocesses=2 --dist=loadgroup --no-loadscope-reorder --durations=15

# Each has a test cluster of its own, because tests on Kubernetes mostly wait.
test-full: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup --durations=25

faults: .venv/dev
	$(BIN)/pytest --capture=no tests/faults --faults=$(FAULTS) --seed=$(SEED)

schedules: .venv/dev
	$(BIN)/pytest --numprocesses=4 --show-capture=no tests/scripted/test_any_order.py -k test_schedules --schedules=$(SCHEDULES) --seed=$(SEED)

test-gke: .venv/dev
	$(BIN)/pytest tests/gke/test_real_gke.py --real-gke="$(TARGET)"

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python benchmarks/run.py

pictures: .venv/dev
	$(BIN)/python -m tests.browser.pictures docs/pictures

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/demo .venv/lab .venv/dev: .venv/%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	touch $@
