// Integer arithmetic on vectors of bytes, for each instruction set. A lane holds a word of four bytes.
#pragma once

#include <array>

#include "simd.hpp"

namespace turnout {

using ByteLanes = std::uint8_t __attribute__((vector_size(4 * kLanes)));
using ShortLanes = std::int16_t __attribute__((vector_size(4 * kLanes)));
using ByteTable = std::array<std::uint8_t, 16>;

// A word with this value in each of its bytes.
constexpr std::uint32_t each_byte(std::uint32_t value) { return value * 0x01010101; }

TURNOUT_INLINE Bits splat_word(const void* from) { return read<std::uint32_t>(from) + Bits{}; }

// In every quad, byte i of the result is byte picks[i] of `bytes`. Picks are below 16.
TURNOUT_INLINE Bits pick_bytes(Bits bytes, Bits picks) {
#if defined(__AVX512F__)
    return (Bits)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)picks);
#elif defined(__AVX2__)
    return (Bits)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)picks);
#elif defined(TURNOUT_NEON)
    return (Bits)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)picks);
#else
    const auto table = std::bit_cast<ByteTable>(bytes);
    auto result = std::bit_cast<ByteTable>(picks);
    for (std::uint8_t& byte : result) byte = table[byte];
    return std::bit_cast<Bits>(result);
#endif
}

TURNOUT_INLINE Bits in_every_quad(const ByteTable& table) {
    return (Bits)broadcast<4>(reinterpret_cast<const float*>(table.data()));
}

// Shifts right, or for a negative count left, and keeps the bits of `mask` in every byte.
TURNOUT_INLINE Bits byte_field(Bits words, int shift, std::uint32_t mask) {
    return (shift >= 0 ? words >> shift : words << -shift) & each_byte(mask);
}

// The low byte of each lane.
TURNOUT_INLINE Bytes low_bytes(Bits words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const Bits packed = pick_bytes(words, Bits{} + 0x0c080400);
    return (Bytes)__builtin_shufflevector(packed, packed, 0, 4);
#else
    return __builtin_convertvector(words, Bytes);
#endif
}

// The float16 in the low half of each lane, as float32.
TURNOUT_INLINE Vec from_float16(Bits words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m256i packed =
        (__m256i)pick_bytes(words, Bits{0x05040100, 0x0d0c0908, 0, 0, 0x05040100, 0x0d0c0908});
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
#else
    const Halves halves = __builtin_convertvector(words, Halves);
    return load(reinterpret_cast<const Float16*>(&halves));
#endif
}

// Processors multiply bytes in one of two ways. VNNI and Arm's dotprod add a lane's four products in
// 32 bits. Older x86 adds them in pairs, in 16 bits, and a further instruction extends those sums.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kSumsBytesIn16Bits = true;
#else
constexpr bool kSumsBytesIn16Bits = false;
#endif

// Arm's instruction reads both operands as signed. The others read the weights' codes as unsigned.
#if defined(TURNOUT_NEON) && defined(__ARM_FEATURE_DOTPROD)
constexpr bool kReadsCodesAsSigned = true;
#else
constexpr bool kReadsCodesAsSigned = false;
#endif

// Adds the products of four codes and four signed token bytes to each lane of `sums`. With
// kSumsBytesIn16Bits a lane is two sums of 16 bits, which the caller must keep from overflowing.
TURNOUT_INLINE Bits add_byte_products(Bits sums, Bits codes, Bits tokens) {
#if defined(__AVX512VNNI__)
    return (Bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)tokens);
#elif defined(__AVX512F__)
    return (Bits)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)codes, (__m512i)tokens));
#elif defined(__AVXVNNI__)
    return (Bits)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)tokens);
#elif defined(__AVX2__)
    return (Bits)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)tokens));
#elif defined(TURNOUT_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (Bits)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)tokens);
#else
    const ShortLanes even = (ShortLanes)(codes & 0x00ff00ff) * ((ShortLanes)(tokens << 8) >> 8);
    const ShortLanes odd = (ShortLanes)(codes >> 8 & 0x00ff00ff) * ((ShortLanes)tokens >> 8);
    const auto both_halves = [](ShortLanes v) {
        return (Bits)(((Ints)v >> 16) + ((Ints)((Bits)v << 16) >> 16));
    };
    return sums + both_halves(even) + both_halves(odd);
#endif
}

// Keeps the compiler from regrouping a chain of integer additions, for which it would run out of registers.
TURNOUT_INLINE Bits in_order(Bits sums) {
#if defined(__AVX2__)
    asm("" : "+v"(sums));
#endif
    return sums;
}

// What add_byte_products has summed, as one 32-bit integer in each lane.
TURNOUT_INLINE Bits in_32_bits(Bits sums) {
    return kSumsBytesIn16Bits ? pair_products(sums, Bits{} + 0x00010001) : sums;
}

}  // namespace turnout
