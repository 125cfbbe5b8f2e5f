# The product's own build under AddressSanitizer and UBSan, and its scheduler under ThreadSanitizer.
cmake_minimum_required(VERSION 3.18)
project(acl_jax_sanitized LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Sanitized)  # a type with no flags of its own
find_package(Threads REQUIRED)

add_executable(scheduler_stress scheduler_stress.cc ../../lowering/cpu/scheduler.cc)
target_compile_features(scheduler_stress PRIVATE cxx_std_17)
target_include_directories(scheduler_stress PRIVATE ../..)
target_compile_options(scheduler_stress PRIVATE -fsanitize=thread -O1 -g1)
target_link_libraries(scheduler_stress PRIVATE -fsanitize=thread Threads::Threads)

set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr)
add_compile_options(${SANITIZERS} -O0 -g1 -w)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
# Forced inlining would copy the checks into every variant of a tile, and double the build's time.
add_compile_definitions(ACL_SANITIZED always_inline=unused)
add_link_options(${SANITIZERS})
add_subdirectory(../.. product)
