# Completion and manual pages.
set(completions ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES completion.bash DESTINATION ${completions} RENAME convctl COMPONENT client)
install(FILES completion.bash DESTINATION ${completions} RENAME convd COMPONENT daemon)

find_program(LOWDOWN lowdown)
if(NOT LOWDOWN)
  message(STATUS "Manual pages: not built, because lowdown was not found")
  return()
endif()

function(add_manual_page name source component summary)
  set(source ${PROJECT_SOURCE_DIR}/docs/${source}.md)
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/manual-page.sh)
  add_custom_command(OUTPUT ${name}.gz DEPENDS ${source} ${script}
                     COMMAND ${script} ${source} ${name} ${summary} ${name}.gz VERBATIM)
  add_custom_target(manual_${name} ALL DEPENDS ${name}.gz)
  string(REGEX MATCH ".$" section ${name})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.gz
          DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section} COMPONENT ${component})
endfunction()

add_manual_page(convctl.1 convctl client "run jobs on a convd daemon, and inspect its state")
add_manual_page(libconvd.3 c client "the client library of convd")
add_manual_page(convd-http.7 http daemon "the Open Inference Protocol on a convd daemon")
add_manual_page(convd-models.7 models client "whole networks on a convd daemon")
add_manual_page(convd-operators.7 operators client "shapes, layouts, types and accuracy in convd")
add_manual_page(convd-deployment.7 deployment daemon "installing convd, and running it under systemd")
add_manual_page(convd.8 configuration daemon "serve convolution and matmul jobs to many processes")
