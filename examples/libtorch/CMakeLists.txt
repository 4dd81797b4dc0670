cmake_minimum_required(VERSION 3.22)
project(train_torch CXX)

# The CUDA builds of libtorch, such as PyPI's, stop CMake if there is no CUDA toolkit. Plain C++ needs none, and
# libtorch looks for it only while this target is missing. Leave this line out if your project has CUDA sources.
add_library(torch::cudart INTERFACE IMPORTED)

find_package(Torch REQUIRED)
find_package(nystep REQUIRED)
add_executable(train_torch train.cpp)
target_link_libraries(train_torch PRIVATE torch nystep::shared)
