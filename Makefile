PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DIGITS := examples/digits
# The vendor's simulator exists only for x86-64 Linux.
HAS_SIMULATOR := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
# Two test processes fill the cores.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 TVM_NUM_THREADS=1

.PHONY: demo test test-long lint zoo speech exports corpus fuzz survey sdk

demo: sdk
	$(BIN)/vxc compile $(DIGITS)/model.onnx --target imx8mp --calibration $(DIGITS)/calibration.npz -o build/digits.tar
	$(BIN)/vxc verify $(DIGITS)/model.onnx build/digits.tar -i $(DIGITS)/test.npz --labels $(DIGITS)/labels.npy \
		--device $(if $(HAS_SIMULATOR),sim,cpu)
	$(BIN)/vxc inspect build/digits.tar

test: sdk
	$(ONE_THREAD) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal -m "not long"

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
	$(BIN)/python -m scripts.zoo.run --write $(ZOO)

# It needs Debian's pocketsphinx-testdata. For example: make speech SPEECH="gtcrn whisper"
speech: sdk
	$(BIN)/pip install --quiet --editable ".[speech]"
	$(BIN)/python -m scripts.speech.run --write $(SPEECH)

exports: sdk
	$(BIN)/python -m scripts.boards.export_corpus --write

# RACE="--from FOLDER" says where yolov8n_320.onnx is.
corpus: sdk
	$(BIN)/python -m scripts.benchmarks.corpus_table --write
	$(BIN)/python -m scripts.benchmarks.npu --write
	$(BIN)/python -m scripts.benchmarks.vision --write $(RACE)
	$(BIN)/python -m scripts.benchmarks.compile_time --write
	$(BIN)/python -m scripts.benchmarks.sequences --write
	$(BIN)/python -m scripts.benchmarks.cpu --write
	$(BIN)/python -m scripts.benchmarks.tuning --write
	$(BIN)/python -m scripts.benchmarks.rewritten --write

fuzz: sdk
	$(BIN)/python -m scripts.fuzz.onnx_node_tests --write
	$(BIN)/python -m scripts.fuzz.seeded_bugs
	$(BIN)/python -m scripts.fuzz.differential --graphs 2000 --large 10 --jobs 2
	$(BIN)/python -m scripts.fuzz.differential --graphs 700 --large 3 --simulator --jobs 2
	$(BIN)/python -m scripts.fuzz.differential --graphs 70 --large 3 --exported --jobs 2
	$(BIN)/python -m scripts.fuzz.delegates --operators --graphs 300 --simulator
	$(BIN)/python -m scripts.fuzz.delegates --graphs 300 --delegate teflon
	$(BIN)/python -m scripts.boards.survey_neighbours
	$(BIN)/python -m scripts.fuzz.mutations --inputs 10000

# For example: make survey SURVEY="--chips a733 flat-pool"
survey: sdk
	$(BIN)/python -m scripts.boards.survey_faults $(SURVEY)

sdk: $(VENV)/installed
	$(if $(HAS_SIMULATOR),$(BIN)/vxc sdk install)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
