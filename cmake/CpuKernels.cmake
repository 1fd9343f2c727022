# Compiles CPU kernels once per instruction set, and adds the objects to whatever links `target`.
# src/simd/isa.cpp checks for the same processor features that the flags here turn on.
function(spotweld_add_cpu_kernels target)
  set(isas Baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas Avx2 Avx512)
    set(Avx2_flags -mavx2 -mfma -mf16c)
    set(Avx512_flags ${Avx2_flags} -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  endif()
  foreach(isa IN LISTS isas)
    add_library(spotweld_cpu_${isa} OBJECT ${ARGN})
    set_target_properties(spotweld_cpu_${isa} PROPERTIES UNITY_BUILD_MODE GROUP)
    target_link_libraries(spotweld_cpu_${isa} PRIVATE spotweld_internal)
    target_compile_definitions(spotweld_cpu_${isa} PRIVATE SPOTWELD_ISA=k${isa})
    # Neither math flag changes a result; they let loops with selects and square roots vectorize.
    target_compile_options(spotweld_cpu_${isa} PRIVATE
      -fno-trapping-math -fno-math-errno ${${isa}_flags})
    if(NOT SPOTWELD_SANITIZE)
      # A call must fit a stack of 128 KB, with room for its caller. ASan's frames are larger.
      target_compile_options(spotweld_cpu_${isa} PRIVATE -Wframe-larger-than=81920)
    endif()
    target_sources(${target} INTERFACE $<TARGET_OBJECTS:spotweld_cpu_${isa}>)
  endforeach()
endfunction()
