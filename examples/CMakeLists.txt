add_executable(regraft_demo demo.cpp figure.cpp)
target_link_libraries(regraft_demo PRIVATE regraft::regraft)
target_include_directories(regraft_demo SYSTEM PRIVATE ${STB_INCLUDE_DIR})
set_target_properties(regraft_demo PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
