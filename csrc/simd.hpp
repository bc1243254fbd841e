// What differs between instruction sets: the vector, its loads and stores, and tile sizes. Everything
// else is written once against this file and simd_bytes.hpp, and compiled once per instruction set.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(TURNOUT_NEON)
#include <arm_neon.h>
#endif

#define TURNOUT_INLINE inline __attribute__((always_inline))
#define TURNOUT_INLINE_LAMBDA __attribute__((always_inline))
#define TURNOUT_NOINLINE __attribute__((noinline))
#define TURNOUT_UNROLL _Pragma("GCC unroll 16")

namespace turnout {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Calls body.operator()<count>(), turning a count from 1 to Max into a compile-time constant.
template <int Max, class Body>
TURNOUT_INLINE void with_constant(Index count, Body body) {
    if constexpr (Max > 1) {
        if (count < Max) return with_constant<Max - 1>(count, body);
    }
    body.template operator()<Max>();
}

// A tile keeps rows x vectors sums in registers, and needs vectors + 1 more for its operands.
struct TileShape {
    int rows, vectors;
};

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr TileShape kDotTile{8, 3}, kOuterTile{6, 4};
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr TileShape kDotTile{4, 3}, kOuterTile{6, 2};
#elif defined(TURNOUT_NEON)
constexpr int kLanes = 4;
constexpr TileShape kDotTile{8, 3}, kOuterTile{6, 4};
#else
constexpr int kLanes = 4;
constexpr TileShape kDotTile{4, 2}, kOuterTile{4, 2};
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// 128 bits: the unit within which every instruction set shuffles cheaply.
using Quad = float __attribute__((vector_size(16)));
constexpr int kQuads = kLanes / 4;
constexpr Index kLineBytes = 64;

struct BFloat16 {
    std::uint16_t bits;
};
struct Float16 {
    std::uint16_t bits;
};
struct Float8 {  // E4M3
    std::uint8_t bits;
};

// The type in which values stored as T are multiplied. Sums are always float32.
#if defined(__AVX512BF16__) || defined(TURNOUT_AMX)
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using Operand = float;
#endif

// A word is one lane's share of an operand: a float, or two bfloat16 that are adjacent in the sum.
template <class Op>
constexpr Index kPerWord = 4 / sizeof(Op);

template <class V>
TURNOUT_INLINE V read(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
TURNOUT_INLINE void write(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

// Subtracting zero, unlike adding it, changes no value, so this compiles to a bare broadcast.
TURNOUT_INLINE Vec splat(float value) { return value - Vec{}; }

TURNOUT_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(TURNOUT_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// sum + a * b, word by word.
template <class Op>
TURNOUT_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
    if constexpr (kPerWord<Op> == 2) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
#if defined(__AVX2__) && !defined(__AVX512F__)
    // With one register to spare at most, GCC and Clang spill sums if they may rename or reorder these.
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return fma(a, b, sum);
#endif
}

// Fills a vector with copies of one word, or of four.
template <int Words>
TURNOUT_INLINE Vec broadcast(const float* from) {
    if constexpr (Words == 1) return (Vec)(read<std::uint32_t>(from) + Bits{});
#if defined(__AVX512F__)
    return _mm512_broadcast_f32x4(read<Quad>(from));
#elif defined(__AVX2__)
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
    return read<Quad>(from);
#endif
}

// In every quad, picks four of the eight values that a (0 to 3) and b (4 to 7) hold there.
template <int... Picks>
TURNOUT_INLINE Vec shuffle_quads(Vec a, Vec b) {
    constexpr auto source = [](int lane) {
        constexpr int picks[] = {Picks...};
        return lane / 4 * 4 + picks[lane % 4] % 4 + picks[lane % 4] / 4 * kLanes;
    };
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) TURNOUT_INLINE_LAMBDA {
        return __builtin_shufflevector(a, b, source(Lane)...);
    }
    (std::make_integer_sequence<int, kLanes>{});
}

// Each quad of the result holds the totals of that quad in a, b, c and d.
TURNOUT_INLINE Vec quad_totals(Vec a, Vec b, Vec c, Vec d) {
    const Vec ab = shuffle_quads<0, 4, 1, 5>(a, b) + shuffle_quads<2, 6, 3, 7>(a, b);
    const Vec cd = shuffle_quads<0, 4, 1, 5>(c, d) + shuffle_quads<2, 6, 3, 7>(c, d);
    return shuffle_quads<0, 1, 4, 5>(ab, cd) + shuffle_quads<2, 3, 6, 7>(ab, cd);
}

// Transposes the 4 x 4 words that the four vectors hold in each quad.
TURNOUT_INLINE void transpose_quads(Vec& a, Vec& b, Vec& c, Vec& d) {
    const Vec ab_low = shuffle_quads<0, 4, 1, 5>(a, b), ab_high = shuffle_quads<2, 6, 3, 7>(a, b);
    const Vec cd_low = shuffle_quads<0, 4, 1, 5>(c, d), cd_high = shuffle_quads<2, 6, 3, 7>(c, d);
    a = shuffle_quads<0, 1, 4, 5>(ab_low, cd_low), b = shuffle_quads<2, 3, 6, 7>(ab_low, cd_low);
    c = shuffle_quads<0, 1, 4, 5>(ab_high, cd_high), d = shuffle_quads<2, 3, 6, 7>(ab_high, cd_high);
}

// Quad q of the result is the 16 bytes at `from + q * stride`.
TURNOUT_INLINE Vec load_quads(const std::byte* from, [[maybe_unused]] Index stride) {
#if defined(__AVX512F__)
    __m512 quads = _mm512_broadcast_f32x4(read<Quad>(from));
    quads = _mm512_insertf32x4(quads, read<Quad>(from + stride), 1);
    quads = _mm512_insertf32x4(quads, read<Quad>(from + 2 * stride), 2);
    return _mm512_insertf32x4(quads, read<Quad>(from + 3 * stride), 3);
#elif defined(__AVX2__)
    return _mm256_insertf128_ps(_mm256_castps128_ps256(read<Quad>(from)), read<Quad>(from + stride), 1);
#else
    return read<Quad>(from);
#endif
}

// Hides where a pointer came from. The compiler would otherwise keep a pointer to each of many rows, for
// which it has too few registers, and not reach them from one with a stride.
template <class Pointer>
TURNOUT_INLINE Pointer opaque(Pointer pointer) {
    asm("" : "+r"(pointer));
    return pointer;
}

// Four columns of a matrix of words: lane r of columns[c] is word c of the row at `from + r * stride`.
struct FourColumns {
    Bits columns[4];
    TURNOUT_INLINE Bits operator[](int c) const { return columns[c]; }
};

TURNOUT_INLINE FourColumns transposed(Vec (&rows)[4]) {
    transpose_quads(rows[0], rows[1], rows[2], rows[3]);
    return {(Bits)rows[0], (Bits)rows[1], (Bits)rows[2], (Bits)rows[3]};
}

// `reorder` may first rearrange the 16 bytes of each row.
template <class Reorder = std::identity>
TURNOUT_INLINE FourColumns load_columns(const std::byte* from, Index stride, Reorder reorder = {}) {
    Vec rows[4];
    TURNOUT_UNROLL
    for (int r = 0; r < 4; ++r, from += stride)
        rows[r] = (Vec)reorder((Bits)load_quads(from = opaque(from), 4 * stride));
    return transposed(rows);
}

// The same for eight columns.
struct EightColumns {
    FourColumns halves[2];
    TURNOUT_INLINE Bits operator[](int c) const { return halves[c / 4][c % 4]; }
};

TURNOUT_INLINE EightColumns load_eight_columns(const std::byte* from, Index stride) {
#if defined(__AVX512F__)
    // Loads of 32 bytes, because inserting 16 into a vector costs as much.
    const auto two_rows = [&](const std::byte* row) TURNOUT_INLINE_LAMBDA {
        return _mm512_insertf32x8(_mm512_castps256_ps512(read<__m256>(row)), read<__m256>(row + 4 * stride),
                                  1);
    };
    Vec low[4], high[4];
    TURNOUT_UNROLL
    for (int r = 0; r < 4; ++r, from += stride) {
        const Vec a = two_rows(from = opaque(from)), b = two_rows(from + 8 * stride);
        low[r] = _mm512_shuffle_f32x4(a, b, 0x88), high[r] = _mm512_shuffle_f32x4(a, b, 0xdd);
    }
    return {transposed(low), transposed(high)};
#else
    return {load_columns(from, stride), load_columns(from + 16, stride)};
#endif
}

TURNOUT_INLINE Quad quad_of(Vec v, int quad) {
    return Quad{v[4 * quad], v[4 * quad + 1], v[4 * quad + 2], v[4 * quad + 3]};
}

TURNOUT_INLINE Quad sum_of_quads(Vec v) {
    Quad sum = quad_of(v, 0);
    for (int quad = 1; quad < kQuads; ++quad) sum += quad_of(v, quad);
    return sum;
}

TURNOUT_INLINE float total(Vec v) {
    const Quad sum = sum_of_quads(v);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Combines all lanes, and leaves the result in each.
template <int Distance = kLanes / 2, class V, class Combine>
TURNOUT_INLINE V across_lanes(V v, Combine combine) {
    const V other = [&]<int... Lane>(std::integer_sequence<int, Lane...>) TURNOUT_INLINE_LAMBDA {
        return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
    }
    (std::make_integer_sequence<int, kLanes>{});
    if constexpr (Distance == 1)
        return combine(v, other);
    else
        return across_lanes<Distance / 2>(combine(v, other), combine);
}

TURNOUT_INLINE float largest(Vec v) {
    return across_lanes(v, [](Vec a, Vec b) TURNOUT_INLINE_LAMBDA { return a > b ? a : b; })[0];
}

TURNOUT_INLINE Bits zero_extend(Halves halves) {
#if defined(__AVX512F__)
    return (Bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, Bits);
#endif
}

TURNOUT_INLINE Vec load(const float* from) { return read<Vec>(from); }

TURNOUT_INLINE Vec load(const BFloat16* from) { return (Vec)(zero_extend(read<Halves>(from)) << 16); }

TURNOUT_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(TURNOUT_NEON)
    return vcvt_f32_f16(read<float16x4_t>(from));
#else
    const Bits half = zero_extend(read<Halves>(from));
    const Bits magnitude = half & 0x7fff;
    const Bits normal = (magnitude << 13) + (112u << 23);
    const Bits subnormal = (Bits)((Vec)(magnitude | 0x3f000000) - 0.5f);
    const Bits finite = magnitude < 0x400 ? subnormal : normal;
    return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

#if defined(__AVX2__)
constexpr bool kHasPairProducts = true;
#else
constexpr bool kHasPairProducts = false;
#endif

// Each lane's two products of signed 16-bit halves, added.
TURNOUT_INLINE Bits pair_products(Bits a, Bits b) {
#if defined(__AVX512F__)
    return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return (Bits)(((Ints)a >> 16) * ((Ints)b >> 16) + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16));
#endif
}

// Of signed integers.
TURNOUT_INLINE Vec to_floats(Bits integers) { return __builtin_convertvector((Ints)integers, Vec); }

using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
using Shorts = std::int16_t __attribute__((vector_size(2 * kLanes)));

TURNOUT_INLINE Shorts sign_extend(const void* bytes) {
#if defined(__AVX512F__)
    return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(bytes));
#elif defined(__AVX2__)
    return (Shorts)_mm_cvtepi8_epi16(_mm_loadu_si64(bytes));
#else
    return __builtin_convertvector(read<Bytes>(bytes), Shorts);
#endif
}

TURNOUT_INLINE Vec load(const std::int8_t* from) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
    return __builtin_convertvector(__builtin_convertvector(sign_extend(from), Ints), Vec);
#endif
}

