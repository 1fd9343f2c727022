# Fails if LIBRARY lacks a function that a program with its soname may call. Each release adds its
# own to the list, and a new major version starts it again:
#   nm --dynamic --defined-only libspotweld.so | awk '$2 == "T" {print $3}' > abi_symbols.txt
execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/abi_symbols.txt released)
foreach(name IN LISTS released)
  if(NOT symbols MATCHES " T ${name}\n")
    message(SEND_ERROR "${name} is gone, which takes a new major version. Keep it as an overload.")
  endif()
endforeach()
