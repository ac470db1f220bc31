add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)

find_package(Threads REQUIRED)
add_library(crosslane_cpu STATIC forward.cpp isa.cpp lane.cpp memory.cpp offline_lane.cpp
            offline_pool.cpp pack.cpp pack_blocks.cpp rounds.cpp thread_pool.cpp threads.cpp)
target_link_libraries(crosslane_cpu PUBLIC Threads::Threads)

# The kernels are one source, compiled once for each instruction set. isa.cpp picks at run time.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT kernels/kernels.cpp kernels/item_kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE CROSSLANE_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -fno-strict-aliasing ${ARGN})
  target_sources(crosslane_cpu PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(portable)
add_kernels(amx_model -DCROSSLANE_TILE_MODEL)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mtune=icelake-server)
  add_kernels(avx2 ${avx2})
  add_kernels(avx2_vnni ${avx2} -mavxvnni)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_bf16 ${avx512} -mavx512bf16)
  add_kernels(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
endif()
