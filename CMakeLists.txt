cmake_minimum_required(VERSION 3.20...3.31)
project(mpijax LANGUAGES CXX)

option(MPIJAX_WERROR "Treat warnings as errors" OFF)
option(MPIJAX_POSIX "On Linux, use only the POSIX interfaces that the build for macOS uses" OFF)
set(MPIJAX_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

function(find_python_package name variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(jaxlib JAXLIB_DIR)
find_python_package(nanobind NANOBIND_DIR)
find_package(nanobind CONFIG REQUIRED PATHS "${NANOBIND_DIR}/cmake" NO_DEFAULT_PATH)

add_compile_options(-Wall -Wextra $<$<BOOL:${MPIJAX_WERROR}>:-Werror>)
add_compile_definitions($<$<BOOL:${MPIJAX_POSIX}>:MPIJAX_POSIX>)
include_directories(csrc)

# The core is all of the extension but its Python bindings.
file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*/*.cc)
file(GLOB BINDINGS CONFIGURE_DEPENDS csrc/bindings/*.cc)
list(REMOVE_ITEM SOURCES ${BINDINGS})
add_library(core OBJECT ${SOURCES})
set_target_properties(core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(core SYSTEM PUBLIC "${JAXLIB_DIR}/include")
# Each folder is compiled as one unit, because parsing the standard headers dominates the build.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS SOURCES)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
# Without contraction into FMAs, ranks on different instruction sets get the same bits.
target_compile_options(core PUBLIC -ffp-contract=off -fno-trapping-math)
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(MPIJAX_SANITIZE)
  target_compile_options(core PUBLIC -O1 -g1 -fsanitize=${MPIJAX_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(core PUBLIC -fsanitize=${MPIJAX_SANITIZE})
endif()

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${BINDINGS})
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_native PRIVATE core)

# In sharded programs, jaxlib loads this library in place of an MPI library.
set(BRIDGE "${CMAKE_SOURCE_DIR}/csrc/xla_bridge/library")
add_custom_command(OUTPUT stubs.cc DEPENDS "${BRIDGE}/write_stubs.py"
                   COMMAND Python::Interpreter "${BRIDGE}/write_stubs.py" "${JAXLIB_DIR}" stubs.cc)
add_library(mpijax_xla_bridge MODULE "${BRIDGE}/abi.cc" stubs.cc)
set_target_properties(mpijax_xla_bridge PROPERTIES CXX_VISIBILITY_PRESET hidden)

install(TARGETS _native mpijax_xla_bridge LIBRARY DESTINATION mpijax)
