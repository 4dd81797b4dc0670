# CTest's checks of an installed package on any platform, natively or through CMAKE_CROSSCOMPILING_EMULATOR.
cmake_minimum_required(VERSION 3.22...3.31)
project(nystep_installed C CXX)
enable_testing()

find_package(nystep REQUIRED)
set(root "${PROJECT_SOURCE_DIR}/../..")
if(MSVC)
  add_compile_options(/utf-8)
else()
  add_compile_options(-Wall -Wextra -Werror)
  link_libraries(m)
endif()

function(add_program name source kind)
  add_executable(${name} "${root}/${source}")
  target_link_libraries(${name} PRIVATE nystep::${kind})
  if(WIN32 AND kind STREQUAL "shared")
    add_custom_command(TARGET ${name} POST_BUILD COMMAND_EXPAND_LISTS
      COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_RUNTIME_DLLS:${name}> $<TARGET_FILE_DIR:${name}>)
  endif()
endfunction()

add_program(portable tests/c/portable.c static)
foreach(check IN ITEMS round-trip float-mode-small files)
  add_test(NAME ${check} COMMAND portable ${check})
endforeach()

foreach(kind IN ITEMS shared static)
  add_program(flat_${kind} examples/c/flat.c ${kind})
  add_test(NAME train-${kind} COMMAND flat_${kind} mixed)
  set_tests_properties(train-${kind} PROPERTIES PASS_REGULAR_EXPRESSION "step 200  loss [0-9.]+e-0[2-9]")
endforeach()

foreach(name IN ITEMS optimizer eigs)
  add_program(${name} tests/cpp/${name}.cpp shared)
  add_test(NAME cpp-${name} COMMAND ${name} all)
endforeach()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Its other checks count the process's threads and limit its memory, which an emulator does not reproduce.
  add_program(process tests/c/process.c static)
  add_test(NAME interrupted-save COMMAND process interrupted-save checkpoint)
  # QEMU 7.2 fails an assertion of its own when a forked child starts a thread.
  if(NOT CMAKE_CROSSCOMPILING)
    add_test(NAME fork COMMAND process fork)
  endif()
endif()
