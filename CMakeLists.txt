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

# The library's code, linked into the shared library, the Python module and the tests alike.
add_library(spotweld_objects OBJECT
  src/activation/activation.cpp
  src/attention/dense.cpp
  src/bindings/capi.cpp
  src/bindings/capi_activation.cpp
  src/bindings/capi_call.cpp
  src/bindings/capi_dsa.cpp
  src/bindings/capi_dsa_block.cpp
  src/bindings/capi_gemm.cpp
  src/bindings/capi_info.cpp
  src/bindings/capi_latent.cpp
  src/bindings/capi_norm.cpp
  src/bindings/capi_quant.cpp
  src/bindings/capi_rope.cpp
  src/bindings/capi_sampling.cpp
  src/core/check.cpp
  src/core/fault.cpp
  src/core/indices.cpp
  src/core/overlap.cpp
  src/core/rows.cpp
  src/core/tensor.cpp
  src/core/views.cpp
  src/dsa/attention.cpp
  src/dsa/entry_points.cpp
  src/dsa/head_linear.cpp
  src/dsa/indexer.cpp
  src/dsa/kernel_table.cpp
  src/dsa/latent.cpp
  src/dsa/layer.cpp
  src/dsa/layer_sizes.cpp
  src/dsa/paged_cache.cpp
  src/dsa/paging.cpp
  src/dsa/select.cpp
  src/gemm/linear.cpp
  src/gemm/scaled_mm.cpp
  src/gemm/scaled_operands.cpp
  src/gemm/tiling.cpp
  src/gpu/check.cpp
  src/gpu/path.cpp
  src/info/info.cpp
  src/norm/norm.cpp
  src/quant/encoded.cpp
  src/quant/fnuz.cpp
  src/quant/fp8_blocks.cpp
  src/quant/global_scale.cpp
  src/quant/quant.cpp
  src/quant/rewrite.cpp
  src/rope/rope.cpp
  src/rope/rope_tables.cpp
  src/sampling/sampling.cpp
  src/simd/fork.cpp
  src/simd/isa.cpp
  src/simd/threads.cpp
  src/softmax/softmax.cpp)
target_link_libraries(spotweld_objects PUBLIC spotweld_internal)

spotweld_add_cpu_kernels(spotweld_objects
  src/activation/activation_cpu.cpp
  src/dsa/attention_cpu.cpp
  src/dsa/indexer_cpu.cpp
  src/dsa/latent_cpu.cpp
  src/dsa/prepare_cpu.cpp
  src/dsa/select_cpu.cpp
  src/gemm/linear_cpu.cpp
  src/gemm/scaled_mm_cpu.cpp
  src/norm/norm_cpu.cpp
  src/quant/fp8_cpu.cpp
  src/quant/quant_cpu.cpp
  src/rope/rope_cpu.cpp
  src/sampling/sampling_cpu.cpp
  src/softmax/softmax_cpu.cpp)

if(SPOTWELD_WITH_CUDA)
  target_sources(spotweld_objects PRIVATE
    src/activation/activation_streaming.cu
    src/attention/dense_hopper.cu
    src/dsa/attention_hopper.cu
    src/dsa/attention_merge.cu
    src/dsa/attention_mma.cu
    src/dsa/attention_scalar.cu
    src/dsa/index_scores_warps.cu
    src/dsa/index_write_blocks.cu
    src/dsa/latent_gather_warps.cu
    src/dsa/latent_write_warps.cu
    src/dsa/prepare_blocks.cu
    src/dsa/select_blocks.cu
    src/gemm/linear_cuda.cpp
    src/gemm/linear_hopper.cu
    src/gemm/linear_portable.cu
    src/gemm/linear_scalar.cu
    src/gemm/linear_skinny.cu
    src/gemm/scaled_cuda.cu
    src/gemm/scaled_hopper.cu
    src/gemm/scaled_hopper_quantized.cu
    src/gemm/scaled_naive.cu
    src/gemm/scaled_portable.cu
    src/gemm/scaled_skinny.cu
    src/gpu/queue.cu
    src/gpu/tma.cu
    src/norm/norm_looped.cu
    src/norm/norm_resident.cu
    src/norm/norm_resident_block_scaled.cu
    src/norm/norm_resident_fp8.cu
    src/quant/dequantize_streaming.cu
    src/quant/quantize_streaming.cu
    src/quant/quantize_tiles.cu
    src/quant/raise_scales.cu
    src/quant/rewrite_strided.cu
    src/rope/rope_staged.cu
    src/rope/rope_tables.cu
    src/sampling/sampling_cluster.cu
    src/softmax/softmax_columns.cu
    src/softmax/softmax_rows.cu)
else()
  target_sources(spotweld_objects PRIVATE src/gpu/queue_absent.cpp)
endif()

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
  add_library(spotweld_ffi MODULE
    src/bindings/ffi.cpp
    src/bindings/ffi_activation.cpp
    src/bindings/ffi_attention.cpp
    src/bindings/ffi_dsa.cpp
    src/bindings/ffi_dsa_block.cpp
    src/bindings/ffi_gemm.cpp
    src/bindings/ffi_info.cpp
    src/bindings/ffi_norm.cpp
    src/bindings/ffi_quant.cpp
    src/bindings/ffi_rope.cpp
    src/bindings/ffi_sampling.cpp
    src/bindings/ffi_softmax.cpp)
  target_link_libraries(spotweld_ffi PRIVATE spotweld_objects tvm_ffi::shared)
  spotweld_limit_exports(spotweld_ffi)
  install(TARGETS spotweld_ffi LIBRARY DESTINATION spotweld)
endif()
include(cmake/Install.cmake)

if(SPOTWELD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
