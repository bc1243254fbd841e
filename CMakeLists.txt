cmake_minimum_required(VERSION 3.20...3.26)
project(turnout LANGUAGES CXX)
include(CheckCXXSourceCompiles)
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# No contraction: only the multiply-adds that the source spells out are fused, so a sum has the
# same bits in every tile shape.
add_compile_options(-Wall -Wextra -ffp-contract=off)
# GCC 12 warns about its own AVX-512 headers.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)

if(MINGW)
  # On Windows GCC spills AVX registers to a stack that it has not aligned, and Python does not search PATH
  # for the compiler's runtime libraries.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  add_link_options(-static)
endif()

# Compiles one source file with the flags in the variable of that name, unless it has been already.
function(add_part part flags source)
  if(NOT TARGET ${flags}_${part})
    add_library(${flags}_${part} OBJECT csrc/${source})
    target_compile_options(${flags}_${part} PRIVATE ${${flags}} ${ARGN})
  endif()
endfunction()

# One library per variant. In a single library the linker could pick the AVX-512 copy of a shared inline
# function for every caller. Variants share the parts for which their flags are the same: `bfloat16` names
# the flags of that dtype, `integers` those of the int8 GEMM, and `base` those of the rest.
function(add_variant name base bfloat16 integers)
  add_part(interface ${base} turnout.cpp)
  add_part(step ${base} step.cpp)
  add_part(training ${base} training.cpp)
  add_part(float32 ${base} passes.cpp -DTURNOUT_DTYPE=float)
  add_part(float16 ${base} passes.cpp -DTURNOUT_DTYPE=Float16)
  add_part(bfloat16 ${bfloat16} passes.cpp -DTURNOUT_DTYPE=BFloat16)
  add_part(integers ${integers} formats.cpp)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE
    ${base}_interface ${base}_step ${base}_training ${base}_float32 ${base}_float16
    ${bfloat16}_bfloat16 ${integers}_integers)
  set_target_properties(${name} PROPERTIES PREFIX "libturnout_" SUFFIX ".so" LINKER_LANGUAGE CXX)
  install(TARGETS ${name} DESTINATION turnout)
endfunction()

set(portable "")
add_variant(portable portable portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx_vnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_vnni ${avx512} -mavx512vnni)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  set(amx ${avx512_bf16} -mamx-tile -mamx-bf16 -DTURNOUT_AMX)
  set(amx_model ${avx2} -DTURNOUT_AMX -DTURNOUT_AMX_MODEL)
  check_cxx_compiler_flag(-mavxvnni compiler_has_avx_vnni)
  check_cxx_compiler_flag(-mavx512bf16 compiler_has_avx512_bf16)
  set(CMAKE_REQUIRED_FLAGS -mamx-tile)
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" compiler_has_amx)

  #           name        base   bfloat16    integers
  add_variant(avx2        avx2   avx2        avx2)
  add_variant(amx_model   avx2   amx_model   avx2)
  add_variant(avx512      avx512 avx512      avx512)
  add_variant(avx512_vnni avx512 avx512      avx512_vnni)
  if(compiler_has_avx_vnni)
    add_variant(avx_vnni avx2 avx2 avx_vnni)
  endif()
  if(compiler_has_avx512_bf16)
    add_variant(avx512_bf16 avx512 avx512_bf16 avx512_vnni)
  endif()
  if(compiler_has_avx512_bf16 AND compiler_has_amx)
    add_variant(amx avx512 amx avx512_vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(neon -DTURNOUT_NEON)
  set(neon_dotprod ${neon} -march=armv8.2-a+dotprod)
  add_variant(neon neon neon neon)
  add_variant(neon_dotprod neon neon neon_dotprod)
endif()

# Without Python's headers all still works, and a call takes some tens of microseconds longer.
if(SKBUILD_SABI_COMPONENT)
  find_package(Python COMPONENTS Interpreter ${SKBUILD_SABI_COMPONENT})
endif()
if(Python_FOUND)
  python_add_library(_shortcut MODULE USE_SABI 3.11 WITH_SOABI csrc/shortcut.cpp)
  install(TARGETS _shortcut DESTINATION turnout)
endif()
