# llama.cpp is the oracle of the GGUF tests and a peer in the benchmark. Its Python package forces
# on a library for llama.cpp's own tools, which it never loads and which is slow to compile.
set(LLAMA_BUILD_COMMON OFF)

# In older GCCs, _tile_loadconfig claims to read 8 of its 64 bytes. The stores to the rest are
# dropped as dead, and llama.cpp's AMX kernels crash on loading the configuration.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14)
  cmake_language(
    DEFER CALL set_source_files_properties "${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu/amx/mmq.cpp"
    TARGET_DIRECTORY ggml-cpu PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
endif()
