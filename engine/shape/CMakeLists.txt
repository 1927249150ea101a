# The shape rules depend on nothing, so that a client can link them to size its outputs.
convd_list_sources(sources .)
add_library(convd_shape STATIC ${sources})
target_link_libraries(convd_shape PUBLIC convd_common)
