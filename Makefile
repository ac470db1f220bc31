PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find native -type f)
BUILT := $(filter-out native/sycl/%,$(SOURCES))

# llama-cpp-python is compiled on install. Leave out what neither the tests nor the benchmark load.
LLAMA_FLAGS := -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama.cmake'

.PHONY: run test lint bench sycl

run: .venv/installed-base
	@mkdir -p out
	$(BIN)/crosslane embed sentence-transformers/all-MiniLM-L6-v2 examples/sample.csv -o out/sample.npy

test: .venv/installed-test
	$(BIN)/pytest

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter %.cpp %.hpp,$(SOURCES)) \
	    $(shell find src tests -name '*.cuh')

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks

# The sycl back end, for the Python environment INTO. docs/sycl.md has the options.
INTO ?= .venv
SYCL := $(abspath $(INTO))/lib/crosslane-sycl
TOOLCHAIN ?= $(SYCL)/toolchain
MKL ?= $(SYCL)/mkl
CONDA_FLAGS := --quiet --yes --prefix $(SYCL)/toolchain --override-channels --channel conda-forge

sycl: $(INTO)/bin/python $(TOOLCHAIN)/bin/icpx $(MKL:%=%/include/oneapi)
	$(MAKE) --no-print-directory --jobs=$(shell nproc) -C native/sycl MKL=$(abspath $(MKL)) \
	    TOOLCHAIN=$(abspath $(TOOLCHAIN)) BUILD=$(SYCL)/objects LIBRARY=$(SYCL)/libcrosslane_sycl.so

# The runtime is loaded into Python, beside the system's libstdc++. Later builds of TBB need a
# newer one than Debian 12 or Ubuntu 22.04 has.
$(SYCL)/toolchain/bin/icpx:
	@command -v micromamba >/dev/null || { echo "make sycl needs micromamba on the PATH, or" \
	    "TOOLCHAIN=<a folder with bin/icpx>" >&2; exit 1; }
	micromamba create $(CONDA_FLAGS) dpcpp_linux-64=2025.3.2 intel-opencl-rt=2025.3.2
	micromamba install $(CONDA_FLAGS) --no-deps tbb=2022.0.0 || { rm $@; exit 1; }

$(SYCL)/mkl/include/oneapi: | $(INTO)/bin/python
	$(INTO)/bin/python -m pip install --quiet --no-deps --ignore-installed --prefix $(SYCL)/mkl \
	    $(addsuffix ==2025.3.1,mkl mkl-include onemkl-sycl-blas onemkl-sycl-include)

# An editable install with the extras that a target needs. A change to native code rebuilds it.
.venv/installed-test: EXTRAS := [test]
.venv/installed-lint: EXTRAS := [test,lint,examples]
.venv/installed-bench: EXTRAS := [test,bench]
.venv/installed-%: $(BUILT) | $(BIN)/pip
	CMAKE_ARGS="$$CMAKE_ARGS $(LLAMA_FLAGS)" $(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	@touch $@

$(BIN)/python $(BIN)/pip &:
	$(PYTHON) -m venv .venv
