cmake_minimum_required(VERSION 3.18)
project(acl_jax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(DESTINATION acl_jax/_native)

# Python loads these with ctypes, so one build serves every Python version.
function(add_native_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  # Bin edges must round as other back ends' do, so kernels fuse a multiply and an add only by asking.
  target_compile_options(${name} PRIVATE -Wall -ffp-contract=off -fno-math-errno)
  if(NOT APPLE)
    # Keeps the standard library's templates, compiled for one instruction set, inside their library.
    target_link_options(${name} PRIVATE -Wl,-Bsymbolic)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION ${DESTINATION})
endfunction()

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS kernels/cpu/*/*.cc)
function(add_kernel_library isa)
  add_native_library(acl_cpu_${isa} ${KERNEL_SOURCES})
  target_compile_definitions(acl_cpu_${isa} PRIVATE ACL_ISA_${isa})
  target_compile_options(acl_cpu_${isa} PRIVATE ${ARGN})
endfunction()

# The compiler knows its target even where CMAKE_SYSTEM_PROCESSOR names the host.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef TARGETS_X86)
check_cxx_symbol_exists(__AARCH64EL__ cstddef TARGETS_ARM)

add_kernel_library(portable)
if(TARGETS_ARM)
  # GCC's first scheduling pass hoists loads until register tiles spill.
  add_kernel_library(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
elseif(TARGETS_X86)
  set(AVX2 -mavx2 -mfma -mbmi2 -mtune=skylake)
  add_kernel_library(avx2 ${AVX2})
  add_kernel_library(avx512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
else()
  message(WARNING "The target is not one of x86-64 and AArch64, so only the portable kernels are built")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import jaxlib; print(jaxlib.__version__, jaxlib.__path__[0], sep=';', end='')"
  OUTPUT_VARIABLE JAXLIB RESULT_VARIABLE JAXLIB_MISSING)
if(JAXLIB_MISSING)
  message(FATAL_ERROR "The build needs jaxlib's FFI headers: ${Python_EXECUTABLE} -m pip install jaxlib")
endif()
list(GET JAXLIB 0 JAXLIB_VERSION)
list(GET JAXLIB 1 JAXLIB_DIRECTORY)

file(GLOB LOWERING_SOURCES CONFIGURE_DEPENDS lowering/*/*.cc)
add_native_library(acl_lowering ${LOWERING_SOURCES})
# A copy has the same path in every environment, which ccache needs, and stays JAXLIB_VERSION's.
file(COPY ${JAXLIB_DIRECTORY}/include/xla/ffi DESTINATION ${PROJECT_BINARY_DIR}/include/xla)
target_include_directories(acl_lowering SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
target_compile_definitions(acl_lowering PRIVATE ACL_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_link_libraries(acl_lowering PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# GPU kernels are built at run time, and Python reads every plan's layout from its declaration.
install(DIRECTORY kernels/ DESTINATION ${DESTINATION})
