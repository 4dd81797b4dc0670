# Linux and macOS: both libraries are linked from one object, in which only nys_* is global.

set(compiler_flags "")
if(APPLE)
  string(REGEX REPLACE "-.*" "" architecture "${target_triple}")
  string(REPLACE aarch64 arm64 architecture "${architecture}")
  set(object_format mach-o)
  set(compiler_flags -arch ${architecture})
  set(system_libraries iconv)
  set(shared_link_options LINKER:-dead_strip)
else()
  set(object_format elf)
  set(system_libraries pthread m dl)
  set(shared_link_options LINKER:-z,defs LINKER:-z,relro,-z,now LINKER:--gc-sections)
endif()
if(CMAKE_C_COMPILER_TARGET AND CMAKE_C_COMPILE_OPTIONS_TARGET)
  list(APPEND compiler_flags "${CMAKE_C_COMPILE_OPTIONS_TARGET}${CMAKE_C_COMPILER_TARGET}")
endif()
set(pkg_config_library nystep)

set(localize_symbols "${CMAKE_CURRENT_LIST_DIR}/localize-symbols")
set(object "${PROJECT_BINARY_DIR}/nystep.o")
add_custom_command(OUTPUT "${object}"
  COMMAND bash "${localize_symbols}" ${object_format} "${cargo_archive}" "${object}"
          "${CMAKE_C_COMPILER}" ${compiler_flags}
  DEPENDS nystep_cargo "${cargo_archive}" "${localize_symbols}"
  VERBATIM)
# One target owns the object, or a parallel build would build it once for each library.
add_custom_target(nystep_object DEPENDS "${object}")

foreach(kind IN ITEMS shared static)
  string(TOUPPER ${kind} type)
  add_library(nystep_${kind} ${type} "${object}")
  add_dependencies(nystep_${kind} nystep_object)
  set_target_properties(nystep_${kind} PROPERTIES OUTPUT_NAME nystep EXPORT_NAME ${kind} LINKER_LANGUAGE C)
  target_include_directories(nystep_${kind} INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_compile_features(nystep_${kind} INTERFACE cxx_std_17)
  target_link_libraries(nystep_${kind} PRIVATE ${system_libraries})
endforeach()
# The ABI only grows, so the soname is independent of the version.
set_target_properties(nystep_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_options(nystep_shared PRIVATE ${shared_link_options})

if(NYSTEP_INSTALL)
  install(TARGETS nystep_shared nystep_static EXPORT nystep)
  install(EXPORT nystep NAMESPACE nystep:: FILE nystepTargets.cmake DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/nystep")
elseif(NYSTEP_INSTALL_RUNTIME)
  install(TARGETS nystep_shared LIBRARY NAMELINK_SKIP OPTIONAL)
endif()

# The parent project's installed programs find the library through a path relative to themselves.
if(NYSTEP_INSTALL_RUNTIME AND NOT PROJECT_IS_TOP_LEVEL AND NOT CMAKE_SKIP_RPATH AND NOT CMAKE_SKIP_INSTALL_RPATH)
  file(RELATIVE_PATH lib_from_bin "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  if(APPLE)
    set(rpath_option "LINKER:-rpath,@loader_path/${lib_from_bin}")
  else()
    # CMake's generators and releases escape a dollar sign in a link option differently, so it is in a response file.
    file(CONFIGURE OUTPUT rpath.rsp CONTENT "-rpath \"$ORIGIN/@lib_from_bin@\"\n" @ONLY)
    set(rpath_option "LINKER:@${PROJECT_BINARY_DIR}/rpath.rsp")
  endif()
  target_link_options(nystep_shared INTERFACE "$<BUILD_INTERFACE:$<HOST_LINK:${rpath_option}>>")
endif()
