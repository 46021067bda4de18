# conda-forge has no C++ build of XGrammar, so its makers' source package is fetched by hash and built once, beside the
# rest of the environment, for all presets to share.
set(xgrammar_requirements "${CMAKE_CURRENT_LIST_DIR}/requirements.txt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${xgrammar_requirements}"
                                       "${CMAKE_CURRENT_LIST_DIR}/CMakeLists.txt")
file(READ "${xgrammar_requirements}" xgrammar_pin)
string(REGEX REPLACE "^xgrammar==([0-9.]+).*" "xgrammar-\\1" xgrammar_name "${xgrammar_pin}")
file(REAL_PATH "${PROJECT_SOURCE_DIR}/.env" environments)
file(READ "${CMAKE_CURRENT_LIST_DIR}/CMakeLists.txt" xgrammar_recipe)
string(SHA256 xgrammar_revision "${xgrammar_pin}${xgrammar_recipe}")
string(SUBSTRING "${xgrammar_revision}" 0 8 xgrammar_revision)
set(xgrammar_prefix "${environments}/${xgrammar_name}-${xgrammar_revision}")

function(build_xgrammar)
  file(LOCK "${xgrammar_prefix}.lock" GUARD FUNCTION)
  if(EXISTS "${xgrammar_prefix}/complete")
    return()
  endif()
  message(STATUS "Fetching and building ${xgrammar_name}, once")
  set(work "${xgrammar_prefix}/work")
  file(REMOVE_RECURSE "${work}")
  find_program(pip pip HINTS "${environments}/build/bin" "${environments}/tools/bin" NO_CACHE REQUIRED)
  execute_process(COMMAND "${pip}" download --quiet --no-deps --no-binary xgrammar --require-hashes
                          --requirement "${xgrammar_requirements}" --dest "${work}" COMMAND_ERROR_IS_FATAL ANY)
  file(ARCHIVE_EXTRACT INPUT "${work}/${xgrammar_name}.tar.gz" DESTINATION "${work}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_FUNCTION_LIST_DIR}" -B "${work}/build" -G Ninja
                          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                          "-DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
                          "-DCMAKE_INSTALL_PREFIX=${xgrammar_prefix}" "-DSOURCE=${work}/${xgrammar_name}"
                  OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${work}/build" --target install COMMAND_ERROR_IS_FATAL ANY)
  file(REMOVE_RECURSE "${work}")
  file(TOUCH "${xgrammar_prefix}/complete")
endfunction()
build_xgrammar()

add_library(xgrammar STATIC IMPORTED GLOBAL)
set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION "${xgrammar_prefix}/lib/libxgrammar.a"
                                          INTERFACE_INCLUDE_DIRECTORIES "${xgrammar_prefix}/include")
