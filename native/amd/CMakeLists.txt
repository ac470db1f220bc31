# A plain library, since it is preloaded into programs that have no Python.
find_package(Threads REQUIRED)
add_library(crosslane_amd MODULE library.cpp)
target_compile_options(crosslane_amd PRIVATE -Wall -Wextra)
target_link_libraries(crosslane_amd PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(crosslane_amd PRIVATE LINKER:-z,nodelete LINKER:-z,defs
                    LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# Else preloading it would force the system's C++ library on a program that brings a newer one.
include(CheckLinkerFlag)
check_linker_flag(CXX "-static-libstdc++;-static-libgcc" CROSSLANE_HAS_STATIC_RUNTIME)
if(CROSSLANE_HAS_STATIC_RUNTIME)
  target_link_options(crosslane_amd PRIVATE -static-libstdc++ -static-libgcc)
endif()
install(TARGETS crosslane_amd LIBRARY DESTINATION crosslane/preemption)
