find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(regraft_cli ${sources})
target_include_directories(regraft_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(regraft_cli PRIVATE regraft::regraft CLI11::CLI11 nlohmann_json::nlohmann_json)
target_precompile_headers(regraft_cli PRIVATE ${REGRAFT_COMMON_HEADERS})
set_target_properties(regraft_cli PROPERTIES OUTPUT_NAME regraft RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
