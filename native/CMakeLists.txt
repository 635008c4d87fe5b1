cmake_minimum_required(VERSION 3.18)

set(GLASSRT_PACKAGE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../glassrt CACHE PATH "The Python package")
file(READ ${GLASSRT_PACKAGE_DIR}/version.py version_file)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_file}")
project(glassrt VERSION ${version} LANGUAGES CXX)

option(GLASSRT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# nlohmann/json is only headers. The system's copy comes first, and then the one that pip installed.
find_package(Python3 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE python_path)
endif()
find_path(GLASSRT_JSON_INCLUDE nlohmann/json.hpp
          PATHS ${python_path} PATH_SUFFIXES nlohmann_json/include)
if(NOT GLASSRT_JSON_INCLUDE)
  message(FATAL_ERROR "Building libglassrt needs nlohmann/json: "
    "`apt-get install nlohmann-json3-dev`, or `pip install nlohmann-json`")
endif()
find_package(Threads REQUIRED)

# The JSON reader is apart, because TensorRT's interface uses it too.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
set(json_sources src/support/json.cpp src/support/error.cpp)
list(FILTER sources EXCLUDE REGEX "/support/(json|error)\\.cpp$")
add_library(glassrt_json OBJECT ${json_sources})
add_library(glassrt SHARED ${sources} $<TARGET_OBJECTS:glassrt_json>)
add_library(glassrt::glassrt ALIAS glassrt)

foreach(target glassrt glassrt_json)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<BUILD_INTERFACE:${GLASSRT_PACKAGE_DIR}/plugins/include>)
  # A fused multiply-add would give weights other bits than NumPy does.
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O2>)  # -O3 only compiles longer
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0  # which reads the standard headers once
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  if(GLASSRT_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE ${sanitizers} -D_GLIBCXX_ASSERTIONS)
    target_link_options(${target} PUBLIC ${sanitizers})
  endif()
endforeach()

target_include_directories(glassrt_json PUBLIC src)
target_include_directories(glassrt_json SYSTEM PRIVATE ${GLASSRT_JSON_INCLUDE})
target_include_directories(glassrt PRIVATE src)
target_compile_definitions(glassrt PRIVATE
  GLASSRT_VERSION="${PROJECT_VERSION}" GLASSRT_PTX_DIR="${GLASSRT_PACKAGE_DIR}/runtime/cuda")
target_link_libraries(glassrt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# TensorRT's interface over it, and what is installed.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/nvinfer/CMakeLists.txt)
  add_subdirectory(nvinfer)
endif()
