# The installed package, except for its libraries and nystepTargets.cmake, which unix.cmake and windows.cmake install.
# Each path in it is relative to the file that names it, so the prefix can be moved.
include(CMakePackageConfigHelpers)

install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/nystep")

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/nystep")
write_basic_package_version_file(nystepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES bindings/cpp/nystepConfig.cmake "${PROJECT_BINARY_DIR}/nystepConfigVersion.cmake"
        DESTINATION "${package_dir}")

file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN system_libraries " -l" system_flags)
configure_file(bindings/cpp/nystep.pc.in nystep.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/nystep.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
