# llama.cpp is the oracle of the GGUF tests and a peer in the benchmark. Its Python package forces
# on a library for llama.cpp's own tools, which it never loads and which is slow to compile.
set(LLAMA_BUILD_COMMON OFF)
