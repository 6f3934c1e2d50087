add_library(regraft SHARED)
add_library(regraft::regraft ALIAS regraft)
target_compile_features(regraft PUBLIC cxx_std_20)
target_include_directories(regraft PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(regraft PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_options(regraft PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                                    LINKER:-Bsymbolic-functions
                                    $<$<NOT:$<BOOL:${REGRAFT_SANITIZE}>>:LINKER:--no-undefined>)

# A layer includes only those above it.
find_package(fmt REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
regraft_layer(base fmt::fmt ICU::uc)
regraft_layer(array)
regraft_layer(ir)
regraft_layer(ops)
regraft_layer(nn)
regraft_layer(autodiff)
regraft_layer(passes)
regraft_layer(formats/onnx)
regraft_protos(formats/onnx)
find_package(Snappy REQUIRED)
regraft_layer(formats/tf Snappy::snappy)
regraft_protos(formats/tf)
# CMake's module for HDF5 needs a C compiler, and libzip's package fails on Debian unless its tools are installed too.
find_path(HDF5_INCLUDE_DIR hdf5.h PATH_SUFFIXES hdf5/serial REQUIRED)
find_library(HDF5_LIBRARY NAMES hdf5_serial hdf5 REQUIRED)
find_path(ZIP_INCLUDE_DIR zip.h REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)
find_package(nlohmann_json REQUIRED)
regraft_layer(formats/keras nlohmann_json::nlohmann_json ${HDF5_LIBRARY} ${ZIP_LIBRARY})
target_include_directories(regraft_keras SYSTEM PRIVATE ${HDF5_INCLUDE_DIR} ${ZIP_INCLUDE_DIR})
regraft_layer(formats/tflite)
regraft_flatbuffers(formats/tflite)
regraft_layer(formats)
find_path(RE2_INCLUDE_DIR re2/re2.h REQUIRED)
find_library(RE2_LIBRARY re2 REQUIRED)
regraft_layer(edit ${RE2_LIBRARY})
target_include_directories(regraft_edit SYSTEM PRIVATE ${RE2_INCLUDE_DIR})
regraft_layer(runtime)

# These loop over every element of a model's weights or feeds. The precompiled header is for -O1 only.
set_source_files_properties(
  array/arrangement.cpp array/convert.cpp array/narrow_dtypes.cpp quantize/levels.cpp verify/compare.cpp
  PROPERTIES COMPILE_OPTIONS "$<IF:$<BOOL:${REGRAFT_SANITIZE}>,-O1,-O3>;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)

find_package(OpenMP REQUIRED)
find_package(dnnl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
regraft_layer(backends/cpu OpenMP::OpenMP_CXX DNNL::dnnl hwy::hwy)
target_compile_options(regraft_cpu PRIVATE $<IF:$<BOOL:${REGRAFT_SANITIZE}>,-O1,-O3> -fno-math-errno
                                           $<$<BOOL:${REGRAFT_FUZZ}>:-fno-sanitize=fuzzer-no-link>
                                           $<$<CXX_COMPILER_ID:GNU>:-fcx-limited-range>)
# Otherwise a loop that compares floats before it converts them is not vectorised.
set_source_files_properties(backends/cpu/elementwise/casts.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
# Highway includes a file again for each of its targets.
set_target_properties(regraft_cpu PROPERTIES UNITY_BUILD OFF)
# Each target costs build time. The kernels keep vectors in arrays, which SVE forbids, so Arm uses NEON.
target_compile_definitions(regraft_cpu
                           PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

regraft_layer(backends/pjrt ${CMAKE_DL_LIBS})
regraft_protos(backends/pjrt)

regraft_layer(api)
set_source_files_properties(api/engine.cpp PROPERTIES COMPILE_DEFINITIONS REGRAFT_VERSION="${PROJECT_VERSION}")

regraft_layer(verify)

find_package(ZLIB REQUIRED)
# These have no CMake packages.
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb REQUIRED)
find_library(STB_LIBRARY stb REQUIRED)
find_path(CSV_INCLUDE_DIR csv.h REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h REQUIRED)
find_library(EXIF_LIBRARY exif REQUIRED)
regraft_layer(io nlohmann_json::nlohmann_json ZLIB::ZLIB ICU::uc ${STB_LIBRARY} ${ZIP_LIBRARY} ${CSV_LIBRARY} ${EXIF_LIBRARY})
target_include_directories(regraft_io SYSTEM PRIVATE ${STB_INCLUDE_DIR} ${ZIP_INCLUDE_DIR} ${CSV_INCLUDE_DIR} ${EXIF_INCLUDE_DIR})

regraft_layer(explain)

# The MPI plug-in is a module of its own.
set_property(GLOBAL APPEND PROPERTY REGRAFT_SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/train/mpi/plugin.cpp)
regraft_layer(train nlohmann_json::nlohmann_json ZLIB::ZLIB ${RE2_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(regraft_train SYSTEM PRIVATE ${RE2_INCLUDE_DIR})

regraft_layer(quantize)

regraft_layer(report ICU::uc)
target_include_directories(regraft_report SYSTEM PRIVATE ${STB_INCLUDE_DIR})

# Optional. The library loads this module from its own folder, and only under mpirun.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_library(regraft_mpi MODULE train/mpi/plugin.cpp)
  target_include_directories(regraft_mpi PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(regraft_mpi PRIVATE MPI::MPI_CXX)
  set_target_properties(regraft_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
                                               INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(regraft regraft_mpi)
  if(SKBUILD)
    install(TARGETS regraft_mpi LIBRARY DESTINATION regraft)
  else()
    install(TARGETS regraft_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endif()
