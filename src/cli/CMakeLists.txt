find_package(CLI11 REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(pergola ${sources})
target_link_libraries(pergola PRIVATE pergola_convert pergola_lab pergola_server CLI11::CLI11 "${EDIT_LIBRARY}")
# Options and wiring run once, so they compile unoptimised, in half the time.
target_compile_options(pergola PRIVATE -O0)
