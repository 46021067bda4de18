set(PERGOLA_SANITIZER "" CACHE STRING "Check the program as it runs: address or thread")
if(NOT PERGOLA_SANITIZER)
  return()
endif()

set(checks -fsanitize=${PERGOLA_SANITIZER})
if(PERGOLA_SANITIZER STREQUAL "address")
  # AddressSanitizer sees what the excepted checks would. They, and watching scopes, keep the kernels' vectors out of
  # registers, which multiplies the time to build and to run.
  list(APPEND checks -fsanitize=undefined,float-cast-overflow -fno-sanitize=null,object-size,pointer-overflow,vptr
       -fno-sanitize-address-use-after-scope -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
# Instrumented code sets off false warnings.
add_compile_options(${checks} -O1 -g1 -w)
add_link_options(${checks})

# ThreadSanitizer makes a call for each load, which slows the innermost loops twentyfold. They start no threads, and the
# code that shares out their work stays watched.
function(spare_innermost_loops)
  foreach(file backend/cpu/matrix/kernels backend/cpu/attention/kernels backend/cpu/vision/kernels
               convert/cpu/products convert/cpu/trellis_step formats/blocks formats/trellis)
    string(REGEX MATCH "^[a-z]+" layer ${file})
    set_property(SOURCE src/${file}.cpp TARGET_DIRECTORY pergola_${layer}
                 APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread -O2)
  endforeach()
endfunction()
if(PERGOLA_SANITIZER STREQUAL "thread")
  cmake_language(DEFER CALL spare_innermost_loops)
endif()
