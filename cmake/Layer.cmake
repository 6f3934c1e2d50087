# How each folder of src/ is compiled.

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let every checkout share one cache, and the sloppiness admits the precompiled header.
  # Without the depend mode, ccache would know a new precompiled header by the old one that lies in its place.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

# Code that builds graphs gains little from more than -O1, and compiles in half the time. Kernels ask for more.
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)
endif()
# g++ 12 takes the payload of an empty std::optional for an uninitialised value.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
                    -fno-semantic-interposition -fvisibility-inlines-hidden
                    $<$<BOOL:${REGRAFT_WERROR}>:-Werror>)

# These come from g++'s optimiser, and so differ from one processor to the next.
if(REGRAFT_WERROR AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Wno-error=array-bounds -Wno-error=free-nonheap-object -Wno-error=nonnull -Wno-error=restrict
                      -Wno-error=stringop-overflow -Wno-error=stringop-overread -Wno-error=uninitialized
                      -Wno-error=alloc-size-larger-than= -Wno-error=use-after-free -Wno-error=dangling-pointer)
endif()

if(REGRAFT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()
if(REGRAFT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
endif()

# Parsing these is half the work of compiling a typical file. clang-tidy runs without them, so it finds missing includes.
set(REGRAFT_COMMON_HEADERS <algorithm> <cmath> <cstring> <filesystem> <functional> <map> <numeric> <optional> <set> <span>
                           <unordered_map> <unordered_set> <utility> <regraft/message.h> <regraft/ops.h>)

# regraft_layer(<folder> [<library>...]) compiles the sources under src/<folder> into the library, as the target
# regraft_<last part of the folder>. Call it for a nested layer before the one around it.
function(regraft_layer folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp)
  get_property(taken GLOBAL PROPERTY REGRAFT_SOURCES)
  list(REMOVE_ITEM sources ${taken})
  set_property(GLOBAL APPEND PROPERTY REGRAFT_SOURCES ${sources})
  add_library(regraft_${name} OBJECT ${sources})
  target_include_directories(regraft_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(regraft_${name} PUBLIC ${ARGN})
  target_link_libraries(regraft PRIVATE regraft_${name})
  set_target_properties(regraft_${name} PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ${REGRAFT_UNITY}
                                                   UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH parent)
    cmake_path(GET parent FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_property(GLOBAL APPEND PROPERTY REGRAFT_LAYERS regraft_${name})
  # One layer compiles the header for all above it, but for the kernels, whose options differ.
  if(name MATCHES "^(array|cpu)$")
    target_precompile_headers(regraft_${name} PRIVATE ${REGRAFT_COMMON_HEADERS} <ops/builder.h>)
  elseif(NOT name STREQUAL base)
    target_precompile_headers(regraft_${name} REUSE_FROM regraft_array)
  endif()
endfunction()
