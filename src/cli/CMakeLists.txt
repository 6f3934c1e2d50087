find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
# stb has no CMake package.
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb REQUIRED)
find_library(STB_LIBRARY stb REQUIRED)

# Array and image files, which the demo reads and writes too.
file(GLOB file_sources CONFIGURE_DEPENDS files/*.cpp)
add_library(regraft_files STATIC ${file_sources})
target_include_directories(regraft_files PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_include_directories(regraft_files SYSTEM PUBLIC ${STB_INCLUDE_DIR} PRIVATE ${ZIP_INCLUDE_DIR})
target_link_libraries(regraft_files PUBLIC regraft::regraft fmt::fmt PRIVATE ${STB_LIBRARY} ${ZIP_LIBRARY})

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
add_executable(regraft_cli ${command_sources})
target_link_libraries(regraft_cli PRIVATE regraft_files CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(regraft_cli PROPERTIES OUTPUT_NAME regraft RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

foreach(target regraft_files regraft_cli)
  target_precompile_headers(${target} PRIVATE ${REGRAFT_COMMON_HEADERS})
endforeach()
