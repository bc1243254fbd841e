// Turning a block of quantised weights into floating-point operands, for the GEMMs on exact tokens.
#pragma once

#include "row_formats.hpp"
#include "simd_bytes.hpp"

namespace turnout {

// `dequantize` wastes nothing on a multiple of this many rows.
constexpr Index kDequantizedRows = kLanes;

TURNOUT_INLINE Vec load_codes(const std::uint8_t* from) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
    return to_floats(Bits{from[0], from[1], from[2], from[3]});
#endif
}

// From CodeBlocks, whose lanes are rows, back to rows.
template <class Op>
void dequantize_codes(const CodeBlock* blocks, Index count, Matrix<Op> out) {
    // Row r has the 16 codes of a half block in quad r / 4 of vector r % 4.
    alignas(kLineBytes) std::uint8_t codes[kSpan / 16][4][kQuads][16];
    for (Index half = 0; half < 2 * count; ++half) {
        const Bits* words = blocks[half / 2].codes + half % 2 * 4;
        Vec rows[4] = {(Vec)words[0], (Vec)words[1], (Vec)words[2], (Vec)words[3]};
        transpose_quads(rows[0], rows[1], rows[2], rows[3]);
        for (int r = 0; r < 4; ++r) write(codes[half][r], rows[r]);
    }
    for (Index r = 0; r < out.rows; ++r) {
        Op* to = out.row(r);
        for (Index b = 0; b < count; ++b) {
            TURNOUT_UNROLL
            for (int half = 0; half < 2; ++half, to += 16) {
                const Vec scale = splat(blocks[b].scale[half][r]), offset = splat(blocks[b].offset[half][r]);
                TURNOUT_UNROLL
                for (int i = 0; i < 16; i += kLanes)
                    store(to + i, fma(load_codes(codes[2 * b + half][r % 4][r / 4] + i), scale, offset));
            }
        }
    }
}

// Writes `columns` of all rows of `weights` to `out`. They start on a multiple of `column_unit`. Whatever
// `out` gets past their end, up to a multiple of 32, is zero or is a finite multiple of a scale.
template <class Op>
TURNOUT_NOINLINE void dequantize(const Weights& weights, Range columns, Matrix<Op> out) {
    if (weights.format->row_format != RowFormat::kNone) {
        return with_row_format<float>(weights.format->row_format, [&](auto format) {
            for (Index r = 0; r < weights.rows; ++r) format.dequantize(weights, r, columns, out.row(r));
        });
    }
    CodeBlock blocks[kSpan / kBlock];
    for (Index r = 0; r < weights.rows; r += kLanes) {
        const Range rows = Range{0, weights.rows}.block(r, kLanes);
        for (Index c = columns.begin; c < columns.end; c += kSpan) {
            const Range span = columns.block(c, kSpan);
            weights.format->unpack(weights.slice_rows(rows), span, blocks);
            dequantize_codes(
                blocks, ceil_div(span.size(), kBlock),
                out.slice_rows(rows).slice_columns({c - columns.begin, span.end - columns.begin}));
        }
    }
}

// The same into contiguous rows, which have no padding to write past their end.
inline void dequantize_rows(const Weights& weights, float* out) {
    alignas(kLineBytes) float block[kDequantizedRows][kSpan];
    for (Index r = 0; r < weights.rows; r += kDequantizedRows) {
        const Range rows = Range{0, weights.rows}.block(r, kDequantizedRows);
        for (Index c = 0; c < weights.columns; c += kSpan) {
            const Range span = Range{0, weights.columns}.block(c, kSpan);
            dequantize(weights.slice_rows(rows), span,
                       Matrix<float>{block[0], rows.size(), span.size(), kSpan});
            for (Index i = 0; i < rows.size(); ++i)
                std::copy_n(block[i], span.size(), out + (r + i) * weights.columns + c);
        }
    }
}

// Packs a block of weights of any format as the operand whose rows are summed over. `rows` starts on a
// whole word, and `scratch` has room for kDequantizedRows of `columns`.
template <class T, class Op, Index Width, Index StepUnit>
void pack_weights(const Weights& weights, Range rows, Range columns,
                  const Panels<Op, Width, StepUnit>& panels, Carver scratch) {
    if (!weights.format) {
        const Matrix<const T> block = weights.unquantised<T>().slice_rows(rows).slice_columns(columns);
        return panels.pack({0, block.rows}, [&](Index r) { return block.row(r); });
    }
    const Matrix<Op> strip = scratch.matrix<Op>(kDequantizedRows, round_up(columns.size(), kBlock));
    for (Index first = rows.begin; first < rows.end; first += kDequantizedRows) {
        const Range part = rows.block(first, kDequantizedRows);
        dequantize(weights.slice_rows(part), columns, strip);
        panels.pack({first - rows.begin, part.end - rows.begin},
                    [&](Index r) { return strip.row(r % kDequantizedRows); });
    }
}

}  // namespace turnout
