add_executable(regraft_demo demo.cpp figure.cpp)
target_link_libraries(regraft_demo PRIVATE regraft::regraft regraft_files)
set_target_properties(regraft_demo PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
