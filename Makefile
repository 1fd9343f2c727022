# Every target installs and builds what it needs. CONTRIBUTING.md lists them.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

BIN := .venv/bin
BUILD := build/dev
# A folder named target is Cargo's, and holds sources that are not ours.
CPP_FILES := $(shell find include src tests/cpp examples -name target -prune -o \
	\( -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) -print)
BUILD_INPUTS := $(CPP_FILES) CMakeLists.txt tests/cpp/CMakeLists.txt pyproject.toml $(wildcard cmake/*)

# What check-install tries: a wheel, by default a new one, on pairs of an interpreter and a PyTorch.
WHEEL ?=
STACKS ?= python3.11:oldest python3.13:newest

# Wheels are built against the oldest TVM FFI that is supported, so pyproject.toml pins that.
OLDEST_FFI := $(shell grep -o 'apache-tvm-ffi==[0-9.]*' pyproject.toml)
NEWEST := transformers diffusers peft
PIP := $(BIN)/pip install --quiet --no-compile

# The workers already fill the cores. Idle OpenMP threads that spin would take the cores from them,
# and make the tests many times slower.
PYTEST_ENV := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive TORCHINDUCTOR_COMPILE_THREADS=1
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
PYTEST_ARGS ?=

# Compiles each folder of src/ as one file, so that the standard headers are read once for it.
UNITY := -DCMAKE_UNITY_BUILD=ON

# clang's analyzer skips included source files, unless the includer's path has this word in it.
TIDY := build/tidy/UnifiedSource

# pip and build unpack the sources in a new temporary folder each time. With the build tree inside
# it, and paths made relative, ccache sees the same commands.
RELEASE_ENV := SPOTWELD_CUDA=$(or $(SPOTWELD_CUDA),ON) \
	SPOTWELD_CUDA_ARCHS='$(or $(SPOTWELD_CUDA_ARCHS),release)' \
	SKBUILD_BUILD_DIR=build/wheel CCACHE_BASEDIR='$(or $(TMPDIR),/tmp)' CCACHE_NOHASHDIR=1

# $(call need,COMMAND THAT MUST SUCCEED,WHAT IS MISSING,DEBIAN PACKAGE)
need = @$(1) >/dev/null 2>&1 || { echo "Spotweld needs $(2). On Debian or Ubuntu: sudo apt install $(3)" >&2; exit 1; }

# $(call overlay,FOLDER,PACKAGES): a new environment that has the packages, and the rest from .venv.
define overlay
$(BIN)/python -m venv --clear --without-pip $(1)
$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/venv.pth"
$(1)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --upgrade $(2)
endef

.PHONY: demo test test-cpp test-python test-oldest test-newest build bench lint format sanitize \
	sanitize-gpu check-sm80 dist check-install clean tools FORCE

# With no GPU and no full build yet, the demo gets a CPU-only build and only the packages it imports.
demo:
ifeq ($(wildcard $(BUILD)/.installed)$(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
	@$(MAKE) --no-print-directory -j2 .venv/.demo build/demo/.installed \
		BUILD=build/demo SPOTWELD_CUDA=OFF CMAKE_ARGS='$(CMAKE_ARGS) $(UNITY)'
else
	@$(MAKE) --no-print-directory build
endif
	$(BIN)/spotweld generate HuggingFaceTB/SmolLM2-135M-Instruct "Explain how spot welding works." \
		--max-new-tokens 128 --compare

test: test-cpp test-python

test-cpp: build
	cmake $(BUILD) -DSPOTWELD_TESTS=ON --log-level=WARNING
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure

test-python: build
	$(PYTEST_ENV) $(BIN)/python $(PYTEST) --durations=20 $(PYTEST_ARGS)

test-oldest: build
	$(call overlay,build/oldest,$(OLDEST_FFI))
	$(PYTEST_ENV) build/oldest/bin/python scripts/smoke_test.py
	$(PYTEST_ENV) build/oldest/bin/python $(PYTEST) -n 0 tests/python/docs/test_docs.py \
		tests/python/promises/test_promises_errors.py -m 'not models' -k 'errors or python_samples'

# The kernels are the same as in `make test`, so one CPU back end is enough here.
test-newest: build
	$(call overlay,build/newest,$(NEWEST))
	@build/newest/bin/python -m pip freeze | grep $(NEWEST:%=-e ^%==)
	$(PYTEST_ENV) build/newest/bin/python $(PYTEST) -m models -k 'not baseline and not avx512'

bench: build
	$(BIN)/spotweld bench

# The softmax kernels include every header that has a branch for an instruction set, so clang-tidy
# reads them for all three sets, and the other CPU kernels for AVX2 alone. The tests skip the
# slow path analysis.
lint: .venv/.installed
	$(call need,clang-format --version,clang-format,clang-format)
	$(call need,(run-clang-tidy -h && clang++ --version),clang and clang-tidy,clang clang-tidy libomp-dev)
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake -S . -B $(TIDY) --log-level=ERROR $(UNITY) -DSPOTWELD_CUDA=OFF -DSPOTWELD_TESTS=ON \
		-DSPOTWELD_PYTHON=ON -DCMAKE_CXX_COMPILER=clang++ -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python
	run-clang-tidy -quiet -j $(JOBS) -p $(TIDY) \
		'^(?!.*_cpu_(Baseline|Avx512).*/unity_(?!softmax)|.*/cpu_tests)'
	clang-tidy --quiet --checks=-clang-analyzer-* -p $(TIDY) $(TIDY)/tests/cpp/cpu_tests.cpp
	clang-tidy --quiet --checks=-clang-analyzer-security.insecureAPI.* examples/c/*.c -- -std=c11 -Iinclude

format: .venv/.installed
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

sanitize: tools
	cmake -S . -B build/sanitize --log-level=WARNING $(UNITY) -DSPOTWELD_CUDA=OFF \
		-DSPOTWELD_TESTS=ON -DSPOTWELD_SANITIZE=ON
	MAKEFLAGS=--no-print-directory cmake --build build/sanitize
	ctest --test-dir build/sanitize --parallel $(JOBS) --output-on-failure

# racecheck follows every read of shared memory, and would take minutes over the sampler's wide rows.
sanitize-gpu: test-cpp
	for tool in memcheck racecheck initcheck; do \
		skipped=$$([ $$tool != racecheck ] || echo '*SamplerTakesWideRows*'); \
		compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			$(BUILD)/tests/cpp/spotweld_tests --gtest_filter="Cuda/*-$$skipped" || exit; \
	done

# Compiles every kernel's pre-Hopper branches. ptxas refuses an instruction that SM80 lacks with or
# without optimization, so the check leaves optimization out. That option needs CUDA 13.
check-sm80:
	@mkdir -p build/sm80
	find src -name '*.cu' | PATH="$$PATH:$$CUDA_HOME/bin:/usr/local/cuda/bin" xargs -n 1 -P $(JOBS) \
		$(or $(CUDACXX),nvcc) -arch=sm_80 -cubin --Ofast-compile=max --Werror=all-warnings -std=c++20 \
		--expt-relaxed-constexpr -DSPOTWELD_WITH_CUDA=1 -Iinclude -Isrc -odir build/sm80

# The wheel is built from the sdist, so a file that the sdist lacks fails the build. auditwheel
# gives it the oldest tag that fits, and must not bundle what PyTorch and TVM FFI bring.
dist: build/packager/.installed
	rm -f dist/spotweld-*
	$(RELEASE_ENV) build/packager/bin/python -m build
	PATH="$(CURDIR)/build/packager/bin:$$PATH" auditwheel repair --wheel-dir dist \
		--exclude libgomp.so.1 --exclude libtvm_ffi.so dist/spotweld-*-linux_*.whl
	rm dist/spotweld-*-linux_*.whl

# A missing interpreter is reported before the long build, not after it.
check-install: tools
	@$(PYTHON) scripts/check_install.py $(STACKS)
	$(if $(WHEEL),,$(MAKE) dist)
	$(RELEASE_ENV) $(PYTHON) -u scripts/check_install.py $(STACKS) \
		--wheel $(or $(WHEEL),dist/spotweld-*.whl) $(if $(KEEP_TORCH),--keep-torch $(KEEP_TORCH))

clean:
	rm -rf build

# The library does not need PyTorch, so it compiles while pip installs that.
build:
	@$(MAKE) --no-print-directory --silent -j2 .venv/.installed $(BUILD)/.installed

tools:
	$(call need,echo '#include <span>' | $(CXX) -std=c++20 -x c++ -fsyntax-only -,a C++20 compiler (g++ 12 or later),g++)
	$(call need,cmake --version,CMake 3.25 or later,cmake)
	$(call need,$(PYTHON) -c 'import ensurepip; import tomllib',Python 3.11 or later with venv,python3-venv)

.venv/.build-backend: requirements-dev.txt | tools
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --constraint requirements-dev.txt apache-tvm-ffi scikit-build-core
	touch $@

.venv/.demo: .venv/.build-backend Makefile
	$(PIP) --constraint requirements-dev.txt torch transformers
	touch $@

.venv/.installed: .venv/.build-backend
	$(PIP) --requirement requirements-dev.txt
	touch $@

# Apart from .venv, as packaging needs no PyTorch.
build/packager/.installed: Makefile | tools
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet auditwheel==6.8.2 build==1.6.1 patchelf==0.19.3.0
	touch $@

# Changes only when the settings do, so that a change of them rebuilds.
SETTINGS := $(SPOTWELD_CUDA) $(SPOTWELD_CUDA_ARCHS) $(CMAKE_ARGS)
build/.settings: FORCE
	@mkdir -p build
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' > $@

$(BUILD)/.installed: .venv/.build-backend build/.settings $(BUILD_INPUTS) | tools
	@echo "Building Spotweld. On two cores the first time takes 3 minutes, or 10 with CUDA."
	MAKEFLAGS= $(PIP) --no-build-isolation --no-deps --editable . --config-settings=build-dir=$(BUILD)
	touch $@
