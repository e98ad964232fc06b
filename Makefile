PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
GENERATED := radixkv/sidecar/generated
STUBS := .
FUZZ_SECONDS := 120
SOAK_MINUTES := 20

.PHONY: demo test test-long test-engines fuzz soak lint format stubs bench bench-gpu

demo: $(INSTALLED)
	$(BIN)/radixkv demo

# A spinning OpenMP thread would starve the other worker's tests.
test test-long: export OMP_WAIT_POLICY := PASSIVE

test: $(INSTALLED)
	tests/shared/install-servers
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-long: $(INSTALLED)
	tests/shared/install-servers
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
	$(BIN)/python -m bench $(ONLY)

bench-gpu: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("no CUDA device")'
	$(BIN)/pytest -m 'gpu and not download'
	$(BIN)/python -m bench.gpu_transfer
	$(BIN)/python -m bench.gpu_first_token

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
