# Fails if a public C++ function has no C function that LIBRARY exports and a test calls.
cmake_minimum_required(VERSION 3.25)

function(read_all result pattern)
  file(GLOB files ${SOURCE}/${pattern})
  execute_process(COMMAND ${CMAKE_COMMAND} -E cat ${files}
    OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

read_all(headers include/spotweld/*.hpp)
read_all(tests tests/cpp/c_api/capi_*_test.cpp)
execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)

string(REGEX MATCHALL "\nSPOTWELD_API [^(;]+\\(" functions "${headers}")
list(TRANSFORM functions REPLACE ".*[ \n]([a-z0-9_]+)\\($" "\\1")
if(NOT "rmsnorm" IN_LIST functions)
  message(FATAL_ERROR "The headers' declarations were not understood: ${functions}")
endif()

# C has no overloads, so each one after the first needs a name here.
set(overloads_of_scaled_mm scaled_mm_quantized)
set(overloads_of_sample sample_adjusted)
set(overloads_of_sample_with_info sample_adjusted_with_info)

foreach(name IN LISTS functions)
  set(twin ${name})
  if(name IN_LIST seen)
    list(POP_FRONT overloads_of_${name} twin)
  endif()
  list(APPEND seen ${name})
  if(NOT symbols MATCHES " T spotweld_${twin}\n")
    message(SEND_ERROR "A C++ function `${name}` has no C function.")
  elseif(NOT tests MATCHES "spotweld_${twin}\\(")
    message(SEND_ERROR "No test calls spotweld_${twin}.")
  endif()
endforeach()
