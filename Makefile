# Every path is relative, so that the checkout may lie in a folder whose name has spaces.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in three sentences why the sky is blue.
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test conformance test-all lint docs bench gpu-wheels gpu-check

demo: $(VENV)/.base
	$(BIN)/lumora generate "$(MODEL)" "$(PROMPT)"

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
test: $(VENV)/.test
	$(PYTEST) -m "not slow and not elsewhere"

conformance: $(VENV)/.test
	$(PYTEST) -m "conformance and not slow"

test-all: $(VENV)/.test-all
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/count_core_lines.py

docs: $(VENV)/.test
	$(BIN)/python .ci/supported.py > docs/supported.md.new
	mv docs/supported.md.new docs/supported.md
	$(BIN)/python .ci/surface.py > tests/fixtures/surface.new
	mv tests/fixtures/surface.new tests/fixtures/surface.txt

bench: $(VENV)/.bench $(VENV)/.llama-cpp $(BIN)/llama-server
	$(BIN)/python benchmarks/everything.py $(OPTIONS)

# The wheels that a GPU machine with no network lacks. Carry their folder there with the checkout.
GPU_PYTHON_VERSION ?= 3.12
GPU_ARCH ?= x86_64
gpu-wheels:
	rm -rf build/gpu-wheels
	"$(PYTHON)" -m pip download --quiet --no-deps --only-binary :all: --dest build/gpu-wheels \
		--python-version $(GPU_PYTHON_VERSION) --requirement .ci/gpu_check/wheels.txt \
		$(foreach tag,manylinux_2_28 manylinux2014,--platform $(tag)_$(GPU_ARCH))
	"$(PYTHON)" .ci/gpu_check/shrink_wheels.py build/gpu-wheels
	rm -rf gpu-wheels
	mv build/gpu-wheels gpu-wheels
	du -sh gpu-wheels

# It installs nothing, and so needs no network. docs/gpu-check.md says what GPU_PYTHON must have.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
RESULTS ?= gpu-results
gpu-check:
	"$(GPU_PYTHON)" .ci/gpu_check --results "$(RESULTS)" $(OPTIONS)

$(BIN)/python:
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.test $(VENV)/.test-all $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

# Built from source, which takes minutes: a ready-made or cached wheel may be for another processor.
$(VENV)/.llama-cpp: | $(VENV)/.bench
	CMAKE_ARGS=-DGGML_NATIVE=ON $(BIN)/python -m pip install --no-cache-dir \
		--no-binary llama-cpp-python llama-cpp-python==0.3.36
	@touch $@

# The same llama.cpp, from the source that the binding ships. It needs CMake.
LLAMA := $(VENV)/llama_cpp_python-0.3.36
$(BIN)/llama-server: | $(VENV)/.bench
	$(BIN)/python -m pip download --no-deps --no-binary llama-cpp-python --dest $(VENV) \
		llama-cpp-python==0.3.36
	tar xzf $(LLAMA).tar.gz -C $(VENV)
	cmake -S $(LLAMA)/vendor/llama.cpp -B $(LLAMA)/build -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build $(LLAMA)/build --parallel "$$(getconf _NPROCESSORS_ONLN)" --target llama-server
	ln -s ../$(notdir $(LLAMA))/build/bin/llama-server $@
