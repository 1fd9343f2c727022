# A project of its own, which finds an installed Spotweld: pass -DCMAKE_PREFIX_PATH=<its prefix>.
cmake_minimum_required(VERSION 3.25)
project(spotweld_examples LANGUAGES C)

find_package(spotweld 0.4 REQUIRED)
foreach(example dsa_step lm_head)
  add_executable(${example} ${example}.c)
  set_target_properties(${example} PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
  target_link_libraries(${example} PRIVATE spotweld::spotweld m)
endforeach()
