find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(regraft_tests ${sources})
target_include_directories(regraft_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(regraft_tests PRIVATE regraft_files GTest::gtest_main)
target_compile_definitions(regraft_tests PRIVATE REGRAFT_EXAMPLES="${PROJECT_SOURCE_DIR}/examples"
                                                 REGRAFT_FOUND_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/found")
# The time goes into compiling these, not running them.
target_compile_options(regraft_tests PRIVATE -O0)
set_target_properties(regraft_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
gtest_discover_tests(regraft_tests DISCOVERY_MODE PRE_TEST)

if(REGRAFT_SANITIZE)
  add_executable(regraft_fuzz fuzz/entry.cpp fuzz/targets.cpp)
  target_link_libraries(regraft_fuzz PRIVATE regraft_files)
  target_link_options(regraft_fuzz PRIVATE -fsanitize=fuzzer)
  set_target_properties(regraft_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
