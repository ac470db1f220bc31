cmake_minimum_required(VERSION 3.18)
project(crosslane LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_subdirectory(native/amd)
add_subdirectory(native/cpu)
add_subdirectory(native/guest)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native native/cpu/module.cpp native/cpu/eager.cpp)
target_link_libraries(_native PRIVATE crosslane_cpu)
# Single ops on a caller's arrays have a few kernels of their own, for each instruction set.
get_directory_property(isas DIRECTORY native/cpu BUILDSYSTEM_TARGETS)
list(FILTER isas INCLUDE REGEX "^kernels_")
foreach(target ${isas})
  target_sources(${target} PRIVATE native/cpu/eager_arrays.cpp)
endforeach()
list(TRANSFORM isas REPLACE "^kernels_(.*)" "CROSSLANE_EACH(\\1)")
list(JOIN isas " " isas)
set_source_files_properties(native/cpu/eager.cpp PROPERTIES
                            COMPILE_DEFINITIONS "CROSSLANE_ISAS=${isas}")
install(TARGETS _native LIBRARY DESTINATION crosslane/backends/cpu)

nanobind_add_module(_wordpiece NOMINSIZE native/text/module.cpp native/text/wordpiece.cpp)
install(TARGETS _wordpiece LIBRARY DESTINATION crosslane/engine)

nanobind_add_module(_rows NOMINSIZE native/rows/module.cpp)
install(TARGETS _rows LIBRARY DESTINATION crosslane/program)

nanobind_add_module(_link NOMINSIZE native/cuda/module.cpp)
target_link_libraries(_link PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _link LIBRARY DESTINATION crosslane/backends/cuda)

nanobind_add_module(_gate NOMINSIZE native/gate/module.cpp)
install(TARGETS _gate LIBRARY DESTINATION crosslane/preemption)
