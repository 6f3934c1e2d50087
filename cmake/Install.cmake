# What `cmake --install` lays down: the library, its headers, the program, and a package for find_package(regraft).

include(CMakePackageConfigHelpers)

# Before 1.0, a minor release may change the binary interface.
set_target_properties(regraft PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# The program finds the library wherever the installed tree is moved.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(regraft_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib} EXPORT_NAME cli)

install(TARGETS regraft regraft_cli EXPORT regraft)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/regraft TYPE INCLUDE)

# The headers need only the standard library, so the exported targets are the whole package.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/regraft)
install(EXPORT regraft NAMESPACE regraft:: FILE regraft-config.cmake DESTINATION ${package_dir})
# A project that asks for an earlier minor release is compiled again, so the binary interface does not matter to it.
write_basic_package_version_file(regraft-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/regraft-config-version.cmake DESTINATION ${package_dir})
