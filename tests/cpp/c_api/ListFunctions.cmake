# Writes c_functions.inc, which names every C function that takes a pointer to one of our structs.
# The test of null arguments includes it, and so covers a new function without an edit.
block()
  file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/spotweld/c/*.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
  execute_process(COMMAND ${CMAKE_COMMAND} -E cat ${headers}
    OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "SpotweldStatus[ \n]+spotweld_[a-z0-9_]+\\([^)]*const Spotweld[A-Za-z]+\\*"
    functions "${text}")
  list(TRANSFORM functions REPLACE "^SpotweldStatus[ \n]+([a-z0-9_]+).*" "\\1")
  list(JOIN functions ",\n" functions)
  file(CONFIGURE OUTPUT c_functions.inc CONTENT "@functions@\n" @ONLY)
endblock()
