# Units name their programs without a directory: systemd searches /usr/local/bin and /usr/bin, the
# two prefixes under which it also finds units.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS supervision.conf)
file(READ supervision.conf supervision)

function(add_system_units stem unit socket for_device options)
  foreach(kind service socket)
    configure_file(convd.${kind}.in system/${stem}.${kind} @ONLY)
  endforeach()
endfunction()

add_system_units(convd convd /run/convd/convd.sock "" "")
# These options replace the configuration file's endpoints, which only one daemon can bind.
add_system_units(convd@ convd@%i /run/convd/%i.sock " for %i"
                 " --device %i --listen ipc:///run/convd/%i.sock --metrics off")
configure_file(convd-amdgpu.service system/ COPYONLY)
configure_file(convd-nvidia.service system/ COPYONLY)
configure_file(user/convd.service.in user/convd.service @ONLY)
configure_file(user/convd.socket user/ COPYONLY)

install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/system ${CMAKE_CURRENT_BINARY_DIR}/user
        DESTINATION lib/systemd COMPONENT daemon)
install(FILES sysusers.conf DESTINATION lib/sysusers.d RENAME convd.conf COMPONENT daemon)
install(FILES tmpfiles.conf DESTINATION lib/tmpfiles.d RENAME convd.conf COMPONENT daemon)
