PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find native -type f)

# llama-cpp-python is compiled on install. Leave out what neither the tests nor the benchmark load.
LLAMA_FLAGS := -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama.cmake'

.PHONY: run test lint bench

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
	$(BIN)/clang-format --dry-run --Werror $(filter %.cpp %.hpp,$(SOURCES))

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks

# An editable install with the extras that a target needs. A change to native code rebuilds it.
.venv/installed-test: EXTRAS := [test]
.venv/installed-lint: EXTRAS := [test,lint]
.venv/installed-bench: EXTRAS := [test,bench]
.venv/installed-%: $(SOURCES) | $(BIN)/pip
	CMAKE_ARGS="$$CMAKE_ARGS $(LLAMA_FLAGS)" $(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
