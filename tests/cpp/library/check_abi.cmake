# Fails if LIBRARY lacks a function that a program with its soname may call. Each release adds its
# public ones to abi_symbols.txt, as `nm --dynamic` names them. A new major version starts again.
execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/abi_symbols.txt released)
foreach(name IN LISTS released)
  if(NOT symbols MATCHES " T ${name}\n")
    message(SEND_ERROR "${name} is gone, which takes a new major version. Keep it as an overload.")
  endif()
endforeach()
