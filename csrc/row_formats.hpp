// The formats that are decoded along a row, on exact activations: Turnout's own, and FP8 with block scales.
//
// Each says how to dequantise a row, and how to multiply a few rows by one token without doing so.
#pragma once

#include "weights.hpp"

namespace turnout {

constexpr int kDotRows = 4;

// Formats whose values lie in order, a byte each. `F` gives their type, and says where the scales are.
template <class F>
struct ByteRows {
    struct Row {
        const std::byte *values, *scales;
    };

    static Row row(const Weights& weights, Index r) { return {weights.row(r), F::scales(weights, r)}; }
    static constexpr Index prepared_floats(Index width) { return round_up(width, kLanes); }

    // `columns` starts on a whole block. It writes whole vectors.
    template <class Op>
    static TURNOUT_INLINE void dequantize(const Weights& weights, Index r, Range columns, Op* to) {
        const Row from = row(weights, r);
        const Index width = weights.columns, span = F::span(weights);
        for (Index c = columns.begin, group = c / span; c < columns.end; ++group) {
            const float scale = F::scale(from.scales, group);
            const Index end = std::min((group + 1) * span, columns.end);
            for (; c + kBlock <= end; c += kBlock, to += kBlock) {
                TURNOUT_UNROLL
                for (Index i = 0; i < kBlock; i += kLanes) store(to + i, load(values(from) + c + i) * scale);
            }
            for (; c < end; c += kLanes, to += kLanes) store(to, load(values(from) + c, width - c) * scale);
        }
    }

    // `quad_at(c)` gives the token's features c to c + 3, and zeros past the last.
    template <class QuadAt>
    static void prepare(Index width, QuadAt quad_at, float* x) {
        for (Index c = 0; c < prepared_floats(width); c += 4) write(x + c, quad_at(c));
    }

    static TURNOUT_INLINE void dot(const Weights& weights, const Row (&rows)[kDotRows], const float* x,
                                   const std::byte* ahead, Vec (&sums)[kDotRows]) {
        const Index width = weights.columns, span = F::span(weights);
        for (Index first = 0, group = 0; first < width; first += span, ++group) {
            const Index end = std::min(first + span, width);
            // Two sums to a row, or the next multiply-add would wait for the last.
            Vec parts[2][kDotRows] = {};
            Index c = first;
            for (; c + 2 * kLanes <= end; c += 2 * kLanes) {
                prefetch<2 * kLanes * kDotRows>(ahead, c * kDotRows);
                TURNOUT_UNROLL
                for (int i = 0; i < 2; ++i) {
                    const Vec features = load(x + c + i * kLanes);
                    TURNOUT_UNROLL
                    for (int r = 0; r < kDotRows; ++r)
                        parts[i][r] = fma(load(values(rows[r]) + c + i * kLanes), features, parts[i][r]);
                }
            }
            for (; c < end; c += kLanes) {
                TURNOUT_UNROLL
                for (int r = 0; r < kDotRows; ++r)
                    parts[0][r] = fma(load(values(rows[r]) + c, end - c), load(x + c), parts[0][r]);
            }
            TURNOUT_UNROLL
            for (int r = 0; r < kDotRows; ++r) {
                const Vec scale = splat(F::scale(rows[r].scales, group));
                sums[r] = fma(parts[0][r] + parts[1][r], scale, sums[r]);
            }
        }
    }

