# Decides whether to build the CUDA back end (SPOTWELD_WITH_CUDA), and for which GPUs.

# What the name `release` stands for. Code with no `a` also runs on the later GPUs of its major
# version, such as sm_89, sm_103 and sm_121. Hopper needs the `a` for its matmul instructions.
set(SPOTWELD_RELEASE_ARCHS 80 90a 100 120)

# The GPUs in this machine, or Hopper if it has none.
function(spotweld_local_archs result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  set(archs "")
  foreach(capability IN LISTS capabilities)
    string(REPLACE "." "" arch ${capability})
    if(arch GREATER_EQUAL 90)
      list(APPEND archs ${arch}a)
    elseif(arch GREATER_EQUAL 80)
      list(APPEND archs ${arch})
    endif()
  endforeach()
  if(NOT archs)
    set(archs 90a)
  endif()
  list(REMOVE_DUPLICATES archs)
  set(${result} ${archs} PARENT_SCOPE)
endfunction()

set(SPOTWELD_WITH_CUDA OFF)
if(SPOTWELD_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
    PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
  if(CMAKE_CUDA_COMPILER)
    set(SPOTWELD_WITH_CUDA ON)
  elseif(SPOTWELD_CUDA STREQUAL "AUTO")
    message(WARNING "No nvcc was found, so this build is CPU-only.")
  else()
    message(FATAL_ERROR "No nvcc was found. Install the CUDA toolkit, 12.8 or later.")
  endif()
endif()
target_compile_definitions(spotweld_internal INTERFACE
  SPOTWELD_WITH_CUDA=$<BOOL:${SPOTWELD_WITH_CUDA}>)
if(NOT SPOTWELD_WITH_CUDA)
  return()
endif()

# CMake 3.25.1 can spell neither sm_90a nor CUDA C++20, so those flags are written out below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(SPOTWELD_CUDA_VERSION ${CMAKE_CUDA_COMPILER_VERSION})
if(SPOTWELD_CUDA_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "Found CUDA ${SPOTWELD_CUDA_VERSION}. Install 12.8 or later, "
    "or build for the CPU alone with SPOTWELD_CUDA=OFF.")
endif()

string(REGEX MATCHALL "[^ ,;]+" archs "${SPOTWELD_CUDA_ARCHS}")
if(NOT archs)
  spotweld_local_archs(archs)
endif()
# Ada runs the code for 80, which cannot use its FP8 tensor cores. Only this file gains much from
# them, so a release compiles it for 89 as well. The driver picks the best code for each file.
if("release" IN_LIST archs AND NOT "89" IN_LIST archs)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/gemm/sm80/scaled_sm80.cu APPEND PROPERTY
    COMPILE_OPTIONS -gencode=arch=compute_89,code=sm_89)
endif()
list(TRANSFORM archs REPLACE "^release$" "${SPOTWELD_RELEASE_ARCHS}")
list(REMOVE_DUPLICATES archs)
list(JOIN archs " " SPOTWELD_BUILT_ARCHS)
message(STATUS "Spotweld's CUDA architectures: ${SPOTWELD_BUILT_ARCHS}")

set(SPOTWELD_CUDA_FLAGS -std=c++20 -Xcompiler=-Wall)
foreach(arch IN LISTS archs)
  if(NOT arch MATCHES "^([0-9]+)[af]?(-ptx)?$" OR CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "SPOTWELD_CUDA_ARCHS: expected `release` or architectures from 80 up, "
      "such as \"80 90a 80-ptx\", got \"${arch}\".")
  elseif(arch MATCHES "^(.+)-ptx$")
    list(APPEND SPOTWELD_CUDA_FLAGS
      -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  else()
    list(APPEND SPOTWELD_CUDA_FLAGS -gencode=arch=compute_${arch},code=sm_${arch})
  endif()
endforeach()
if(SPOTWELD_WERROR)
  list(APPEND SPOTWELD_CUDA_FLAGS --Werror=all-warnings -Xcompiler=-Werror)
endif()
target_compile_options(spotweld_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:${SPOTWELD_CUDA_FLAGS};--expt-relaxed-constexpr;--fmad=false>")
