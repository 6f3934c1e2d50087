find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /fuzz/driver/)
add_executable(regraft_tests ${sources})
target_include_directories(regraft_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(regraft_tests PRIVATE regraft_files GTest::gtest_main)
target_compile_definitions(regraft_tests PRIVATE REGRAFT_EXAMPLES="${PROJECT_SOURCE_DIR}/examples"
                                                 REGRAFT_FOUND_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/found")
# The time goes into compiling these, not running them.
target_compile_options(regraft_tests PRIVATE -O0)
set_target_properties(regraft_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
gtest_discover_tests(regraft_tests DISCOVERY_MODE PRE_TEST)

# Every build compiles this, so that the linters see it.
add_library(regraft_fuzz_driver OBJECT fuzz/driver/entry.cpp fuzz/driver/mutate.cpp)
target_link_libraries(regraft_fuzz_driver PUBLIC protobuf::libprotobuf)
if(REGRAFT_SANITIZE)
  target_compile_options(regraft_fuzz_driver PRIVATE -fno-sanitize=all)
  add_executable(regraft_fuzz fuzz/targets.cpp)
  target_link_libraries(regraft_fuzz PRIVATE regraft_files regraft_fuzz_driver)
  target_link_options(regraft_fuzz PRIVATE -fsanitize=fuzzer)
  set_target_properties(regraft_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
