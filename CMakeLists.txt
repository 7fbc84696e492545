cmake_minimum_required(VERSION 3.20...3.31)
project(mpijax LANGUAGES CXX)

option(MPIJAX_WERROR "Treat warnings as errors" OFF)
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

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS csrc/*.cc)
list(FILTER SOURCES EXCLUDE REGEX "/xla_bridge/library/")
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${SOURCES})
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Without contraction into FMAs, ranks on different instruction sets get the same bits.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-trapping-math -Wall -Wextra
                       $<$<BOOL:${MPIJAX_WERROR}>:-Werror>)

if(MPIJAX_SANITIZE)
  target_compile_options(_native PRIVATE -O1 -g1 -fsanitize=${MPIJAX_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=${MPIJAX_SANITIZE})
endif()

# What jaxlib takes for an MPI, in sharded programs.
set(BRIDGE "${CMAKE_SOURCE_DIR}/csrc/xla_bridge/library")
add_custom_command(OUTPUT stubs.cc DEPENDS "${BRIDGE}/write_stubs.py"
                   COMMAND Python::Interpreter "${BRIDGE}/write_stubs.py" "${JAXLIB_DIR}" stubs.cc)
add_library(mpijax_xla_bridge MODULE "${BRIDGE}/abi.cc" stubs.cc)
set_target_properties(mpijax_xla_bridge PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(mpijax_xla_bridge PRIVATE csrc)
target_compile_options(mpijax_xla_bridge PRIVATE -Wall -Wextra $<$<BOOL:${MPIJAX_WERROR}>:-Werror>)

install(TARGETS _native mpijax_xla_bridge LIBRARY DESTINATION mpijax)
