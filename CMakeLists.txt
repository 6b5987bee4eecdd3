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

add_library(kernels SHARED "${source}/host/library.cpp")
target_include_directories(kernels PRIVATE "${source}" "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_features(kernels PRIVATE cxx_std_20)
target_link_libraries(kernels PRIVATE Threads::Threads)
set_target_properties(kernels PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden
                                         WINDOWS_EXPORT_ALL_SYMBOLS ON)

# A fused multiply-add would change the last bit of an IoU. MSVC makes none, and assumes nothing about aliasing.
if(NOT MSVC)
  target_compile_options(kernels PRIVATE -ffp-contract=off -fno-strict-aliasing -Wall -Wno-unknown-pragmas)
endif()

# These instructions are NumPy's own baseline on x86-64. The target is asked, since it may not be this machine.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  target_compile_options(kernels PRIVATE -mpopcnt -msse4.2)
endif()

# Windows does not have MinGW's C++ runtime.
if(MINGW)
  target_link_options(kernels PRIVATE -static)
endif()

install(TARGETS kernels LIBRARY DESTINATION gpucoco_kernels RUNTIME DESTINATION gpucoco_kernels)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/__init__.py" DESTINATION gpucoco_kernels)
install(DIRECTORY "${source}/" DESTINATION gpucoco_kernels)
