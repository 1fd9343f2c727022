# Fails if a build for one instruction set defines a weak function without that set in its name.
# The linker could give such a function to every build, and an older processor would trap on it.
execute_process(COMMAND ${NM} --defined-only --demangle ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " W [^\n]+" weak "${symbols}")
# nm leaves a name mangled if its lambdas nest too deeply.
list(FILTER weak EXCLUDE REGEX "k${ISA}::|4simd[0-9]k${ISA}|__clang_call_terminate")
if(weak)
  list(JOIN weak "\n" weak)
  message(FATAL_ERROR "Mark these SPOTWELD_INLINE, or keep them out of the CPU kernels:\n${weak}")
endif()