  private:
    static auto values(Row row) { return reinterpret_cast<const typename F::Value*>(row.values); }
};

// Signed bytes, and one float32 scale.
struct Int8Rows : ByteRows<Int8Rows> {
    using Value = std::int8_t;
    static Index span(const Weights& weights) { return weights.columns; }
    static const std::byte* scales(const Weights& weights, Index r) {
        return weights.row(r) + weights.columns;
    }
    static TURNOUT_INLINE float scale(const std::byte* scales, Index) { return read<float>(scales); }
};

// E4M3 values, and then a byte of exponent for each 32.
struct Mxfp8Rows : ByteRows<Mxfp8Rows> {
    using Value = Float8;
    static constexpr Index row_bytes(Index width) { return width + ceil_div(width, kBlock); }
    static constexpr Index span(const Weights&) { return kBlock; }
    static const std::byte* scales(const Weights& weights, Index r) {
        return weights.row(r) + weights.columns;
    }
    static TURNOUT_INLINE float scale(const std::byte* scales, Index group) {
        return std::bit_cast<float>(std::uint32_t(scales[group]) << 23);
    }
};

// E4M3 values. A separate matrix has a float32 scale for each block, usually of 128 x 128.
struct Fp8Rows : ByteRows<Fp8Rows> {
    using Value = Float8;
    static constexpr Index row_bytes(Index width) { return width; }
    static Index span(const Weights& weights) { return weights.scales.block_columns; }
    static const std::byte* scales(const Weights& weights, Index r) {
        const auto& [data, block_rows, block_columns, first_row] = weights.scales;
        return reinterpret_cast<const std::byte*>(data + (first_row + r) / block_rows *
                                                             ceil_div(weights.columns, block_columns));
    }
    static TURNOUT_INLINE float scale(const std::byte* scales, Index group) {
        return read<float>(scales + 4 * group);
    }
};

// Each 32 values are four words, and their bfloat16 scales follow them all. Nibble n of word w holds value 4n
// + w, plus 8.
//
// A dot product is bound by arithmetic. With `Fixed`, each eight features that meet one word become
// 16-bit integers with a scale, which takes a quarter fewer operations. That is for 16-bit tokens,
// whose own rounding is coarser.
template <bool Fixed>
struct Int4Rows {
    using Row = const std::byte*;
    using PackedRows = const Row[kDotRows];

    static constexpr Index kBlockBytes = 16, kNibbles = 8;
    static constexpr Index kStep = kQuads * kBlock;  // the values in one vector of words

    static Row row(const Weights& weights, Index r) { return weights.row(r); }
    static constexpr Index prepared_floats(Index width) { return ceil_div(width, kStep) * (kStep + kLanes); }

    template <class Op>
    static TURNOUT_INLINE void dequantize(const Weights& weights, Index r, Range columns, Op* to) {
        const std::byte* row = weights.row(r);
        const std::byte* scales = row + ceil_div(weights.columns, kBlock) * kBlockBytes;
        for (Index g = columns.begin / kBlock; g < ceil_div(columns.end, kBlock); ++g, to += kBlock) {
            const Bits words = (Bits)broadcast<4>(reinterpret_cast<const float*>(row + g * kBlockBytes));
            const Vec scale = (Vec)((Bits{} + read<std::uint16_t>(scales + 2 * g)) << 16),
                      offset = -8.f * scale;
            TURNOUT_UNROLL
            for (int n = 0; n < kNibbles; n += kQuads)
                store(to + 4 * n, fma(to_floats(words >> (4 * (quad_numbers() + n)) & 15), scale, offset));
        }
    }

    // For each vector of words: the features in the order of its nibbles, and what the offset adds.
    template <class QuadAt>
    static void prepare(Index width, QuadAt quad_at, float* x) {
        for (Index first = 0; first < width; first += kStep, x += kStep + kLanes) {
            for (int quad = 0; quad < kQuads; ++quad) {
                Quad sum{};
                TURNOUT_UNROLL
                for (int n = 0; n < kNibbles; ++n) {
                    const Quad features = quad_at(first + quad * kBlock + 4 * n);
                    write(x + n * kLanes + 4 * quad, features * (Fixed ? 1.f : 1.f / (1 << place(n))));
                    sum += features;
                }
                write(x + kStep + 4 * quad, -8.f * sum);
            }
            if constexpr (Fixed) to_fixed_point(x);
        }
    }

    static TURNOUT_INLINE void dot(const Weights& weights, PackedRows& rows, const float* x,
                                   const std::byte* ahead, Vec (&sums)[kDotRows]) {
        const Index groups = ceil_div(weights.columns, kBlock), scales = groups * kBlockBytes;
        Index g = 0;
        for (; g + kQuads <= groups; g += kQuads, x += kStep + kLanes) {
            prefetch<kQuads*(kBlockBytes + 2) * kDotRows>(ahead, g * (kBlockBytes + 2) * kDotRows);
            step(rows, g * kBlockBytes, scales + 2 * g, x, sums);
        }
        if (g == groups) return;
        std::byte padded[kDotRows][kQuads * (kBlockBytes + 2)] = {};
        for (int r = 0; r < kDotRows; ++r) {
            std::memcpy(padded[r], rows[r] + g * kBlockBytes, (groups - g) * kBlockBytes);
            std::memcpy(padded[r] + sizeof(Bits), rows[r] + scales + 2 * g, (groups - g) * 2);
        }
        step({padded[0], padded[1], padded[2], padded[3]}, 0, sizeof(Bits), x, sums);
    }

