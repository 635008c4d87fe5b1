# cmake -S . -B build -Dglassrt_DIR="$(glassrt config --cmake-dir)" && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(build_and_run LANGUAGES CXX)

find_package(glassrt REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(build_and_run build_and_run.cpp)
target_link_libraries(build_and_run PRIVATE glassrt::nvinfer CUDA::cudart_static)
