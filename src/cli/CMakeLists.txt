find_package(CLI11 REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

# Objects apart from the program, so that the tests can link them to faulty devices.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(pergola_cli OBJECT ${sources})
target_link_libraries(pergola_cli PRIVATE pergola_convert pergola_lab pergola_server CLI11::CLI11 "${EDIT_LIBRARY}")
# Options and wiring run once, so they compile unoptimised, in half the time.
target_compile_options(pergola_cli PRIVATE -O0)

add_executable(pergola)
target_link_libraries(pergola PRIVATE pergola_cli)
