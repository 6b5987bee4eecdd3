# Builds the CUDA kernels for the CPU and installs them, with their source, as the package gpucoco_kernels.
# That is a package of its own so that a source checkout on sys.path cannot hide it.
cmake_minimum_required(VERSION 3.18)
project(gpucoco LANGUAGES CXX)
find_package(Threads REQUIRED)

set(source "${CMAKE_CURRENT_SOURCE_DIR}/cuda_kernels")
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${source}/*.cu")
list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" includes ${kernels})
file(CONFIGURE OUTPUT all_kernels.inc CONTENT "${includes}")
file(CONFIGURE OUTPUT __init__.py CONTENT "# gpucoco's kernel sources, and their build for the CPU.\n")

add_library(kernels MODULE "${source}/host/library.cpp")
target_include_directories(kernels PRIVATE "${source}" "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_features(kernels PRIVATE cxx_std_17)
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-strict-aliasing -Wall -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(kernels PRIVATE -mpopcnt -msse4.2)  # NumPy's own baseline
endif()
target_link_libraries(kernels PRIVATE Threads::Threads)
set_target_properties(kernels PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)

install(TARGETS kernels DESTINATION gpucoco_kernels)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/__init__.py" DESTINATION gpucoco_kernels)
install(DIRECTORY "${source}/" DESTINATION gpucoco_kernels)
