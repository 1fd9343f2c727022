# Finds the sources under src/. A file's name says how it is built, so no list needs an edit.

function(spotweld_find_sources result)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${found} PARENT_SCOPE)

  # A build with CMAKE_UNITY_BUILD joins the sources of each top-level folder into one file.
  foreach(source IN LISTS found)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/src ${source})
    string(REGEX REPLACE "/.*" "" folder ${path})
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${folder})
  endforeach()
endfunction()

spotweld_find_sources(SPOTWELD_CPU_KERNELS *_cpu.cpp)  # Once for each instruction set.
spotweld_find_sources(SPOTWELD_FFI_SOURCES bindings/ffi/*.cpp)  # Only in the Python module.
spotweld_find_sources(with_cuda *.cu *_cuda.cpp)
spotweld_find_sources(without_cuda *_absent.cpp)
spotweld_find_sources(SPOTWELD_HOST_SOURCES *.cpp)
list(REMOVE_ITEM SPOTWELD_HOST_SOURCES
  ${SPOTWELD_CPU_KERNELS} ${SPOTWELD_FFI_SOURCES} ${with_cuda} ${without_cuda})

if(SPOTWELD_WITH_CUDA)
  set(SPOTWELD_GPU_SOURCES ${with_cuda})
else()
  set(SPOTWELD_GPU_SOURCES ${without_cuda})
endif()
