cmake_minimum_required(VERSION 3.25)
project(spotweld VERSION 0.4.0 LANGUAGES CXX)

set(SPOTWELD_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if nvcc is found), ON or OFF")
set(SPOTWELD_CUDA_ARCHS "" CACHE STRING "Such as \"80 90a 80-ptx\"; empty means this machine's GPUs")
option(SPOTWELD_PYTHON "Build the Python package's native module" OFF)
option(SPOTWELD_TESTS "Build the C++ tests and examples" OFF)
option(SPOTWELD_WERROR "Treat warnings as errors" OFF)
option(SPOTWELD_SANITIZE "Build with ASan and UBSan" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Cuda.cmake)
include(cmake/CpuKernels.cmake)
include(cmake/Exports.cmake)
include(cmake/Sources.cmake)

# The library's code, linked into the shared library, the Python module and the tests alike.
add_library(spotweld_objects OBJECT ${SPOTWELD_HOST_SOURCES} ${SPOTWELD_GPU_SOURCES})
set_target_properties(spotweld_objects PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(spotweld_objects PUBLIC spotweld_internal)
spotweld_add_cpu_kernels(spotweld_objects ${SPOTWELD_CPU_KERNELS})

set_property(SOURCE src/info/info.cpp PROPERTY COMPILE_DEFINITIONS
  SPOTWELD_VERSION="${PROJECT_VERSION}"
  SPOTWELD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  SPOTWELD_CUDA_VERSION="${SPOTWELD_CUDA_VERSION}"
  SPOTWELD_CUDA_ARCHS="${SPOTWELD_BUILT_ARCHS}")

add_library(spotweld SHARED)
add_library(spotweld::spotweld ALIAS spotweld)
target_link_libraries(spotweld PRIVATE spotweld_objects)
target_compile_features(spotweld PUBLIC cxx_std_20)
target_include_directories(spotweld PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
# Releases of one major version only add to the C and C++ interfaces, so they share a soname.
set_target_properties(spotweld PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
spotweld_limit_exports(spotweld)
if(SPOTWELD_WITH_CUDA)
  include(cmake/DetailHeaders.cmake)
endif()

if(SPOTWELD_PYTHON)
  find_package(Python COMPONENTS Interpreter REQUIRED)
  execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
    OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(tvm_ffi CONFIG REQUIRED)
  add_library(spotweld_ffi MODULE ${SPOTWELD_FFI_SOURCES})
  # Most of a binding's compile time goes to TVM FFI's headers, so they are compiled as one file.
  set_target_properties(spotweld_ffi PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_link_libraries(spotweld_ffi PRIVATE spotweld_objects tvm_ffi::shared)
  spotweld_limit_exports(spotweld_ffi)
  install(TARGETS spotweld_ffi LIBRARY DESTINATION spotweld)
endif()
include(cmake/Install.cmake)

if(SPOTWELD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
