# A relocatable tree: the program finds its libraries relative to itself. They have a folder of their own, so that under
# /usr/local they cannot shadow the system's.
install(CODE "if(POLICY CMP0207)\n  cmake_policy(SET CMP0207 NEW)\nendif()")
install(TARGETS pergola RUNTIME_DEPENDENCY_SET libraries DESTINATION bin)
# The system's libcurl needs the system's libcrypto. Ours would also read its configuration from this checkout's path.
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib/pergola
        PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|crypto|m|dl|rt|pthread|mvec|resolv|util)\\.so")
# CMake's own rewriting would keep the run path that the environment's compiler adds, and pad the one in the build tree
# with an empty entry, which means the working directory. The dots leave room for the new path.
set_target_properties(pergola PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${CMAKE_BUILD_RPATH}/././././././.")
install(CODE [[file(RPATH_SET FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/pergola" NEW_RPATH "$ORIGIN/../lib/pergola")]])
install(DIRECTORY models docs DESTINATION share/pergola)
# For line editing in `run`.
foreach(terminal alacritty foot linux rxvt-unicode-256color screen screen-256color tmux tmux-256color vt100 vt220 xterm
                 xterm-256color)
  file(GLOB descriptions RELATIVE "${PERGOLA_ENVIRONMENT}/share" "${PERGOLA_ENVIRONMENT}/share/terminfo/*/${terminal}")
  foreach(description ${descriptions})
    file(REAL_PATH "${PERGOLA_ENVIRONMENT}/share/${description}" source)
    install(FILES "${source}" DESTINATION share/pergola RENAME "${description}")
  endforeach()
endforeach()
install(FILES packaging/nginx.conf packaging/pergola.toml DESTINATION share/pergola)
install(FILES packaging/pergola.service DESTINATION lib/systemd/system)

function(install_completion shell folder name)
  set(script "${CMAKE_BINARY_DIR}/completions/${name}")
  file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/completions")
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:pergola>\" completion ${shell} OUTPUT_FILE \"${script}\"
                                COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES "${script}" DESTINATION "${folder}")
endfunction()
install_completion(bash share/bash-completion/completions pergola)
install_completion(fish share/fish/vendor_completions.d pergola.fish)

install(FILES LICENSE DESTINATION share/pergola)
get_directory_property(xgrammar_prefix DIRECTORY src/text DEFINITION xgrammar_prefix)
install(DIRECTORY "${xgrammar_prefix}/share/" DESTINATION share/pergola/licenses/xgrammar)
