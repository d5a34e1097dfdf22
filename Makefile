PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard csrc/*/*) setup.py singe_ops/_native/build.py
CPP := $(wildcard csrc/*/* tests/*/*.h tests/*/*.cpp tests/*/*.cuh)
TRANSFORMERS_oldest := ==5.17.*
TRANSFORMERS_known := ==5.27.*

.PHONY: demo test stress lint format sanitize check-installs models changed-code clean

demo: .venv/built
	$(BIN)/pip install --quiet "transformers>=5.17"
	$(BIN)/python -m singe_ops demo

test: .venv/built .venv/has-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 14

stress: .venv/built .venv/has-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 14 -m "stress and cuda"

lint: .venv/built .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/has-dev
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

# Without torch's caching allocator, so that each tensor has bounds of its own.
sanitize: .venv/built .venv/has-dev
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=singe_ $(BIN)/python -m pytest -n 8 -m "sanitize and cuda" || exit; \
	done

# Real installs, each with a full build. Each variable names virtual environments that hold only torch.
check-installs:
	$(PYTHON) scripts/check_installs.py --install $(INSTALL) --swap $(SWAP)

# Every causal model type, patched against stock, on the oldest and the newest transformers.
models: build/transformers-oldest build/transformers-newest | .venv/built
	for release in $^; do PYTHONPATH=$$release $(BIN)/python -m scripts.model_table || exit; done

changed-code: build/transformers-known build/transformers-newest | .venv/built
	$(BIN)/python -m scripts.changed_code $(addsuffix /transformers,$^)

# Installed anew each time, since the newest release moves on.
build/transformers-%: .venv/has-dev FORCE
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ "transformers$(TRANSFORMERS_$*)"

FORCE:

clean:
	rm -rf build singe_ops/*.so .venv/built

.venv/has-torch: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch>=2.11,<2.15" "setuptools>=77" wheel ninja numpy
	touch $@

# The library must be built against the torch that will load it, hence no build isolation.
.venv/built: .venv/has-torch $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

.venv/has-dev: .venv/has-torch | .venv/built
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@