  private:
    // A nibble is masked where it lies, which saves a shift: the features are scaled down to match.
    // The last one holds the sign bit, so it is shifted instead.
    static constexpr int place(int nibble) { return nibble == kNibbles - 1 ? 0 : 4 * nibble; }

    // It leaves four vectors of pairs (nibble n, nibble n + 4), then the scale, and the offset's sum.
    static TURNOUT_INLINE void to_fixed_point(float* x) {
        constexpr float kRoundToInteger = 0x1.8p23f, kLargest = 32767;
        Bits peak = (Bits)splat(1e-30f), codes[kNibbles], total{};
        for (int n = 0; n < kNibbles; ++n) {
            const Bits size = read<Bits>(x + n * kLanes) & 0x7fffffff;  // as bits, so that NaN wins
            peak = size > peak ? size : peak;
        }
        const Vec inverse = kLargest / (Vec)peak;
        for (int n = 0; n < kNibbles; ++n) {
            const Vec shifted = fma(load(x + n * kLanes), inverse, splat(kRoundToInteger));
            total += codes[n] = (Bits)shifted - (Bits)splat(kRoundToInteger);
        }
        for (int n = 0; n < 4; ++n) write(x + n * kLanes, (codes[n] & 0xffff) | codes[n + 4] << 16);
        write(x + 4 * kLanes, (Vec)peak / kLargest);
        write(x + kStep, -(total << 3));
    }

    static TURNOUT_INLINE void step(PackedRows& rows, Index values, Index scales, const float* x,
                                    Vec (&sums)[kDotRows]) requires Fixed {
        TURNOUT_UNROLL
        for (int r = 0; r < kDotRows; ++r) {
            const Bits words = read<Bits>(rows[r] + values);
            Bits part = read<Bits>(x + kStep);
            TURNOUT_UNROLL
            for (int n = 0; n < 4; ++n)
                part += pair_products(words >> 4 * n & 0x000f000f, read<Bits>(x + n * kLanes));
            const Vec scale = one_to_a_quad(reinterpret_cast<const BFloat16*>(rows[r] + scales));
            sums[r] = fma(to_floats(part) * load(x + 4 * kLanes), scale, sums[r]);
        }
    }

    static TURNOUT_INLINE void step(PackedRows& rows, Index values, Index scales, const float* x,
                                    Vec (&sums)[kDotRows]) requires(!Fixed) {
        Bits words[kDotRows];
        Vec parts[kDotRows];
        TURNOUT_UNROLL
        for (int r = 0; r < kDotRows; ++r) {
            words[r] = read<Bits>(rows[r] + values);
            parts[r] = load(x + kStep);
        }
        TURNOUT_UNROLL
        for (int n = 0; n < kNibbles; ++n) {
            const Vec features = load(x + n * kLanes);
            TURNOUT_UNROLL
            for (int r = 0; r < kDotRows; ++r) {
                const Bits nibbles = n == kNibbles - 1 ? words[r] >> 28 : words[r] & 15u << place(n);
                parts[r] = multiply_add<float>(to_floats(nibbles), features, parts[r]);
            }
        }
        TURNOUT_UNROLL
        for (int r = 0; r < kDotRows; ++r)
            sums[r] =
                fma(parts[r], one_to_a_quad(reinterpret_cast<const BFloat16*>(rows[r] + scales)), sums[r]);
    }
};

// Calls body(F{}) for tokens of type T.
template <class T, class Body>
TURNOUT_INLINE void with_row_format(RowFormat format, Body body) {
    using Int4ForT = Int4Rows<(kHasPairProducts && sizeof(T) == 2)>;
    switch (format) {
        case RowFormat::kInt8: return body(Int8Rows{});
        case RowFormat::kInt4: return body(Int4ForT{});
        case RowFormat::kMxfp8: return body(Mxfp8Rows{});
        case RowFormat::kFp8: return body(Fp8Rows{});
        case RowFormat::kNone: return;
    }
}

}  // namespace turnout
