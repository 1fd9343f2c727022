# Installs the library from BUILD under PREFIX, then builds the project in EXAMPLE against that copy
# alone, and runs it.
file(REMOVE_RECURSE ${PREFIX})
set(quietly OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --component library --prefix ${PREFIX}
  ${quietly})
# Warnings are left out for a system header, which is what an imported target's would be.
execute_process(COMMAND ${CMAKE_COMMAND} -S ${EXAMPLE} -B ${PREFIX}/example
  -DCMAKE_PREFIX_PATH=${PREFIX} -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
  "-DCMAKE_C_FLAGS=-Wall -Wextra -Wpedantic -Werror ${FLAGS}" ${quietly})
execute_process(COMMAND ${CMAKE_COMMAND} --build ${PREFIX}/example COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${PREFIX}/example/dsa_step OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)

set(rms "rms (0\\.99|1\\.0[01])\n")
if(NOT output MATCHES "^slot 0: ${rms}slot 190: ${rms}slot 191: ${rms}$")
  message(FATAL_ERROR "The example printed:\n${output}")
endif()
