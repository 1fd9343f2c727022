# Fails if a file under SOURCE/src includes a folder that is neither its own nor in an earlier layer.
cmake_minimum_required(VERSION 3.25)

# Folders that share a layer may not include each other.
set(layers
  core simd gpu info quant kv_cache "activation norm rope softmax sampling" gemm attention dsa bindings)

set(earlier spotweld)  # Every folder may include the public headers.
foreach(layer IN LISTS layers)
  separate_arguments(layer)
  foreach(folder IN LISTS layer)
    set(allowed_in_${folder} ${earlier} ${folder})
  endforeach()
  list(APPEND earlier ${layer})
endforeach()

file(GLOB_RECURSE files RELATIVE ${SOURCE}/src ${SOURCE}/src/*.[ch]pp ${SOURCE}/src/*.cu*)
if(NOT files)
  message(FATAL_ERROR "There are no sources in ${SOURCE}/src.")
endif()
foreach(file IN LISTS files)
  string(REGEX REPLACE "/.*" "" folder ${file})
  if(NOT DEFINED allowed_in_${folder})
    message(FATAL_ERROR "src/${folder} has no place in the include order. Add it to `layers` in "
      "${CMAKE_CURRENT_LIST_FILE}, after the folders that it includes.")
  endif()
  file(STRINGS ${SOURCE}/src/${file} headers REGEX "^#include \"")
  list(TRANSFORM headers REPLACE "^#include \"([^\"]+)\".*" "\\1")
  foreach(header IN LISTS headers)
    string(REGEX REPLACE "/.*" "" included ${header})
    if(NOT included IN_LIST allowed_in_${folder})
      list(JOIN allowed_in_${folder} ", " allowed)
      message(SEND_ERROR "src/${file} includes ${header}, but may include only from ${allowed}. "
        "Move what they share into an earlier folder.")
    endif()
  endforeach()
endforeach()
