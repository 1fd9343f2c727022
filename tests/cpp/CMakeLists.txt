find_package(GTest)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "GoogleTest is missing. Install libgtest-dev (Debian, Ubuntu), "
    "gtest-devel (Fedora) or gtest (conda-forge).")
endif()
include(GoogleTest)

# Full optimization would take minutes to compile the tests, and save seconds in running them.
set(CMAKE_CXX_FLAGS_RELEASE "-Og -DNDEBUG")
set(CMAKE_CUDA_FLAGS_RELEASE "-Xcompiler=-Og -DNDEBUG")

# Compiles the files that match `pattern` as one, so that GoogleTest's headers are read once.
# CMake's own unity builds take CUDA files only from 3.31 on.
function(add_joined_tests joined pattern)
  file(GLOB files CONFIGURE_DEPENDS ${pattern})
  list(TRANSFORM files REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" text ${files})
  file(CONFIGURE OUTPUT ${joined} CONTENT "@text@" @ONLY)
  target_sources(spotweld_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${joined})
endfunction()

add_executable(spotweld_tests)
add_joined_tests(cpu_tests.cpp */*_test.cpp)
if(SPOTWELD_WITH_CUDA)
  add_joined_tests(gpu_tests.cu */*.cu)
endif()
include(c_api/ListFunctions.cmake)
set_target_properties(spotweld_tests PROPERTIES UNITY_BUILD OFF)
target_include_directories(spotweld_tests PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(spotweld_tests PRIVATE spotweld_objects GTest::gtest_main)

# Tests run side by side, and OpenMP threads that spin while idle can slow one a hundredfold.
gtest_discover_tests(spotweld_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60
  PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

# musl gives a thread this much. ASan's frames are several times as large.
if(NOT SPOTWELD_SANITIZE)
  add_test(NAME Cpu.RunsOnStacksOf128KB
    COMMAND sh -c "ulimit -s 128 && exec \"$0\" '--gtest_filter=-Cuda*'" $<TARGET_FILE:spotweld_tests>)
  set_tests_properties(Cpu.RunsOnStacksOf128KB PROPERTIES
    ENVIRONMENT "OMP_STACKSIZE=128K;OMP_WAIT_POLICY=passive")
endif()

# The example sees only the public headers and the shared library, as a user's program does.
add_executable(spotweld_example ${PROJECT_SOURCE_DIR}/examples/layernorm.cpp)
target_link_libraries(spotweld_example PRIVATE spotweld)
if(SPOTWELD_SANITIZE)
  target_link_options(spotweld_example PRIVATE -fsanitize=address,undefined)
endif()
add_test(NAME Example.Runs COMMAND spotweld_example)
set_tests_properties(Example.Runs PROPERTIES PASS_REGULAR_EXPRESSION "-1.342 -0.447 0.447 1.342")

if(SPOTWELD_WITH_CUDA)
  add_executable(spotweld_functor_example ${PROJECT_SOURCE_DIR}/examples/functor.cu)
  target_link_libraries(spotweld_functor_example PRIVATE spotweld)
  target_compile_options(spotweld_functor_example PRIVATE ${SPOTWELD_CUDA_FLAGS})
  add_test(NAME Example.FusesAFunctor COMMAND spotweld_functor_example)
  set_tests_properties(Example.FusesAFunctor PROPERTIES
    PASS_REGULAR_EXPRESSION "14.64 14.64 -inf" SKIP_REGULAR_EXPRESSION "needs a GPU")
endif()

# This program times the matmul's tilings for scripts/fit_tile_model.py. It is built with the tests
# so that it keeps compiling.
if(SPOTWELD_WITH_CUDA)
  add_executable(spotweld_tile_sweep tile_sweep.cu)
  target_link_libraries(spotweld_tile_sweep PRIVATE spotweld_objects)
endif()

foreach(language C Cpp Rust)
  set(name Example.RunsIn${language}AgainstTheInstalledLibrary)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DLANGUAGE=${language}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DVERSION=${PROJECT_VERSION}
    -DPREFIX=${CMAKE_CURRENT_BINARY_DIR}/installed/${language} -DSANITIZE=${SPOTWELD_SANITIZE}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/library/check_installed.cmake)
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped: ")
endforeach()

add_test(NAME CApi.HasEveryFunctionOfCpp COMMAND ${CMAKE_COMMAND}
  -DNM=${CMAKE_NM} -DSOURCE=${PROJECT_SOURCE_DIR} -DLIBRARY=$<TARGET_FILE:spotweld>
  -P ${CMAKE_CURRENT_SOURCE_DIR}/library/check_c_api.cmake)

add_test(NAME Sources.IncludeOnlyEarlierFolders COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/library/check_include_order.cmake)

function(add_exports_test name target)
  add_test(NAME ${name}.ExportsOnlyItsOwnSymbolsAndNeedsNoFramework COMMAND ${CMAKE_COMMAND}
    -DNM=${CMAKE_NM} -DOBJDUMP=${CMAKE_OBJDUMP} -DLIBRARY=$<TARGET_FILE:${target}> ${ARGN}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/library/check_exports.cmake)
endfunction()
add_exports_test(Library spotweld -DEXPECTED=spotweld_rmsnorm
  -DSONAME=libspotweld.so.${PROJECT_VERSION_MAJOR})
add_test(NAME Library.KeepsTheFunctionsOfItsMajorVersion COMMAND ${CMAKE_COMMAND}
  -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:spotweld> -P ${CMAKE_CURRENT_SOURCE_DIR}/library/check_abi.cmake)
if(SPOTWELD_PYTHON)
  add_exports_test(PythonModule spotweld_ffi -DEXPECTED=__tvm_ffi_rmsnorm)
endif()

# The sanitizer build is unoptimized, so it inlines too little for this check.
if(TARGET spotweld_cpu_Avx2 AND NOT SPOTWELD_SANITIZE)
  foreach(isa Avx2 Avx512)
    add_test(NAME CpuBuilds.${isa}SharesNoFunction COMMAND ${CMAKE_COMMAND}
      -DNM=${CMAKE_NM} -DISA=${isa} "-DOBJECTS=$<TARGET_OBJECTS:spotweld_cpu_${isa}>"
      -P ${CMAKE_CURRENT_SOURCE_DIR}/library/check_isa_symbols.cmake)
  endforeach()
endif()
