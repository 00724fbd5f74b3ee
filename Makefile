# `make demo` and `make test` make their own environment under build/, one for each Paddle.
# For a GPU: make test PADDLE=paddlepaddle-gpu==2.6.2
PYTHON ?= python3
PADDLE ?= $(shell $(PYTHON) -B -c 'from builder.requirements import DEFAULT_PADDLE; print(DEFAULT_PADDLE)')

VENV := build/venv-$(shell printf %s '$(notdir $(PADDLE))' | tr -cs 'A-Za-z0-9.' -)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
NATIVE := $(shell find kernels -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.cuh')
BUILD_INPUTS := setup.py pyproject.toml $(shell find builder kernels -type f -not -name '*.pyc') \
  paddle_moe_ops/formats/table.py paddle_moe_ops/ops/activations.py paddle_moe_ops/ops/signature.py

.PHONY: demo check test test-paddleformers test-sanitized lint-quick lint format clean
.NOTPARALLEL:

demo: $(VENV)/built
	$(BIN)/python examples/demo.py

# A file stays in one process, to share its fixtures. BLAS's threads spin, and would starve the other processes.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
check: lint-quick
	$(PYTEST) -m 'not slow'

test: lint
	$(PYTEST)

# PaddleFormers pins an old NumPy and much else, so it stays out of the environment. 0.4.1 borrows 1.2.0's dependencies.
FORMERS := $(VENV)/paddleformers
test-paddleformers: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
test-paddleformers: $(VENV)/tools $(FORMERS)/with-trainer
	PYTHONPATH=$(FORMERS)/1.2.0 $(BIN)/python -m pytest $(foreach name,ernie training lora checkpoints,tests/integrations/test_patch_$(name).py)
	PYTHONPATH=$(FORMERS)/0.4.1:$(FORMERS)/1.2.0 $(BIN)/python -m pytest tests/integrations/test_patch_qwen3.py
	PYTHONPATH=$(FORMERS)/1.2.0 $(BIN)/python -m pytest tests/model/test_paddleformers_adapters.py

# At -O3 and with every check, the unrolled products take ten times as long to compile.
SANITIZERS := -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  -fno-sanitize=vptr,null -fno-sanitize-address-use-after-scope
# Python is not instrumented, so the sanitizer is preloaded, with libstdc++ for its hook on exceptions. Its dlopen loses
# Paddle's search path. Paddle itself leaks and mismatches new[] with delete, and its pool would hide overruns.
UNDER_SANITIZERS = ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 FLAGS_use_system_allocator=1 \
  LD_LIBRARY_PATH="$$($(abspath $(BIN))/python -c 'import paddle; print(paddle.sysconfig.get_lib())')" \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"
SANITIZED_TESTS := random_layers random_operators quantize calibration eight_bit fused_moe_faults autograd lora \
  trellis scaled_formats
SANITIZED_SOURCES := setup.py pyproject.toml builder docs kernels paddle_moe_ops tests
# In a copy, so that the usual library stays.
test-sanitized: $(VENV)/tools
	rm -rf $(SANITIZED_SOURCES:%=build/sanitized/%) && mkdir -p build/sanitized
	cp -rp $(SANITIZED_SOURCES) build/sanitized
	cd build/sanitized && CXX='$(CXX) $(SANITIZERS)' $(abspath $(BIN))/python setup.py -q build_ext --inplace
	cd build/sanitized && for isa in portable avx2 $$(grep -qw avx512vl /proc/cpuinfo && echo avx512); do \
	  env $(UNDER_SANITIZERS) OPENBLAS_NUM_THREADS=1 PADDLE_MOE_OPS_ISA=$$isa $(abspath $(BIN))/python -m pytest \
	    --capture=sys -k 'not gpu' --seeds 0:300 $(foreach name,$(SANITIZED_TESTS),$(shell find tests -name test_$(name).py)) \
	    tests/nn/test_block.py || exit; \
	done

lint-quick: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) && echo "clang-format: no changes"

lint: lint-quick
	$(BIN)/mypy

format: $(VENV)/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf build dist *.egg-info paddle_moe_ops/libops-*.so

$(VENV)/paddle:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Set PYTHON to Python 3.10 or newer.")'
	@$(PYTHON) -B -c 'from builder.toolchain import find_cxx, python_headers; find_cxx(); python_headers()'
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(PADDLE)'
	@touch $@

$(VENV)/built: $(VENV)/paddle $(BUILD_INPUTS)
	$(PIP) --editable .
	@touch $@

$(VENV)/tools: $(VENV)/paddle $(BUILD_INPUTS)
	$(PIP) --editable '.[dev]'
	@touch $(VENV)/built $@

# Trainer does not import with newer pyarrow and datasets.
$(FORMERS)/with-trainer: $(VENV)/paddle
	rm -rf $(FORMERS)
	$(PIP) --no-compile --no-warn-conflicts --target $(FORMERS)/1.2.0 paddleformers==1.2.0 'pyarrow==20.*' 'datasets==3.6.*'
	$(PIP) --no-compile --no-deps --target $(FORMERS)/0.4.1 paddleformers==0.4.1
	@touch $@
