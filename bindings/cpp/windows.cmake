# Windows: the libraries are cargo's own. Its DLL exports only nys_*, and COFF has no partial link that could hide the
# archive's other symbols.

set(system_libraries kernel32 ntdll userenv ws2_32 dbghelp)
cmake_path(GET cargo_import_library FILENAME import_library_name)
cmake_path(GET cargo_archive FILENAME archive_name)
# With MSVC this is nystep.dll, because -lnystep is the static nystep.lib.
string(REGEX REPLACE "^lib|\\.dll\\.a$|\\.lib$" "" pkg_config_library "${import_library_name}")

include("${CMAKE_CURRENT_LIST_DIR}/nystepImport.cmake")
nystep_import_libraries(nystep_ "${PROJECT_SOURCE_DIR}/include" "${cargo_dll}" "${cargo_import_library}"
                        "${cargo_archive}" "${system_libraries}" GLOBAL)
add_dependencies(nystep_shared nystep_cargo)
add_dependencies(nystep_static nystep_cargo)

if(NYSTEP_INSTALL OR NYSTEP_INSTALL_RUNTIME)
  install(IMPORTED_RUNTIME_ARTIFACTS nystep_shared)
endif()
if(NYSTEP_INSTALL)
  install(FILES "${cargo_import_library}" "${cargo_archive}" TYPE LIB)
  include(CMakePackageConfigHelpers)
  set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/nystep")
  configure_package_config_file("${CMAKE_CURRENT_LIST_DIR}/nystepTargets.cmake.in" nystepTargets.cmake
    INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_BINDIR CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR
    NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
  install(FILES "${CMAKE_CURRENT_LIST_DIR}/nystepImport.cmake" "${PROJECT_BINARY_DIR}/nystepTargets.cmake"
          DESTINATION "${package_dir}")
endif()
