# Installs the C and C++ library for find_package(spotweld).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/spotweld)
write_basic_package_version_file(spotweld-config-version.cmake COMPATIBILITY SameMajorVersion)

# A Python build leaves it out of the wheel, and installs it only for `--component library`.
set(component COMPONENT library)
if(SPOTWELD_PYTHON)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
install(TARGETS spotweld EXPORT spotweld LIBRARY ${component})
install(DIRECTORY include/spotweld TYPE INCLUDE ${component})
if(SPOTWELD_WITH_CUDA)
  install(DIRECTORY ${SPOTWELD_GENERATED_INCLUDE}/spotweld TYPE INCLUDE ${component})
endif()
install(EXPORT spotweld FILE spotweld-config.cmake NAMESPACE spotweld:: DESTINATION ${package_dir}
  ${component})
install(FILES ${PROJECT_BINARY_DIR}/spotweld-config-version.cmake DESTINATION ${package_dir}
  ${component})
