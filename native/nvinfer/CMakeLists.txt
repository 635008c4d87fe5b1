# libnvinfer: TensorRT's C++ interface over libglassrt. Also what `cmake --install` installs.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(nvinfer SHARED ${sources})
add_library(glassrt::nvinfer ALIAS nvinfer)
add_library(nvinfer_release_8 OBJECT plugins/adapters.cpp)
target_compile_definitions(nvinfer_release_8 PRIVATE GLASSRT_TENSORRT_RELEASE=8)

foreach(target nvinfer nvinfer_release_8)
  target_include_directories(${target} PRIVATE ..)
  target_compile_definitions(${target} PRIVATE GLASSRT_NO_CUDA_HEADERS)
  # It only passes calls on, and more optimization doubles the time that users wait for it.
  target_compile_options(${target} PRIVATE -Wall -Wextra -O1)
  target_link_libraries(${target} PUBLIC glassrt)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endforeach()
target_sources(nvinfer PRIVATE $<TARGET_OBJECTS:nvinfer_release_8>)
target_link_libraries(nvinfer PRIVATE glassrt_json ${CMAKE_DL_LIBS})
target_include_directories(nvinfer SYSTEM INTERFACE $<INSTALL_INTERFACE:include/plugin_common>)
# With NVIDIA's name, the loader could take one library for the other.
set_target_properties(nvinfer PROPERTIES OUTPUT_NAME glassrt_nvinfer INSTALL_RPATH $ORIGIN)

install(TARGETS glassrt nvinfer EXPORT glassrt LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY ../include/ ${GLASSRT_PACKAGE_DIR}/plugins/include/ DESTINATION include)
foreach(name nvinfer nvinfer_plugin nvonnxparser nvparsers)
  file(CREATE_LINK libglassrt_nvinfer.so ${CMAKE_CURRENT_BINARY_DIR}/lib${name}.so SYMBOLIC)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/lib${name}.so DESTINATION lib)
endforeach()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(glassrt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT glassrt NAMESPACE glassrt:: FILE glassrt-config.cmake DESTINATION lib/cmake/glassrt)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/glassrt-config-version.cmake DESTINATION lib/cmake/glassrt)
