# Installs the files other than programs and libraries.
# Components: client, daemon, cuda and hip.
add_subdirectory(library)
add_subdirectory(shell)
add_subdirectory(systemd)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs/ TYPE DOC COMPONENT client)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE ${PROJECT_SOURCE_DIR}/proto/convd.proto TYPE DOC
        COMPONENT client)
install(DIRECTORY cluster prometheus DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples COMPONENT daemon
        OPTIONAL)

include(debian/packages.cmake)
