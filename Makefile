# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# Hundreds of tests start a Python, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
RUN := $(BIN)/python
NATIVE := aiotfrec/_native
JOB_KERNELS := $(patsubst %,$(NATIVE)/%.c,crc32c example framing heap ranges table template varint workers)
KERNELS := $(JOB_KERNELS) $(patsubst %,$(NATIVE)/%.c,encode packing permute resize)
STRICT := -std=c11 -Wall -Wextra -Werror
JPEG := $(NATIVE)/jpeg/decode.c $(NATIVE)/resize.c
PYTHON_HEADERS = -I"$$($(RUN) -c 'import sysconfig; print(sysconfig.get_path("include"))')"
SANITIZE := -g -O1 -fno-sanitize-recover=all -fsanitize=address,undefined
INTEGRATION := tests/integration/on-loopback $(RUN) -m pytest -q -ra --durations 10
MOUNT_TESTS := tests/integration/test_object_mounts.py
STORAGE_TESTS := $(patsubst %,tests/integration/test_%.py,clouds real_storage services uploads writing_without_rename)
TRAINER_TESTS := $(patsubst %,tests/integration/test_%.py,hugging_face jax keras lightning ray torch trainers)
THREAD_TESTS := $(patsubst %,tests/%.py,test_threads test_buffers format/test_conformance tasks/test_queues \
	$(addprefix stream/test_,batches freeing interrupts jobs))
# Where the two back ends have code of their own. `make test PORTABLE_TESTS=tests` runs all on both.
PORTABLE_TESTS ?= tests/format $(patsubst %,tests/%.py,test_arrow test_tfds order/test_golden rows/test_bucket rows/test_pack \
	$(addprefix stream/test_,batches damage inference) $(addprefix storage/test_,fast_verify faults reads writing writing_rows))
UNIT := $(RUN) -m pytest -q -n auto --maxprocesses 4 --dist worksteal
MARKS ?= not exhaustive
FUZZ_SECONDS ?= 60
FUZZ_SEED ?= 10
PYTHONS ?= python3.11 python3.12 python3.13 python3.14 python3.14t
FREE_THREADED ?= python3.14t

.PHONY: demo test test-exhaustive test-free-threaded test-adapters dist test-wheel test-integration test-storage test-trainers test-oracles lint sanitize fuzz fuzz-jobs fuzz-jpeg bench bench-against bench-mount bench-trainers bench-limits bench-live bench-rows bench-tables clean

demo: $(VENV)/.demo
	$(RUN) examples/demo.py $(DATA)

# Without a compiler the first run, too, is on the portable back end.
test: $(VENV)/.test
	AIOTFREC_BACKEND=$(if $(CI),native) $(UNIT) -m '$(MARKS)'
	AIOTFREC_BACKEND=portable $(UNIT) -m '$(MARKS)' $(PORTABLE_TESTS)

test-exhaustive:
	$(MAKE) test MARKS=exhaustive

# A short run without the GIL; `test-wheel` makes the whole one. These extensions have file names of their own.
test-free-threaded:
	$(FREE_THREADED) -m venv build/free-threaded
	build/free-threaded/bin/pip install -q --no-compile -e '.[images]' pytest pytest-asyncio pytest-timeout pytest-xdist hypothesis
	AIOTFREC_BACKEND=native build/free-threaded/bin/python -m pytest -q -n 2 $(THREAD_TESTS)

test-adapters: $(VENV)/.test $(VENV)/.adapters
	$(RUN) -m pytest -q -n 2 tests/adapters

dist: $(VENV)/.peers
	rm -rf dist
	AIOTFREC_BACKEND=native $(RUN) -m build --quiet
