# A plain library, since the driver loads it into programs that have no Python.
find_package(Threads REQUIRED)
add_library(crosslane_guest MODULE guest.cpp)
target_compile_options(crosslane_guest PRIVATE -Wall -Wextra)
target_link_libraries(crosslane_guest PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Its watchdogs never end, so it must outlive a dlclose.
target_link_options(crosslane_guest PRIVATE LINKER:-z,nodelete LINKER:-z,defs)
install(TARGETS crosslane_guest LIBRARY DESTINATION crosslane/preemption)
