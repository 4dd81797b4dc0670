cmake_minimum_required(VERSION 3.22)
project(nystep_bench CXX)

# examples/libtorch/CMakeLists.txt says why.
add_library(torch::cudart INTERFACE IMPORTED)
find_package(Torch REQUIRED)
add_subdirectory(../.. nystep)

add_executable(step step.cpp)
target_link_libraries(step PRIVATE torch nystep::shared)
