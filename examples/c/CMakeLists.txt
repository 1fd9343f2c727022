# A project of its own, which finds an installed Spotweld: pass -DCMAKE_PREFIX_PATH=<its prefix>.
cmake_minimum_required(VERSION 3.25)
project(dsa_step LANGUAGES C)

find_package(spotweld REQUIRED)
add_executable(dsa_step dsa_step.c)
set_target_properties(dsa_step PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
target_link_libraries(dsa_step PRIVATE spotweld::spotweld m)
