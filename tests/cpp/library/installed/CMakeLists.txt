# A user's project. It asks for an earlier release and no C++ standard, and must still build.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

foreach(version 0.999 1.0)
  find_package(spotweld ${version} QUIET)
  if(spotweld_FOUND)
    message(FATAL_ERROR "Spotweld ${spotweld_VERSION} was taken for ${version}.")
  endif()
endforeach()

find_package(spotweld 0.2 REQUIRED)
add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE spotweld::spotweld)
