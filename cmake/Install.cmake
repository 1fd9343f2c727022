# Installs the C++ library for find_package(spotweld).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/spotweld)
write_basic_package_version_file(spotweld-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS spotweld EXPORT spotweld)
install(DIRECTORY include/spotweld TYPE INCLUDE)
install(EXPORT spotweld FILE spotweld-config.cmake NAMESPACE spotweld:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/spotweld-config-version.cmake DESTINATION ${package_dir})
