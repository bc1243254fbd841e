// One expert's weight matrix, unquantised or in any format, and what the GEMMs know about a format.
#pragma once

#include <span>
#include <string_view>

#include "prefetch.hpp"
#include "turnout.h"

namespace turnout {

constexpr Index kBlock = 32;  // the weights of a row that share a scale, in most formats
constexpr Index kSpan = 256;  // the weights of a row that are unpacked at a time: whole blocks of any format

struct Weights;
struct Int8Tokens;
struct CodeBlock;

// Formats that are decoded along a row, in row_formats.hpp.
enum class RowFormat { kNone, kInt8, kInt4, kMxfp8, kFp8 };

// A row of the table in formats.cpp.
struct Format {
    std::string_view name;
    Index block_values, block_bytes;  // how far apart the blocks lie in a row
    Index (*row_bytes)(Index columns);
    bool has_ragged_rows;  // whether the last block of a row may be incomplete
    RowFormat row_format;

    // The rest is for integer formats, and is null or false for the others.
    void (*unpack)(const Weights& strip, Range columns, CodeBlock* blocks);
    void (*gemm_int8)(const Int8Tokens&, const Weights&, Matrix<float> out, Region next, std::byte* scratch);
    bool has_8_bit_codes;
};

// Format number n is entry n - 1.
std::span<const Format> formats();

struct Weights {
    const std::byte* data;
    Index rows, columns;
    Index stride, row_bytes;  // in bytes
    const Format* format;     // null if unquantised
    bool int8_activations;

    // Of "fp8", whose scales are a separate matrix.
    struct BlockScales {
        const float* data;
        Index block_rows, block_columns, first_row;
    } scales;

    template <class T>
    static Weights of(const TurnoutWeights& all, Index expert, Index rows, Index columns) {
        const Format* format = all.format ? &formats()[all.format - 1] : nullptr;
        const Index unit = format ? 1 : sizeof(T);
        const Index scales_per_expert =
            all.scales ? ceil_div(rows, all.block_rows) * ceil_div(columns, all.block_columns) : 0;
        return {static_cast<const std::byte*>(all.data) + expert * all.expert_stride * unit,
                rows,
                columns,
                all.row_stride * unit,
                format ? format->row_bytes(columns) : columns * unit,
                format,
                all.int8_activations && format && format->gemm_int8,
                {all.scales + expert * scales_per_expert, all.block_rows, all.block_columns, 0}};
    }

    const std::byte* row(Index r) const { return data + r * stride; }

    Weights slice_rows(Range r) const {
        Weights slice = *this;
        slice.data = row(r.begin), slice.rows = r.size(), slice.scales.first_row += r.begin;
        return slice;
    }

    template <class T>
    Matrix<const T> unquantised() const {
        return {reinterpret_cast<const T*>(data), rows, columns, stride / Index(sizeof(T))};
    }

    // A range of columns must start on a multiple of this.
    Index column_unit() const { return format ? format->block_values : 1; }

    // The memory of the rows from `first` on, and of at most `count` of them.
    Region region(Index first, Index count) const {
        return Matrix<const std::byte>{row(first), std::min(count, rows - first), row_bytes, stride};
    }

    // The memory of a block of the matrix. Scales that follow all of a row's values are left out.
    Region region(Range block_rows, Range block_columns) const {
        const Index values = column_unit(), bytes = format ? format->block_bytes : row_bytes / columns;
        return Matrix<const std::byte>{row(block_rows.begin) + block_columns.begin / values * bytes,
                                       block_rows.size(), ceil_div(block_columns.size(), values) * bytes,
                                       stride};
    }
};

// How many bytes ahead each run is prefetched, and where to. Sixteen runs would crowd L1. Measured on Zen 4
// for those, and on Zen 3 for fewer.
constexpr Index kRunLookahead = kLanes < 16 ? 256 : 768;
constexpr Level kRunLevel = kLanes < 16 ? kL1 : kL2;

// For few tokens, whose GEMM waits for memory. That delivers several distant streams about a fifth faster
// than one. So the rows are cut into `count` equal runs, and a strip takes the next row of each:
//
//   rows    0 1 2 | 3 4 5 | 6 7 8 | 9 10 11      the strips are (0 3 6 9), (1 4 7 10) and (2 5 8 11)
//
// Calls body(rows) for each range that is cut in this way, and returns the first row that is left over.
template <class Body>
TURNOUT_INLINE Index for_each_set_of_runs(const Weights& weights, Index count, Body body) {
    constexpr Index kCacheWayBytes = 4096;
    Index first = 0;
    for (Index run; (run = (weights.rows - first) / count) > 0; first += run * count) {
        // Runs that lie a multiple of half a way apart would crowd into the same sets of L1.
        if (run > 1 && run * weights.stride % (kCacheWayBytes / 2) == 0 &&
            weights.stride % (kCacheWayBytes / 2) != 0)
            --run;
        body(Range{first, first + run * count});
    }
    return first;
}

// Calls body(rows, columns, next) for each block of the weights' `all_columns`, down the rows first. `next`
// is the memory of the following block.
template <class Body>
TURNOUT_INLINE void for_each_weight_block(const Weights& weights, Range all_columns, Index height,
                                          Index width, Body body) {
    const Range all_rows{0, weights.rows};
    for (Index c = all_columns.begin; c < all_columns.end; c += width) {
        const Range columns = all_columns.block(c, width);
        for (Index r = 0; r < weights.rows; r += height) {
            const Range rows = all_rows.block(r, height);
            Region next;
            if (rows.end < weights.rows) {
                next = weights.region(all_rows.block(rows.end, height), columns);
            } else if (columns.end < all_columns.end) {
                next = weights.region(all_rows.block(0, height), all_columns.block(columns.end, width));
            }
            body(rows, columns, next);
        }
    }
}

// 32 consecutive weights of each of kLanes rows, unpacked from any integer format. A lane is a row:
//
//                 lane 0            lane 1
//   codes[0]      r0: c0 c1 c2 c3   r1: c0 c1 c2 c3   ...
//   codes[1]      r0: c4 c5 c6 c7   r1: c4 c5 c6 c7   ...
//
// A code is an unsigned byte, and stands for scale * code + offset. Formats with a scale for each 16
// weights use scale[1] and offset[1] for the second half.
struct CodeBlock {
    Bits codes[kBlock / 4];
    Vec scale[2], offset[2];
};

}  // namespace turnout
