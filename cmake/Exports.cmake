# Has a shared library export only Spotweld's own symbols.
function(spotweld_limit_exports target)
  set(script ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  # `nodelete`, since dlclose would otherwise unmap the OpenMP runtime under its waiting threads.
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script}" LINKER:-z,nodelete)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()
