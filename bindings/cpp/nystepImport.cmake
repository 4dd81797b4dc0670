# Defines the imported targets `${prefix}shared` and `${prefix}static` on Windows, in the build and once installed.
# Further arguments go to add_library.
function(nystep_import_libraries prefix include_directory dll import_library archive system_libraries)
  add_library(${prefix}shared SHARED IMPORTED ${ARGN})
  set_target_properties(${prefix}shared PROPERTIES IMPORTED_LOCATION "${dll}" IMPORTED_IMPLIB "${import_library}")
  add_library(${prefix}static STATIC IMPORTED ${ARGN})
  set_target_properties(${prefix}static PROPERTIES
    IMPORTED_LOCATION "${archive}" INTERFACE_LINK_LIBRARIES "${system_libraries}")
  set_target_properties(${prefix}shared ${prefix}static PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${include_directory}" INTERFACE_COMPILE_FEATURES cxx_std_17)
endfunction()