// Through float16, whose conversion is quick for subnormal values too. The code of NaN is read as 480.
TURNOUT_INLINE Vec load(const Float8* from) {
    const Halves halves = (Halves)sign_extend(from) << 7 & 0xbf80;
    return load(reinterpret_cast<const Float16*>(&halves)) * 256.f;
}

TURNOUT_INLINE Bits quad_numbers() {
    return []<int... Lane>(std::integer_sequence<int, Lane...>) TURNOUT_INLINE_LAMBDA {
        return Bits{Lane / 4 ...};
    }
    (std::make_integer_sequence<int, kLanes>{});
}

// Casts kQuads values to float32, and fills a quad with each.
TURNOUT_INLINE Vec one_to_a_quad(const BFloat16* from) {
#if defined(__AVX2__)
    const Bits picks = 0x01008080 + quad_numbers() * 0x02020000;  // two zero bytes, then the quad's own two
#endif
#if defined(__AVX512F__)
    return (Vec)_mm512_shuffle_epi8(_mm512_set1_epi64(read<std::int64_t>(from)), (__m512i)picks);
#elif defined(__AVX2__)
    return (Vec)_mm256_shuffle_epi8(_mm256_set1_epi32(read<std::int32_t>(from)), (__m256i)picks);
#else
    return (Vec)((Bits{} + read<std::uint16_t>(from)) << 16);
#endif
}

