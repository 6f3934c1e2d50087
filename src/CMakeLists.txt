add_library(regraft SHARED)
add_library(regraft::regraft ALIAS regraft)
target_compile_features(regraft PUBLIC cxx_std_20)
target_include_directories(regraft PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(regraft PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# A layer includes only those above it.
regraft_layer(array)
regraft_layer(graph)
regraft_layer(core)
regraft_layer(tf)
