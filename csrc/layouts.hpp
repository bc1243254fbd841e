// Views of matrices in memory: as the caller stores them, and as the GEMMs want to read them.
#pragma once

#include <algorithm>

#include "simd.hpp"

namespace turnout {

struct Range {
    Index begin, end;
    Index size() const { return end - begin; }
    // The piece that starts at `from` and is at most `length` long.
    Range block(Index from, Index length) const { return {from, std::min(from + length, end)}; }
};

// An odd number of cache lines, so that successive rows fall into different cache sets.
template <class T>
constexpr Index padded_stride(Index columns) {
    constexpr Index per_line = kLineBytes / sizeof(T);
    return (ceil_div(columns, per_line) | 1) * per_line;
}

// Row-major, with contiguous rows.
template <class T>
struct Matrix {
    T* data;
    Index rows, columns, stride;

    T* row(Index r) const { return data + r * stride; }
    Matrix slice_rows(Range r) const { return {row(r.begin), r.size(), columns, stride}; }
    Matrix slice_columns(Range c) const { return {data + c.begin, rows, c.size(), stride}; }
    Matrix<const T> read_only() const { return {data, rows, columns, stride}; }
};

// Hands out consecutive pieces of one buffer. With no buffer it only adds up their sizes.
struct Carver {
    std::byte* buffer = nullptr;
    Index used = 0;

    template <class T>
    T* take(Index count) {
        T* piece = buffer ? reinterpret_cast<T*>(buffer + used) : nullptr;
        used += round_up(count * sizeof(T), kLineBytes);
        return piece;
    }

    // Rows are padded, so whole vectors may be stored at their ends.
    template <class T>
    Matrix<T> matrix(Index rows, Index columns) {
        const Index stride = padded_stride<T>(columns);
        return {take<T>(rows * stride), rows, columns, stride};
    }
};

// Copies a row and pads it with zeros to a whole vector.
template <class From, class To>
TURNOUT_INLINE void copy_row(const From* from, Index count, To* to) {
    Index i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
        TURNOUT_UNROLL
        for (Index v = 0; v < 4 * kLanes; v += kLanes) store(to + i + v, load(from + i + v));
    }
#pragma GCC unroll 1
    for (; i < count; i += kLanes) store(to + i, load(from + i, count - i));
}

// Rounds a row of sums to T. With `streaming` it is whole cache lines, and bypasses the caches.
template <class T>
TURNOUT_INLINE void round_row(const float* sums, Index count, T* to, bool streaming) {
    for (Index c = 0; c < count; c += kLanes)
        streaming ? stream(to + c, load(sums + c)) : store(to + c, load(sums + c, count - c), count - c);
}

// A GEMM operand whose rows are summed over, cut into panels that are Width columns wide. A step is
// one row of words: one row of float32, or two rows of bfloat16 with their values interleaved.
//
//              panel 0                       panel 1
//   step 0     r0c0 r1c0  r0c1 r1c1 ...      r0cW r1cW ...      (for bfloat16)
//   step 1     r2c0 r3c0  r2c1 r3c1 ...      r2cW r3cW ...
//
// Each panel is contiguous. Its steps are padded with zeros to a multiple of StepUnit.
template <class Op, Index Width, Index StepUnit = 1>
struct Panels {
    Index rows, steps, columns;
    float* words;

    Panels(Carver& memory, Index rows, Index columns)
        : rows(rows),
          steps(round_up(ceil_div(rows, kPerWord<Op>), StepUnit)),
          columns(columns),
          words(memory.take<float>(ceil_div(columns, Width) * panel_stride())) {}

    Index panel_stride() const { return padded_stride<float>(steps * Width); }

    float* at(Index step, Index column) const {
        return words + std::size_t(column) / Width * panel_stride() + step * Width +
               std::size_t(column) % Width;
    }

    // Packs `rows` of the matrix, which `row_at` returns one by one. They start on a whole word.
    template <class RowAt>
    void pack(Range rows, RowAt row_at) const {
        const Index stride = panel_stride(), columns = this->columns;
        for (Index r = rows.begin; r < rows.end; r += kPerWord<Op>) {
            const auto* upper = row_at(r);
            const auto* lower = kPerWord<Op> == 2 && r + 1 < rows.end ? row_at(r + 1) : nullptr;
            float* to = at(r / kPerWord<Op>, 0);
            Index c = 0;
            for (; c + Width <= columns; c += Width, to += stride) {
                TURNOUT_UNROLL
                for (Index i = 0; i < Width; i += kLanes)
                    store(to + i, words_at(upper, lower, c + i, kLanes));
            }
            for (; c < columns; c += kLanes, to += kLanes) store(to, words_at(upper, lower, c, columns - c));
        }
        if (StepUnit > 1 && rows.size() > 0 && rows.end == this->rows) {
            const Index filled = ceil_div(rows.end, kPerWord<Op>);
            for (Index c = 0; c < columns; c += Width) std::fill(at(filled, c), at(steps, c), 0.f);
        }
    }

  private:
    template <class T>
    static TURNOUT_INLINE Vec words_at(const T* upper, const T* lower, Index column, Index count) {
        if constexpr (kPerWord<Op> == 1) {
            return load(upper + column, count);
        } else {
            if (lower && count >= kLanes) [[likely]]
                return interleave(upper + column, lower + column);
            const Vec high = lower ? load(lower + column, count) : Vec{};
            return (Vec)((Bits)load(upper + column, count) >> 16 | (Bits)high);
        }
    }
};

}  // namespace turnout
