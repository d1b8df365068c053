cmake_minimum_required(VERSION 3.20)
project(example C)

find_package(CUDAToolkit REQUIRED)
find_package(kernels REQUIRED)

add_executable(example main.c)
target_compile_options(example PRIVATE -O2)
target_link_libraries(example kernels::kernels CUDA::cuda_driver)
