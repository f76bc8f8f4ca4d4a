# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN := $(BIN)/python
NATIVE := aiotfrec/_native
KERNELS := $(addprefix $(NATIVE)/,crc32c.c encode.c example.c framing.c packing.c resize.c)
STRICT := -std=c11 -Wall -Wextra -Werror
FUZZ_SECONDS ?= 60
PYTHONS ?= python3.11 python3.12 python3.13

.PHONY: demo test test-adapters dist test-wheel test-integration lint fuzz bench bench-mount bench-trainers bench-limits bench-rows bench-tables clean

demo: $(VENV)/.demo
	$(RUN) examples/demo.py $(DATA)

# Without a compiler the first run, too, is on the portable back end.
test: $(VENV)/.test
	AIOTFREC_BACKEND=$(if $(CI),native) $(RUN) -m pytest -q -n auto --maxprocesses 4
	AIOTFREC_BACKEND=portable $(RUN) -m pytest -q -n auto --maxprocesses 4

test-adapters: $(VENV)/.test $(VENV)/.adapters
	$(RUN) -m pytest -q -n 2 tests/adapters

dist: $(VENV)/.peers
	rm -rf dist
	AIOTFREC_BACKEND=native $(RUN) -m build --quiet

test-wheel: dist
	tests/other-pythons $(PYTHONS)

test-integration: $(VENV)/.test dist
	tests/integration/on-loopback $(RUN) -m pytest -q --durations 10 tests/integration

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	mkdir -p build
	$(CC) $(STRICT) -O3 -shared -fPIC -DPy_LIMITED_API=0x030B0000 $(NATIVE)/*.c -o build/lint.so \
		-I"$$($(RUN) -c 'import sysconfig; print(sysconfig.get_path("include"))')"

fuzz: $(VENV)/.package
	$(RUN) tests/native/seeds.py build/corpus
	clang $(STRICT) -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-I$(NATIVE) $(KERNELS) tests/native/fuzz.c -o build/fuzz
	build/fuzz build/corpus -seed=1 -max_len=16384 -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/ \
		-verbosity=0 -print_final_stats=1

bench: $(VENV)/.peers
	$(RUN) benchmarks/local.py $(ARGS)

bench-mount: $(VENV)/.peers
	tests/integration/on-loopback $(RUN) benchmarks/mount.py $(ARGS)

bench-trainers: $(VENV)/.peers
	tests/integration/on-loopback $(RUN) benchmarks/trainers.py $(ARGS)

bench-limits: $(VENV)/.peers
	$(RUN) benchmarks/limits.py $(ARGS)

bench-rows: $(VENV)/.peers
	$(RUN) -m pip install -q grain
	$(RUN) benchmarks/rows.py $(ARGS)

bench-tables: $(VENV)/.peers build/tfx/.installed
	$(RUN) benchmarks/tables.py --tfx-python build/tfx/bin/python $(ARGS)

# tfx-bsl pins old versions of TensorFlow and pyarrow, so it has an environment of its own.
build/tfx/.installed:
	$(PYTHON) -m venv build/tfx
	build/tfx/bin/python -m pip install -q tfx-bsl
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info $(NATIVE)/*.so

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -q 'pip>=25.1'
	touch $@

$(VENV)/.package: pyproject.toml setup.py $(wildcard $(NATIVE)/*.[ch]) | $(VENV)/.created
	rm -f $(NATIVE)/*.so
	$(RUN) -m pip install -q -e .
	touch $@

$(addprefix $(VENV)/.,demo test lint adapters peers): $(VENV)/.%: $(VENV)/.package
	$(RUN) -m pip install -q --group $*
	touch $@
