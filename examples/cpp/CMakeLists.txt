cmake_minimum_required(VERSION 3.22)
project(train CXX)

find_package(nystep REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE nystep::shared)
