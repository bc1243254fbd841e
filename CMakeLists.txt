cmake_minimum_required(VERSION 3.20)
project(turnout LANGUAGES CXX)
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# One library per instruction set. In a single library the linker could pick the AVX-512 copy of
# a shared inline function for every caller.
function(add_variant name)
  add_library(${name} MODULE csrc/turnout.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "libturnout_" SUFFIX ".so")
  # No contraction: only the multiply-adds that the source spells out are fused, so a sum has the
  # same bits in every tile shape.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
  # GCC 12 warns about its own AVX-512 headers.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  install(TARGETS ${name} DESTINATION turnout)
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_variant(avx2 ${avx2})
  add_variant(avx512 ${avx512})
  check_cxx_compiler_flag(-mavx512bf16 compiler_has_avx512_bf16)
  if(compiler_has_avx512_bf16)
    add_variant(avx512_bf16 ${avx512} -mavx512bf16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_variant(neon -DTURNOUT_NEON)
endif()
