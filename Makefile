PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
GENERATED := radixkv/sidecar/generated
STUBS := .
FUZZ_SECONDS := 120
SOAK_MINUTES := 20
WHEELS := build/wheels
GPU_PYTHON_VERSION := 3.12
GPU_MACHINE := x86_64

.PHONY: demo test test-long test-engines fuzz soak lint format stubs bench bench-gpu gpu-wheels \
	bench-gpu-offline

demo: $(INSTALLED)
	$(BIN)/radixkv demo

# A spinning OpenMP thread would starve the other worker's tests.
test test-long: export OMP_WAIT_POLICY := PASSIVE

test: $(INSTALLED)
	tests/tiers/shared/install-servers
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-long: $(INSTALLED)
	tests/tiers/shared/install-servers
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

test-engines:
	tests/engines/run $(ONLY)

fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(FUZZ_SECONDS) $(ONLY)

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak $(SOAK_MINUTES)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	rm -rf build/stubs && $(MAKE) stubs STUBS=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/$(GENERATED) $(GENERATED)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: $(INSTALLED)
	mkdir -p $(STUBS)
	$(BIN)/python -m grpc_tools.protoc -I$(GENERATED)=proto proto/sidecar.proto \
		--python_out=$(STUBS) --pyi_out=$(STUBS) --grpc_python_out=$(STUBS)
	$(BIN)/python -m grpc_tools.protoc -Iproto proto/health.proto proto/reflection.proto \
		--descriptor_set_out=$(STUBS)/$(GENERATED)/probes.binpb

bench: $(INSTALLED)
	tests/tiers/shared/install-servers
	$(BIN)/python -m bench $(ONLY)

bench-gpu: $(INSTALLED)
	$(BIN)/python -m bench.gpu $(ONLY)

# On a machine with a network. numpy is left out, since the GPU machine's torch was built for its own.
# Our own wheel is there for its metadata, which the command line reads.
gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --constraint constraints.txt \
		--only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach glibc,2014 _2_17 _2_24 _2_27 _2_28 _2_31,--platform manylinux$(glibc)_$(GPU_MACHINE)) \
		--requirement bench/gpu/requirements.txt
	rm $(WHEELS)/numpy-*
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) .

# On the GPU machine, with its own Python and torch. It changes nothing outside build/.
bench-gpu-offline:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/site $(WHEELS)/*.whl
	PYTHONPATH=$(CURDIR):$(CURDIR)/build/site $(PYTHON) -m bench.gpu $(ONLY)

# The tests read trl's copies of real chat templates, and never run it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps trl
	touch $@
