find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE regraft)
target_precompile_headers(_core PRIVATE <nanobind/nanobind.h> ${REGRAFT_COMMON_HEADERS})

# <build>/python is ready for PYTHONPATH. The Python files are links, so editing them needs no build.
set(package ${CMAKE_CURRENT_BINARY_DIR}/regraft)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/regraft regraft/*)
list(REMOVE_ITEM entries __pycache__)
file(MAKE_DIRECTORY ${package})
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/regraft/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

# The type stubs. A plain Python cannot import a sanitized build.
if(NOT REGRAFT_SANITIZE)
  set_property(TARGET _core APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/stubs.py)
  add_custom_command(TARGET _core POST_BUILD COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/stubs.py ${package})
endif()

if(SKBUILD)
  # The library lives in the package. The command is in the environment's bin/, and tries each place where an installer
  # may have put the package: a virtual environment, Debian's and Fedora's prefixes, and `pip install --target`.
  set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  set(places lib/${python}/site-packages lib/${python}/dist-packages lib64/${python}/site-packages .)
  list(TRANSFORM places REPLACE "(.+)" "$ORIGIN/../\\1/regraft")
  set_property(TARGET regraft_cli APPEND PROPERTY INSTALL_RPATH ${places})
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS _core regraft LIBRARY DESTINATION regraft)
  install(DIRECTORY ${package} DESTINATION . FILES_MATCHING PATTERN *.pyi PATTERN compat EXCLUDE PATTERN __pycache__ EXCLUDE)
  install(TARGETS regraft_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
