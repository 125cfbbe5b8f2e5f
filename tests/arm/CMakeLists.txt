# The product's own build, for AArch64, and a program that runs its kernels under an emulator.
cmake_minimum_required(VERSION 3.18)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
project(acl_jax_on_arm LANGUAGES CXX)

find_package(Threads REQUIRED)
add_subdirectory(../.. product)

add_executable(runner runner.cc ../../lowering/cpu/job.cc ../../lowering/cpu/scheduler.cc)
target_compile_features(runner PRIVATE cxx_std_17)
target_include_directories(runner PRIVATE ../..)
target_link_libraries(runner PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(runner acl_cpu_neon acl_lowering)
