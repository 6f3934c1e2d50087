# A project of its own, which builds against an installed regraft.
cmake_minimum_required(VERSION 3.22)
project(app LANGUAGES CXX)

find_package(regraft 0.2 REQUIRED)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE regraft::regraft)
