# Defines the target nystep_cargo, which builds `cargo_archive` in `cargo_directory`. On Windows it also builds
# `cargo_dll` and `cargo_import_library`.

include("${CMAKE_CURRENT_LIST_DIR}/target_triple.cmake")

execute_process(COMMAND "${NYSTEP_CARGO}" -vV OUTPUT_VARIABLE cargo_version COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE ".*host: ([^\r\n]+).*" "\\1" host_triple "${cargo_version}")
set(target_triple "${NYSTEP_CARGO_TARGET}")
if(NOT target_triple)
  nystep_get_target_triple("${host_triple}" target_triple)
endif()

set(cargo_arguments build)
set(cargo_directory "${NYSTEP_CARGO_TARGET_DIR}/release")
if(NOT target_triple STREQUAL host_triple)
  if(NOT WIN32)
    # CMake links both libraries from the archive, so cargo needs no linker for the target.
    set(cargo_arguments rustc --crate-type staticlib)
  elseif(NOT MSVC)
    list(APPEND cargo_arguments --config "target.${target_triple}.linker='${CMAKE_C_COMPILER}'")
  endif()
  list(APPEND cargo_arguments --target ${target_triple})
  set(cargo_directory "${NYSTEP_CARGO_TARGET_DIR}/${target_triple}/release")
endif()

# With every feature on, the command is a plain `cargo build`, whose output is then reused.
if(NOT (NYSTEP_CUDA AND NYSTEP_EIGEN AND NYSTEP_XLA))
  list(APPEND cargo_arguments --no-default-features)
  foreach(feature IN ITEMS cuda eigen xla)
    string(TOUPPER "NYSTEP_${feature}" option_name)
    if(${option_name})
      list(APPEND cargo_arguments --features ${feature})
    endif()
  endforeach()
endif()

set(cargo_environment --unset=MAKEFLAGS --unset=MFLAGS --unset=CARGO_BUILD_TARGET)
if(APPLE AND CMAKE_OSX_DEPLOYMENT_TARGET)
  list(APPEND cargo_environment "MACOSX_DEPLOYMENT_TARGET=${CMAKE_OSX_DEPLOYMENT_TARGET}")
endif()

set(cargo_archive "${cargo_directory}/libnystep.a")
set(cargo_dll "")
set(cargo_import_library "")
if(WIN32)
  set(cargo_dll "${cargo_directory}/nystep.dll")
  if(target_triple MATCHES "msvc$")
    set(cargo_archive "${cargo_directory}/nystep.lib")
    set(cargo_import_library "${cargo_directory}/nystep.dll.lib")
  else()
    set(cargo_import_library "${cargo_directory}/libnystep.dll.a")
  endif()
endif()

# Cargo tracks what is out of date, so it always runs. The profile is release for every build type: a trainer
# that is being debugged still needs a fast optimizer. MAKEFLAGS would name a job server that cargo cannot reach.
add_custom_target(nystep_cargo ALL
  COMMAND "${CMAKE_COMMAND}" -E env ${cargo_environment}
          "${NYSTEP_CARGO}" ${cargo_arguments} --release --locked --lib --target-dir "${NYSTEP_CARGO_TARGET_DIR}"
  BYPRODUCTS "${cargo_archive}" ${cargo_dll} ${cargo_import_library}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)
