find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
# These have no CMake packages.
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb REQUIRED)
find_library(STB_LIBRARY stb REQUIRED)
find_path(CSV_INCLUDE_DIR csv.h REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h REQUIRED)
find_library(EXIF_LIBRARY exif REQUIRED)

# Array, table and image files, which the demo reads and writes too.
file(GLOB file_sources CONFIGURE_DEPENDS files/*.cpp)
add_library(regraft_files STATIC ${file_sources})
target_include_directories(regraft_files PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_include_directories(regraft_files SYSTEM PUBLIC ${STB_INCLUDE_DIR}
                           PRIVATE ${ZIP_INCLUDE_DIR} ${CSV_INCLUDE_DIR} ${EXIF_INCLUDE_DIR})
target_link_libraries(regraft_files PUBLIC regraft::regraft
                      PRIVATE ${STB_LIBRARY} ${ZIP_LIBRARY} ${CSV_LIBRARY} ${EXIF_LIBRARY} ICU::uc)

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
add_executable(regraft_cli ${command_sources})
target_link_libraries(regraft_cli PRIVATE regraft_files CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(regraft_cli PROPERTIES OUTPUT_NAME regraft RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

foreach(target regraft_files regraft_cli)
  target_precompile_headers(${target} PRIVATE ${REGRAFT_COMMON_HEADERS})
endforeach()
