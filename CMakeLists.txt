# Drives cargo, and provides its output as nystep::shared and nystep::static. See docs/cpp.md.
cmake_minimum_required(VERSION 3.22...3.31)

file(STRINGS Cargo.toml nystep_version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" nystep_version "${nystep_version}")
project(nystep VERSION ${nystep_version} DESCRIPTION "An optimizer runtime that any trainer can link" LANGUAGES C)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)

find_program(NYSTEP_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin" "$ENV{USERPROFILE}/.cargo/bin"
             NO_CMAKE_FIND_ROOT_PATH REQUIRED)
set(NYSTEP_CARGO_TARGET "" CACHE STRING "Rust's target triple; if empty, the one that matches the C compiler")
set(NYSTEP_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
option(NYSTEP_CUDA "Build the CUDA backend" ON)
option(NYSTEP_EIGEN "Build the eigensolvers" ON)
option(NYSTEP_XLA "Build the XLA handlers" ON)
option(NYSTEP_INSTALL "Install the libraries, the headers and the package files" ${PROJECT_IS_TOP_LEVEL})
option(NYSTEP_INSTALL_RUNTIME "As a subproject, install the shared library for the parent project's programs" ON)

include(GNUInstallDirs)
include(bindings/cpp/cargo.cmake)
if(WIN32)
  include(bindings/cpp/windows.cmake)
else()
  include(bindings/cpp/unix.cmake)
endif()
add_library(nystep::shared ALIAS nystep_shared)
add_library(nystep::static ALIAS nystep_static)

if(NYSTEP_INSTALL)
  include(bindings/cpp/install.cmake)
endif()
