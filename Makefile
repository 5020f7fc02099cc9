PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DIGITS := examples/digits
# The vendor's simulator exists only for x86-64 Linux.
HAS_SIMULATOR := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))

.PHONY: demo test test-long lint zoo exports corpus fuzz survey sdk

demo: sdk
	$(BIN)/vxc compile $(DIGITS)/model.onnx --target imx8mp --calibration $(DIGITS)/calibration.npz -o build/digits.tar
	$(BIN)/vxc verify $(DIGITS)/model.onnx build/digits.tar -i $(DIGITS)/test.npz --labels $(DIGITS)/labels.npy \
		--device $(if $(HAS_SIMULATOR),sim,cpu)
	$(BIN)/vxc inspect build/digits.tar

test: sdk
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not long"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The long runs. `exports` and `corpus` need the model corpus.
test-long: sdk
	$(BIN)/pytest -n 2 -m long

# For example: make zoo ZOO="yolov8n_int8 --target a311d"
zoo: sdk
	$(BIN)/python scripts/run_zoo.py --write $(ZOO)

exports: sdk
	$(BIN)/python scripts/export_corpus.py --write

corpus: sdk
	$(BIN)/python scripts/corpus_table.py
	$(BIN)/python scripts/benchmark_npu.py
	$(BIN)/python scripts/benchmark_cpu.py

fuzz: sdk
	$(BIN)/python scripts/onnx_node_tests.py
	$(BIN)/python scripts/seeded_bugs.py
	$(BIN)/python scripts/differential.py --graphs 2000 --large 10 --jobs 2
	$(BIN)/python scripts/differential.py --graphs 700 --large 3 --simulator --jobs 2
	$(BIN)/python scripts/differential.py --graphs 70 --large 3 --exported --jobs 2
	$(BIN)/python scripts/survey_neighbours.py
	$(BIN)/python scripts/mutations.py --inputs 10000

# For example: make survey SURVEY="--chips a733 flat-pool"
survey: sdk
	$(BIN)/python scripts/survey_faults.py $(SURVEY)

sdk: $(VENV)/installed
	$(if $(HAS_SIMULATOR),$(BIN)/vxc sdk install)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
