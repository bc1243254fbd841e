// The micro-kernel of the floating-point vector GEMMs: a tile of sums that stays in registers.
#pragma once

#include "prefetch.hpp"

namespace turnout {

constexpr Index kStepsPerPrefetch = 4;

// sums[r][v] = the sum over s < steps of broadcast(left[r] + s * LeftStep) * right[v][s * RightStep],
// with strides in words. Where Left has 16 bits, each of its values is cast to float32. `finish`
// gets the sums while they are still in registers.
//
// With Words = 1 each step is an outer product, and every lane is a finished sum. With Words = 4
// each quad is a dot product, whose four lanes `finish` has yet to add.
template <class Op, int Words, Index LeftStep, Index RightStep, int Rows, int Vectors, class Left,
          class Finish>
TURNOUT_INLINE void tile(const Left* const (&left)[Rows], const void* right, Index vector_stride, Index steps,
                         Prefetcher& prefetcher, Finish finish) {
    Vec sums[Rows][Vectors];
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
        TURNOUT_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec{};
    }
    const auto step = [&](Index s) TURNOUT_INLINE_LAMBDA {
        Vec columns[Vectors];
        TURNOUT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            columns[v] = load(static_cast<const float*>(right) + v * vector_stride + s * RightStep);
        }
        TURNOUT_UNROLL
        for (int r = 0; r < Rows; ++r) {
            const Vec row = broadcast<Words>(left[r] + s * LeftStep);
            TURNOUT_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add<Op>(row, columns[v], sums[r][v]);
        }
    };
    Index s = 0;
    for (; s + kStepsPerPrefetch <= steps; s += kStepsPerPrefetch) {
        prefetcher.advance();
        TURNOUT_UNROLL
        for (Index i = 0; i < kStepsPerPrefetch; ++i) step(s + i);
    }
#pragma GCC unroll 1
    for (; s < steps; ++s) step(s);
    finish(sums);
}

// The size of the next tile when `left` remain. The last two share evenly: thin tiles are slow.
constexpr Index next_tile_size(Index left, Index largest) {
    return left >= 2 * largest ? largest : left > largest ? (left + 1) / 2 : left;
}

}  // namespace turnout
