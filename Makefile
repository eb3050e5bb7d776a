# The entry points. CMake does the building; each target installs what it needs.

BUILD ?= build
PREFIX ?= $(HOME)/.local
# The cards of this machine that Cohort can use. Without any, as on a login node, the build runs on
# compute capability 8.0 to 9.0: code for 8.0 also runs on 8.6 and 8.9.
CUDA_ARCHS ?= $(or $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^([89]|[1-9][0-9])\.[0-9]$$' | tr -d . | sort -u | paste -sd';'),80-real;90)
# Compiles each subfolder as one unit, which parses LibTorch's and gRPC's headers once and not for each
# file. UNITY=OFF makes the first build slower and later ones quicker.
UNITY ?= ON
VENV := .deps/venv/bin

.PHONY: build demo install all-cards wheel bundle archive configure test lint format clean
.PHONY: build-tests test-programs test-packages test-slow test-wheel

build: configure
	cmake --build $(BUILD)

install: build
	cmake --install $(BUILD) --prefix '$(PREFIX)'

demo: build
	$(BUILD)/cohort train examples/quickstart/job.yaml

bundle: test-programs
	$(VENV)/python tools/bundle.py bundle --build $(BUILD)

all-cards: CUDA_ARCHS = 80-real;86-real;89-real;90-real;100-real;120
all-cards: build

wheel: all-cards
	COHORT_BUILD=$(abspath $(BUILD)) $(VENV)/python -m hatchling build --target wheel

test-wheel: wheel
	tools/try_wheel.sh dist/cohort-*.whl
	tools/try_wheel.sh git+file://$(CURDIR)

archive: all-cards
	$(VENV)/python tools/bundle.py archive --build $(BUILD)

configure:
	@tools/setup.sh build
	@cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING \
		-DCMAKE_UNITY_BUILD=$(UNITY) -DCMAKE_CUDA_ARCHITECTURES='$(CUDA_ARCHS)' $(CMAKE_FLAGS)

build-tests: test-packages test-programs

test-packages: configure
	@tools/setup.sh test

test-programs: configure
	cmake --build $(BUILD) --target all cohort_tests cohort_benchmarks

test: build-tests
	ctest --test-dir $(BUILD) --output-on-failure -j2
	env -u PYTHONDONTWRITEBYTECODE COHORT_BUILD=$(abspath $(BUILD)) $(VENV)/python -m pytest \
		-n 2 --dist loadfile

test-slow: build-tests
	env -u PYTHONDONTWRITEBYTECODE COHORT_BUILD=$(abspath $(BUILD)) $(VENV)/python -m pytest \
		-n 2 --dist loadfile -m slow

lint: build-tests
	nice -n 19 $(VENV)/python tools/lint.py --build $(BUILD)

format:
	@tools/setup.sh test
	$(VENV)/python tools/lint.py --fix

clean:
	rm -rf $(BUILD) dist
