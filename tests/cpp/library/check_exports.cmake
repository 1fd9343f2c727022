# Fails if LIBRARY exports a symbol that is not Spotweld's, lacks the export EXPECTED, or needs a
# library of PyTorch's, Python's or CUDA's.
execute_process(COMMAND ${NM} --dynamic --defined-only --demangle ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
foreach(name ${EXPECTED} "typeinfo for spotweld::DeviceError")
  if(NOT symbols MATCHES " ${name}\n")
    message(FATAL_ERROR "${LIBRARY} does not export ${name}.")
  endif()
endforeach()

set(own "(spotweld_|__tvm_ffi_|((typeinfo|typeinfo name|vtable) for )?spotweld::)")
string(REGEX REPLACE "[0-9a-f]+ [A-Za-z] ${own}[^\n]*\n" "" foreign "${symbols}")
if(NOT foreign STREQUAL "")
  message(FATAL_ERROR "${LIBRARY} exports symbols that are not Spotweld's:\n${foreign}")
endif()

execute_process(COMMAND ${OBJDUMP} --private-headers ${LIBRARY}
  OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED +[^\n]+" needed "${headers}")
if(NOT needed OR needed MATCHES " lib(torch|c10|python|cu|nv)")
  message(FATAL_ERROR "${LIBRARY} must need no PyTorch, Python or CUDA library: ${needed}")
endif()

# Programs that were linked against any release of this major version ask the loader for this name.
if(SONAME AND NOT headers MATCHES "SONAME +${SONAME}\n")
  message(FATAL_ERROR "The soname of ${LIBRARY} must be ${SONAME}.")
endif()
