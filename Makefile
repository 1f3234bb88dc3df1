# Each target sets up the environment that it needs, from Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BENCH ?= .bench
BIN := $(VENV)/bin
BENCHMARKS := bench-scale bench-plugins bench-half bench-integer bench-tasks bench-weights bench-exported bench-compute bench-targets bench-faults
ALONE := bench-exported bench-targets bench-scale bench-plugins
OF_FOLDERS := bench-tasks bench-weights

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export NNCF_CI := 1

# After `make vulkan`, WebGPU runs on the software driver. Only the loader goes on the library path.
VULKAN := $(abspath $(VENV)-vulkan)
ifneq ($(wildcard $(VULKAN)/.ready),)
export VK_ICD_FILENAMES := $(wildcard $(VULKAN)/share/vulkan/icd.d/lvp_icd.*.json)
export LD_LIBRARY_PATH := $(VULKAN)/loader$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))
endif

.PHONY: demo test test-slow test-paddle lint picture vulkan benchmarks $(BENCHMARKS)

demo: $(VENV)/.core
	$(BIN)/lowcast demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m 'not slow'

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m slow

test-paddle: $(VENV)/.dev $(VENV)-paddle3/.ready $(VENV)-paddle2/.ready
	LOWCAST_TEST_PADDLE3_PYTHON=$(VENV)-paddle3/bin/python LOWCAST_TEST_PADDLE2_PYTHON=$(VENV)-paddle2/bin/python \
		$(BIN)/python -m pytest tests/extensions/test_paddle.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

vulkan: $(VULKAN)/.ready

benchmarks: $(BENCHMARKS)

# The peers hold ONNX back, and with it the conformance cases.
$(ALONE): $(VENV)/.dev
	$(BIN)/python -m benchmarks.$(@:bench-%=%) $(BENCH)/zoo --write

bench-targets: $(BENCH)/zoo/.built
bench-exported: $(BENCH)/zoo/.exported

$(filter-out $(ALONE) $(OF_FOLDERS),$(BENCHMARKS)): $(BENCH)/zoo/.built $(BENCH)/peers/.ready
	$(BENCH)/peers/bin/python -m benchmarks.$(@:bench-%=%) $(BENCH)/zoo --write

$(OF_FOLDERS): $(VENV)/.dev
	benchmarks/build-tasks $(BENCH)/tasks $(FOLDERS)
	$(BIN)/python -m benchmarks.$(@:bench-%=%) $(BENCH)/tasks --write

bench-weights: FOLDERS := smollm2_genai smollm2 distilgpt2 gpt2_large
bench-weights: $(BENCH)/tasks/.llama

$(BENCH)/tasks/.llama:
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge 'llama.cpp=*=cpu*'

picture: $(BENCH)/zoo/.built $(VENV)/.dev
	$(BIN)/python -m benchmarks.picture $(BENCH)/zoo

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@

$(VULKAN)/.ready:
	micromamba create --yes --quiet --prefix $(VULKAN) --channel conda-forge mesa-lavapipe libvulkan-loader
	mkdir -p $(VULKAN)/loader
	ln -sf ../lib/libvulkan.so.1 $(VULKAN)/loader/
	touch $@

# Paddle 3 exports. Paddle 2 only saves test models: it is the last that can write float16 on a CPU.
$(VENV)-paddle3/.ready: PACKAGES := paddlepaddle==3.3.1 paddle2onnx==2.1.0 packaging
$(VENV)-paddle2/.ready: PACKAGES := paddlepaddle==2.6.2 'numpy<2'
$(VENV)-paddle3/.ready $(VENV)-paddle2/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGES) setuptools
	touch $@

# The two packages installed without their dependencies only supply a model each.
$(BENCH)/zoo/.built:
	$(PYTHON) -m venv $(BENCH)/builder
	$(BENCH)/builder/bin/pip install --quiet torch==2.13.0 transformers onnx onnxruntime piper-tts scikit-image pillow
	$(BENCH)/builder/bin/pip install --quiet --no-deps rapidocr-onnxruntime==1.4.4 silero-vad
	$(BENCH)/builder/bin/python benchmarks/zoo.py $(BENCH)/zoo
	touch $@

# Optimum needs another version of transformers than the zoo does.
$(BENCH)/zoo/.exported: $(BENCH)/zoo/.built
	$(PYTHON) -m venv $(BENCH)/optimum
	$(BENCH)/optimum/bin/pip install --quiet torch==2.13.0 'optimum-onnx[onnxruntime]' accelerate
	$(BENCH)/optimum/bin/optimum-cli export onnx --model openai/whisper-tiny \
		--task automatic-speech-recognition-with-past $(BENCH)/whisper_tiny
	$(BENCH)/builder/bin/python benchmarks/exported_zoo.py $(BENCH)/zoo $(BENCH)/whisper_tiny
	touch $@

$(BENCH)/peers/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH)/peers
	$(BENCH)/peers/bin/pip install --quiet --editable '.[openvino]' 'nvidia-modelopt[onnx]' nncf polygraphy onnx-graphsurgeon
	$(BENCH)/peers/bin/pip uninstall --quiet --yes openvino-telemetry
	touch $@