// Fills every quad with the same four 16-bit values, cast to float32.
template <int Words, class T>
requires(Words == 4 && sizeof(T) == 2) TURNOUT_INLINE Vec broadcast(const T* from) {
    const auto four = read<std::uint64_t>(from);
    if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512F__)
        return (Vec)_mm512_unpacklo_epi16(__m512i{}, _mm512_set1_epi64(four));
#elif defined(__AVX2__)
        return (Vec)_mm256_unpacklo_epi16(__m256i{}, _mm256_set1_epi64x(four));
#endif
    }
    using Fours = std::uint64_t __attribute__((vector_size(2 * kLanes)));
    const Fours copies = four + Fours{};
    return load(reinterpret_cast<const T*>(&copies));
}

// Of the eight bfloat16 in each quad, the first four or the last four, cast to float32.
template <int Half>
TURNOUT_INLINE Vec half_of_quads(Vec eights) {
    using Values = std::uint16_t __attribute__((vector_size(4 * kLanes)));
    constexpr auto source = [](int i) { return i / 8 * 8 + 4 * Half + i % 8 / 2 + i % 2 * 2 * kLanes; };
    return [&]<int... I>(std::integer_sequence<int, I...>) TURNOUT_INLINE_LAMBDA {
        return (Vec)__builtin_shufflevector(Values{}, (Values)eights, source(I)...);
    }
    (std::make_integer_sequence<int, 2 * kLanes>{});
}

