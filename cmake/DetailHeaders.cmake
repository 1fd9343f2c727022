# gemm_functor.cuh has users compile some of the library's own headers. This copies them to
# include/spotweld/detail in the build tree, under names that cannot collide with a user's.
set(SPOTWELD_GENERATED_INCLUDE ${PROJECT_BINARY_DIR}/include)

block()
  set(own_include "#include \"([a-z_]+/[a-z0-9_/]+\\.(hpp|cuh))\"")
  set(pending gemm/scaled_functor.cuh)
  while(pending)
    list(POP_FRONT pending header)
    set(source ${PROJECT_SOURCE_DIR}/src/${header})
    if(header IN_LIST copied OR NOT EXISTS ${source})
      continue()
    endif()
    list(APPEND copied ${header})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})

    file(READ ${source} text)
    string(REGEX MATCHALL "${own_include}" includes "${text}")
    list(TRANSFORM includes REPLACE "${own_include}" "\\1")
    list(APPEND pending ${includes})
    string(REGEX REPLACE "${own_include}" "#include \"spotweld/detail/\\1\"" text "${text}")
    string(REPLACE "spotweld/detail/spotweld/" "spotweld/" text "${text}")
    string(REPLACE "SPOTWELD_WITH_CUDA" "true" text "${text}")
    string(REPLACE "SPOTWELD_VERSION" "\"${PROJECT_VERSION}\"" text "${text}")
    file(CONFIGURE OUTPUT ${SPOTWELD_GENERATED_INCLUDE}/spotweld/detail/${header}
      CONTENT "@text@" @ONLY)
  endwhile()
endblock()

target_include_directories(spotweld INTERFACE $<BUILD_INTERFACE:${SPOTWELD_GENERATED_INCLUDE}>)
target_compile_options(spotweld INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
