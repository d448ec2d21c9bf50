cmake_minimum_required(VERSION 3.26)
project(jax_prune LANGUAGES CXX)

option(JAX_PRUNE_CUDA "Build the CUDA kernels" ${LINUX})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Sets `variable` to the folder of an installed Python package.
function(find_python_package variable name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations, sep=';', end='')"
    OUTPUT_VARIABLE folders COMMAND_ERROR_IS_FATAL ANY)
  list(GET folders 0 folder)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

find_python_package(JAXLIB_DIR jaxlib)
add_library(call STATIC cpp/ffi/call.cc)
target_include_directories(call PUBLIC cpp)
target_include_directories(call SYSTEM PUBLIC ${JAXLIB_DIR}/include)

function(add_native_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN jax_prune ${ARGN})
  target_link_libraries(${name} PRIVATE call)
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

add_native_module(_jax_prune_cpu cpp/ffi/cpu_module.cc cpp/cpu/select/select.cc
                  cpp/cpu/attention/sparse_attention.cc cpp/cpu/attention/weights_gradient.cc
                  cpp/cpu/rank/rank_attention.cc cpp/cpu/rank/rank_offsets.cc
                  cpp/cpu/scores/token_scores.cc cpp/cpu/scores/qk_scores.cc
                  cpp/cpu/merge/merge_tokens.cc cpp/cpu/rows/rows.cc)

# Vector code is compiled once for each instruction set, and the module chooses when it loads.
function(add_instruction_set name)
  add_library(cpu_${name} OBJECT cpp/cpu/select/key_kernels.cc cpp/cpu/attention/block_kernels.cc
              cpp/cpu/common/matrix_kernels.cc cpp/cpu/common/line_kernels.cc)
  target_include_directories(cpu_${name} PRIVATE cpp)
  target_compile_definitions(cpu_${name} PRIVATE INSTRUCTION_SET=k${name})
  # Every pass must round a logit alike, and loops that choose between floats must be vectorised.
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=off -fno-trapping-math ${ARGN})
  target_link_libraries(_jax_prune_cpu PRIVATE cpu_${name})
endfunction()

add_instruction_set(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(Avx2 -march=x86-64-v3)
  add_instruction_set(Avx512 -march=x86-64-v4 -mprefer-vector-width=512)
endif()

if(JAX_PRUNE_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    find_python_package(CUDA_DIR nvidia.cu13)
    set(CMAKE_CUDA_COMPILER ${CUDA_DIR}/bin/nvcc)
    # The wheels keep their libraries in lib, and nvcc looks in lib64.
    set(CMAKE_CUDA_FLAGS_INIT -L${CUDA_DIR}/lib)
  endif()
  # Machine code for Ampere and Hopper, and PTX that the driver compiles for newer cards.
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "GPU architectures to compile for")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)

  file(GLOB_RECURSE KERNELS CONFIGURE_DEPENDS cpp/cuda/*.cu cpp/cuda/*.cc)
  add_native_module(_jax_prune_cuda cpp/ffi/cuda_module.cc cpp/ffi/cuda_handlers.cc ${KERNELS})
  target_include_directories(_jax_prune_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # The process may hold another CUDA runtime, which must not mix with the one linked in here.
  target_link_options(_jax_prune_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
