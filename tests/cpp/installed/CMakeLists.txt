# A user's project. It asks for an earlier release and no C++ standard, and must still build.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(spotweld 0.2 REQUIRED)
add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE spotweld::spotweld)
