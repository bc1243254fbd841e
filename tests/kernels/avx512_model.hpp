// Included before the kernel's sources, this turns a build for AVX2 into one for AVX-512 with VNNI and BF16,
// whose intrinsics are loops. So any x86 processor can test the logic of the widest variants.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace avx512_model {

template <class T, class V>
auto as(V v) {
    return std::bit_cast<std::array<T, sizeof(V) / sizeof(T)>>(v);
}

// The vector whose element i, of type T, is element_at(i).
template <class V, class T>
__attribute__((noinline)) V make(auto element_at) {
    std::array<T, sizeof(V) / sizeof(T)> elements;
    for (unsigned i = 0; i < elements.size(); ++i) elements[i] = element_at(i);
    return std::bit_cast<V>(elements);
}

using i8 = std::int8_t;
using u8 = std::uint8_t;
using i16 = std::int16_t;
using u16 = std::uint16_t;
using i32 = std::int32_t;
using u32 = std::uint32_t;

#define EACH(V, T, element) return make<V, T>([&]([[maybe_unused]] unsigned i) { return element; })

// The bfloat16 instructions take subnormal numbers as zero.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
inline float from_bfloat16(u16 bits) { return flushed(std::bit_cast<float>(u32(bits) << 16)); }
inline u16 to_bfloat16(float x) {
    const u32 bits = std::bit_cast<u32>(flushed(x));
    return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __m512 broadcast_f32x4(__m128 a) { EACH(__m512, float, a[i % 4]); }
inline __m512i set1_epi64(long long a) { EACH(__m512i, long long, a); }
inline __m512i castsi256_si512(__m256i a) { EACH(__m512i, long long, i < 4 ? a[i] : -1); }
inline __m512 insertf32x4(__m512 a, __m128 b, unsigned quad) {
    EACH(__m512, float, i / 4 == quad ? b[i % 4] : a[i]);
}
inline __m512 castps256_ps512(__m256 a) { EACH(__m512, float, i < 8 ? a[i] : -1); }
inline __m512 insertf32x8(__m512 a, __m256 b, unsigned half) {
    EACH(__m512, float, i / 8 == half ? b[i % 8] : a[i]);
}
inline __m512 shuffle_f32x4(__m512 a, __m512 b, unsigned picks) {
    EACH(__m512, float, (i < 8 ? a : b)[(picks >> i / 4 * 2 & 3) * 4 + i % 4]);
}
inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH(__m512, float, std::fma(a[i], b[i], c[i])); }
inline __m512 cvtepi32_ps(__m512i a) { EACH(__m512, float, as<i32>(a)[i]); }
inline __m512i cvtepi8_epi32(__m128i a) { EACH(__m512i, i32, as<i8>(a)[i]); }
inline __m512i cvtepu8_epi32(__m128i a) { EACH(__m512i, i32, as<u8>(a)[i]); }
inline __m512i cvtepu16_epi32(__m256i a) { EACH(__m512i, i32, as<u16>(a)[i]); }
inline __m512 cvtph_ps(__m256i a) { EACH(__m512, float, _cvtsh_ss(as<u16>(a)[i])); }
inline __m256i cvtps_ph(__m512 a, int) { EACH(__m256i, u16, _cvtss_sh(a[i], _MM_FROUND_TO_NEAREST_INT)); }
inline __m256i cvtneps_pbh(__m512 a) { EACH(__m256i, u16, to_bfloat16(a[i])); }
inline void stream_ps(float* to, __m512 a) { *reinterpret_cast<__m512*>(to) = a; }

inline __m512i shuffle_epi8(__m512i a, __m512i b) {
    const auto bytes = as<u8>(a), picks = as<u8>(b);
    EACH(__m512i, u8, picks[i] & 128 ? 0 : bytes[i / 16 * 16 + picks[i] % 16]);
}
inline __m512i unpacklo_epi16(__m512i a, __m512i b) {
    EACH(__m512i, u16, as<u16>(i % 2 ? b : a)[i / 8 * 8 + i % 8 / 2]);
}
inline __m512i permutex2var_epi16(__m512i a, __m512i order, __m512i b) {
    const auto picks = as<u16>(order);
    EACH(__m512i, u16, as<u16>(picks[i] & 32 ? b : a)[picks[i] % 32]);
}
inline __m512i madd_epi16(__m512i a, __m512i b) {
    const auto x = as<i16>(a), y = as<i16>(b);
    EACH(__m512i, u32, u32(x[2 * i] * y[2 * i]) + u32(x[2 * i + 1] * y[2 * i + 1]));
}
inline __m512i dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
    const auto x = as<u8>(a);
    const auto y = as<i8>(b);
    const auto pair = [&](unsigned i) { return x[i] * y[i] + x[i + 1] * y[i + 1]; };
    EACH(__m512i, u32, as<u32>(sums)[i] + pair(4 * i) + pair(4 * i + 2));
}
inline __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    const auto x = as<u16>(a), y = as<u16>(b);
    const auto add = [&](unsigned i, float sum) {
        return flushed(std::fma(from_bfloat16(x[i]), from_bfloat16(y[i]), sum));
    };
    EACH(__m512, float, add(2 * i, add(2 * i + 1, flushed(sums[i]))));
}

#undef EACH

}  // namespace avx512_model

#define __AVX512F__ 1
#define __AVX512VNNI__ 1
#ifndef WITHOUT_BF16
#define __AVX512BF16__ 1
#endif
#define asm(...)  // `in_order` would ask for a 512-bit register

#undef _mm512_insertf32x4
#undef _mm512_insertf32x8
#undef _mm512_shuffle_f32x4
#undef _mm512_cvtps_ph
#define _mm512_broadcast_f32x4 avx512_model::broadcast_f32x4
#define _mm512_set1_epi64 avx512_model::set1_epi64
#define _mm512_castsi256_si512 avx512_model::castsi256_si512
#define _mm512_insertf32x4 avx512_model::insertf32x4
#define _mm512_castps256_ps512 avx512_model::castps256_ps512
#define _mm512_insertf32x8 avx512_model::insertf32x8
#define _mm512_shuffle_f32x4 avx512_model::shuffle_f32x4
#define _mm512_fmadd_ps avx512_model::fmadd_ps
#define _mm512_cvtepi32_ps avx512_model::cvtepi32_ps
#define _mm512_cvtepi8_epi32 avx512_model::cvtepi8_epi32
#define _mm512_cvtepu8_epi32 avx512_model::cvtepu8_epi32
#define _mm512_cvtepu16_epi32 avx512_model::cvtepu16_epi32
#define _mm512_cvtph_ps avx512_model::cvtph_ps
#define _mm512_cvtps_ph avx512_model::cvtps_ph
#define _mm512_cvtneps_pbh avx512_model::cvtneps_pbh
#define _mm512_stream_ps avx512_model::stream_ps
#define _mm512_shuffle_epi8 avx512_model::shuffle_epi8
#define _mm512_unpacklo_epi16 avx512_model::unpacklo_epi16
#define _mm512_permutex2var_epi16 avx512_model::permutex2var_epi16
#define _mm512_madd_epi16 avx512_model::madd_epi16
#define _mm512_dpbusd_epi32 avx512_model::dpbusd_epi32
#define _mm512_dpbf16_ps avx512_model::dpbf16_ps
