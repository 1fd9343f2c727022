# Defines spotweld_internal: the include paths and flags of everything that this project compiles.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(SPOTWELD_CCACHE ccache)
if(SPOTWELD_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${SPOTWELD_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SPOTWELD_CCACHE})
endif()

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "OpenMP is missing. It comes with g++; for clang, install libomp-dev.")
endif()

add_library(spotweld_internal INTERFACE)
target_include_directories(spotweld_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(spotweld_internal INTERFACE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(spotweld_internal INTERFACE LINKER:--exclude-libs,ALL,-Bsymbolic-functions)

# Contraction is off so that only the multiply-adds written in the source are fused.
set(cxx_flags -Wall -Wextra -ffp-contract=off -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # g++ clears and copies a view with `rep` instructions, whose start-up is a sixth of validation.
  list(APPEND cxx_flags -mstringop-strategy=libcall)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND cxx_flags -Wunused-const-variable=1)  # clang's -Wall includes it.
endif()
if(SPOTWELD_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(SPOTWELD_SANITIZE)
  # The instrumented kernels take three times as long to compile with any optimization.
  list(APPEND cxx_flags -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(spotweld_internal INTERFACE -fsanitize=address,undefined)
endif()
target_compile_options(spotweld_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
