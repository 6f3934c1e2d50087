find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(regraft_tests ${sources})
target_include_directories(regraft_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(regraft_tests PRIVATE regraft::regraft fmt::fmt GTest::gtest_main)
target_compile_definitions(regraft_tests PRIVATE REGRAFT_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
# The time goes into compiling these, not running them.
target_compile_options(regraft_tests PRIVATE -O0)
set_target_properties(regraft_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
gtest_discover_tests(regraft_tests DISCOVERY_MODE PRE_TEST)
