// The few AMX tile instructions that the GEMMs use. With TURNOUT_AMX_MODEL a software model stands in.
//
// There are eight tile registers, all configured as 16 rows of 64 bytes: 16 float32, or 32 bfloat16.
#pragma once

#include "simd.hpp"

namespace turnout::amx {

constexpr Index kTileRows = 16, kTileRowBytes = 64;

struct alignas(64) Config {
    std::uint8_t palette, start_row, reserved[14];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
};
static_assert(sizeof(Config) == 64);

// A constant, because GCC 12 takes `ldtilecfg` to read only its first bytes, and drops stores to the rest.
inline constexpr Config kConfig{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

}  // namespace turnout::amx

#ifdef TURNOUT_AMX_MODEL
#include "amx_model.hpp"
#else

// Assembly, because GCC's intrinsics take no template argument for a register, and hide from the compiler
// that a tile load reads memory.
namespace turnout::amx {

TURNOUT_INLINE void configure(const Config& config) { asm volatile("ldtilecfg %0" ::"m"(config) : "memory"); }
TURNOUT_INLINE void release() { asm volatile("tilerelease" ::: "memory"); }

template <int Tile>
TURNOUT_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
TURNOUT_INLINE void load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

// With the hint that the data will not be needed again soon, so that the other operand stays in L1.
template <int Tile>
TURNOUT_INLINE void load_streaming(const void* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
TURNOUT_INLINE void store(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums[m][n] += A[m][2k] * B[k][2n] + A[m][2k + 1] * B[k][2n + 1], over all k.
template <int Sums, int A, int B>
TURNOUT_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

}  // namespace turnout::amx
#endif

namespace turnout::amx {

// torch's threads also run oneDNN, which loads a configuration of its own. So each GEMM loads ours.
struct Configured {
    Configured() { configure(kConfig); }
    Configured(const Configured&) = delete;
    ~Configured() { release(); }
};

}  // namespace turnout::amx
