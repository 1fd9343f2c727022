# Installs the library from BUILD under PREFIX, then builds a project in LANGUAGE (C, Cpp or Rust)
# against that copy alone, and runs it.
cmake_minimum_required(VERSION 3.25)
set(quietly OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)

function(build_project folder compiler)
  set(flags "-Wall -Wextra -Wpedantic -Werror")
  if(SANITIZE)
    string(APPEND flags " -fsanitize=address,undefined")
  endif()
  # Warnings are left out for a system header, which is what an imported target's would be.
  execute_process(COMMAND ${CMAKE_COMMAND} -S ${SOURCE}/${folder} -B ${PREFIX}/project
    -DCMAKE_PREFIX_PATH=${PREFIX} -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
    -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON
    --no-warn-unused-cli "-DCMAKE_${compiler}_FLAGS=${flags}" ${quietly})
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${PREFIX}/project COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(expect_output pattern)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE status)
  if(NOT status EQUAL 0 OR NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "${ARGN} ended with ${status}, and printed:\n${output}")
  endif()
endfunction()

if(LANGUAGE STREQUAL Rust)
  find_program(cargo cargo PATHS $ENV{HOME}/.cargo/bin)
  if(SANITIZE)
    message("Skipped: a Rust program does not load the sanitizers' runtime first, as ASan needs.")
    return()
  elseif(NOT cargo AND "$ENV{SPOTWELD_REQUIRE_CARGO}")
    message(FATAL_ERROR "SPOTWELD_REQUIRE_CARGO is set, but cargo is missing.")
  elseif(NOT cargo)
    message("Skipped: cargo is neither on PATH nor in ~/.cargo/bin.")
    return()
  endif()
endif()

file(REMOVE_RECURSE ${PREFIX})
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --component library --prefix ${PREFIX}
  ${quietly})

set(tokens "row 0: token 7\nrow 1: token 300\nrow 2: token 42\n")
if(LANGUAGE STREQUAL C)
  build_project(examples/c C)
  set(rms "rms (0\\.99|1\\.0[01])\n")
  expect_output("^slot 0: ${rms}slot 190: ${rms}slot 191: ${rms}$" ${PREFIX}/project/dsa_step)
  expect_output("^${tokens}$" ${PREFIX}/project/lm_head)
elseif(LANGUAGE STREQUAL Cpp)
  build_project(tests/cpp/library/installed CXX)
  expect_output("^1 -1\nrmsnorm: eps must be [^\n]+\nDeviceError\n${VERSION}\n$"
    ${PREFIX}/project/consumer)
else()
  set(ENV{SPOTWELD_PREFIX} ${PREFIX})
  expect_output("${tokens}refused: rmsnorm: " ${cargo} run --quiet --offline --locked
    --manifest-path ${SOURCE}/examples/rust/Cargo.toml --target-dir ${PREFIX}/project)
endif()
