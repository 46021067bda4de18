# A relocatable tree: the program finds its libraries relative to itself. They have a folder of their own, so that under
# /usr/local they cannot shadow the system's.
install(CODE "if(POLICY CMP0207)\n  cmake_policy(SET CMP0207 NEW)\nendif()")
install(TARGETS pergola RUNTIME_DEPENDENCY_SET libraries DESTINATION bin)
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib/pergola
        PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|mvec|resolv|util)\\.so")
# CMake's own rewriting would keep the run path that the environment's compiler adds, and pad the one in the build tree
# with an empty entry, which means the working directory. The dots leave room for the new path.
set_target_properties(pergola PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${CMAKE_BUILD_RPATH}/././././././.")
install(CODE [[file(RPATH_SET FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/pergola" NEW_RPATH "$ORIGIN/../lib/pergola")]])
install(DIRECTORY models docs DESTINATION share/pergola)
install(FILES LICENSE DESTINATION share/pergola)
get_directory_property(xgrammar_prefix DIRECTORY src/text DEFINITION xgrammar_prefix)
install(DIRECTORY "${xgrammar_prefix}/share/" DESTINATION share/pergola/licenses)