# This copies libjpeg-turbo into the wheel. On macOS, cibuildwheel does that.
ifeq ($(shell uname),Linux)
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist dist/*.whl
	rm dist/*-linux_*.whl
endif

test-wheel: dist
	tests/other-pythons $(PYTHONS)

# A mount's daemon fetches more while its reader is held up, so those tests have the machine to themselves.
# The other parts run two at a time, each in a network of its own, since the servers' ports are fixed.
test-integration: $(VENV)/.test dist
	$(INTEGRATION) $(MOUNT_TESTS)
	$(MAKE) -j2 --output-sync test-storage test-trainers test-oracles

test-storage: $(VENV)/.test $(VENV)/.peers
	$(INTEGRATION) $(STORAGE_TESTS)

test-trainers: $(VENV)/.test $(VENV)/.peers
	$(INTEGRATION) $(TRAINER_TESTS)

test-oracles: $(VENV)/.test $(VENV)/.peers
	$(INTEGRATION) $(filter-out $(MOUNT_TESTS) $(STORAGE_TESTS) $(TRAINER_TESTS),$(wildcard tests/integration/test_*.py))

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy aiotfrec tests/typed_program.py
	$(BIN)/lint-imports
	mkdir -p build
	$(CC) $(STRICT) -O3 -shared -fPIC -DPy_LIMITED_API=0x030B0000 $(NATIVE)/*.c $(NATIVE)/jpeg/*.c \
		$(PYTHON_HEADERS) -o build/lint.so

# Threads, heap and ranges at once. ThreadSanitizer cannot be combined with the others.
sanitize:
	mkdir -p build/jobs
	gcc $(STRICT) -g -O1 -fsanitize=thread -I$(NATIVE) $(JOB_KERNELS) tests/native/stress.c -o build/jobs/threads
	TSAN_OPTIONS=halt_on_error=1 build/jobs/threads build/jobs
	gcc $(STRICT) $(SANITIZE) -I$(NATIVE) $(JOB_KERNELS) tests/native/stress.c -o build/jobs/memory
	build/jobs/memory build/jobs

fuzz: $(VENV)/.package
	$(RUN) tests/native/seeds.py build/corpus
	clang $(STRICT) $(SANITIZE),fuzzer -I$(NATIVE) $(KERNELS) tests/native/fuzz.c -o build/fuzz
	build/fuzz build/corpus -seed=1 -max_len=16384 -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/ \
		-verbosity=0 -print_final_stats=1

# Whole streams, with the extension under the sanitizers, against the portable back end.
fuzz-jobs: $(VENV)/.test
	mkdir -p build/jobs
	gcc $(STRICT) $(SANITIZE) -shared -fPIC $(PYTHON_HEADERS) $(NATIVE)/*.c -o build/jobs/kernels.so
	$(RUN) tests/native/fuzz_jobs.py build/jobs/kernels.so $(FUZZ_SECONDS) $(FUZZ_SEED)

# First through the Python binding, beside Pillow; then the C code alone, guided by coverage.
fuzz-jpeg: $(VENV)/.test
	mkdir -p build/jpeg
	gcc $(STRICT) $(SANITIZE) -shared -fPIC $(PYTHON_HEADERS) $(JPEG) $(NATIVE)/jpeg/module.c -ljpeg -o build/jpeg/turbo.so
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(RUN) tests/native/fuzz_binding.py build/jpeg $(FUZZ_SECONDS)
	clang $(STRICT) $(SANITIZE),fuzzer -I$(NATIVE) $(JPEG) tests/native/fuzz_jpeg.c -ljpeg -o build/jpeg/fuzz
	build/jpeg/fuzz build/jpeg/corpus -seed=1 -max_len=8192 -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/jpeg/ \
		-verbosity=0 -print_final_stats=1

bench: $(VENV)/.peers $(if $(findstring --quick,$(ARGS)),,build/dali)
	$(RUN) benchmarks/local.py $(ARGS)

# DALI takes 1 GB and pins other packages, so it is kept apart.
build/dali: | $(VENV)/.created
	$(RUN) -m pip install -q --target $@ nvidia-dali-cuda120

bench-against: $(VENV)/.peers
	$(RUN) benchmarks/against.py $(ARGS)

bench-mount: $(VENV)/.peers
	tests/integration/on-loopback $(RUN) benchmarks/mount.py $(ARGS)

bench-trainers: $(VENV)/.peers
	tests/integration/on-loopback $(RUN) benchmarks/trainers.py $(ARGS)

bench-limits: $(VENV)/.peers
	$(RUN) benchmarks/limits.py $(ARGS)

bench-live: $(VENV)/.peers
	$(RUN) benchmarks/live.py $(ARGS)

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

$(VENV)/.package: pyproject.toml setup.py $(wildcard $(NATIVE)/*.[ch] $(NATIVE)/jpeg/*.[ch]) | $(VENV)/.created
	rm -f $(NATIVE)/*.so
	$(RUN) -m pip install -q -e .
	touch $@

$(addprefix $(VENV)/.,demo test lint adapters peers): $(VENV)/.%: $(VENV)/.package
	$(RUN) -m pip install -q --group $*
	touch $@
