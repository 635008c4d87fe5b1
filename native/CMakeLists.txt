cmake_minimum_required(VERSION 3.18)

set(GLASSRT_PACKAGE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../glassrt)
file(READ ${GLASSRT_PACKAGE_DIR}/version.py version_file)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_file}")
project(glassrt VERSION ${version} LANGUAGES CXX)

option(GLASSRT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Both are needed only to build: the first is headers, and the second is linked statically.
find_path(GLASSRT_JSON_INCLUDE nlohmann/json.hpp REQUIRED)
find_path(GLASSRT_ZLIB_INCLUDE zlib.h REQUIRED)
find_library(GLASSRT_ZLIB libz.a PATH_SUFFIXES lib64 REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(glassrt SHARED ${sources})
add_library(glassrt::glassrt ALIAS glassrt)
target_include_directories(glassrt PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${GLASSRT_PACKAGE_DIR}/plugins/include>)
target_include_directories(glassrt PRIVATE src)
target_include_directories(glassrt SYSTEM PRIVATE ${GLASSRT_JSON_INCLUDE} ${GLASSRT_ZLIB_INCLUDE})
target_compile_definitions(glassrt PRIVATE GLASSRT_VERSION="${PROJECT_VERSION}")
# A fused multiply-add would give weights other bits than NumPy does.
target_compile_options(glassrt PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(glassrt PRIVATE ${GLASSRT_ZLIB} Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(glassrt PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(glassrt PROPERTIES
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

if(GLASSRT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(glassrt PRIVATE ${sanitizers})
  target_link_options(glassrt PUBLIC ${sanitizers})
endif()

# TensorRT's interface over it, and what is installed.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/nvinfer/CMakeLists.txt)
  add_subdirectory(nvinfer)
endif()