// The bits of kLanes values of type T, rounded to nearest with ties to even.
template <class T>
TURNOUT_INLINE auto cast_to(Vec v) {
    if constexpr (std::is_same_v<T, float>) {
        return v;
    } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512BF16__)
        return (Halves)_mm512_cvtneps_pbh(v);
#else
        const Bits bits = (Bits)v;
        const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Halves);
#endif
    } else {
#if defined(__AVX512F__)
        return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
        return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(TURNOUT_NEON)
        return (Halves)vcvt_f16_f32(v);
#else
        const Bits magnitude = (Bits)v & 0x7fffffff;
        const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
        const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
        Bits half = magnitude < (113u << 23) ? subnormal : normal;
        half = magnitude >= (143u << 23) ? Bits{} + 0x7c00 : half;
        half = v == v ? half : Bits{} + 0x7e00;
        return __builtin_convertvector(half | ((Bits)v >> 16 & 0x8000), Halves);
#endif
    }
}

template <class T>
TURNOUT_INLINE void store(T* to, Vec v) {
    write(to, cast_to<T>(v));
}

// The ragged end of a row: touches only `count` elements, and loads zeros for the rest.
template <class T>
TURNOUT_INLINE Vec load(const T* from, Index count) {
    if (count >= kLanes) [[likely]]
        return load(from);
    T padded[kLanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

template <class T>
TURNOUT_INLINE void store(T* to, Vec v, Index count) {
    if (count >= kLanes) [[likely]]
        return store(to, v);
    const auto cast = cast_to<T>(v);
    std::memcpy(to, &cast, count * sizeof(T));
}

// Words that pair each value of one row with the value below it.
TURNOUT_INLINE Vec interleave(const BFloat16* upper, const BFloat16* lower) {
    const Halves a = read<Halves>(upper), b = read<Halves>(lower);
#if defined(__AVX512BF16__)
    const Bits order = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (32 << 16);
    return (Vec)_mm512_permutex2var_epi16(_mm512_castsi256_si512((__m256i)a), (__m512i)order,
                                          _mm512_castsi256_si512((__m256i)b));
#else
    return (Vec)(zero_extend(a) | zero_extend(b) << 16);
#endif
}

// Stores past the caches, which saves reading the line first. `to` must be aligned to what is
// stored, and `finish_streaming` must come before another thread reads it.
template <class T>
TURNOUT_INLINE void stream(T* to, Vec v) {
    const auto cast = cast_to<T>(v);
#if defined(__AVX512F__)
    if constexpr (sizeof cast == 64) _mm512_stream_ps(to, cast);
#endif
#if defined(__AVX2__)
    if constexpr (sizeof cast == 32) _mm256_stream_si256((__m256i*)to, (__m256i)cast);
    if constexpr (sizeof cast == 16) _mm_stream_si128((__m128i*)to, (__m128i)cast);
#else
    write(to, cast);
#endif
}

TURNOUT_INLINE void finish_streaming() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

}  // namespace turnout
