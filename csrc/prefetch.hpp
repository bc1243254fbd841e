// Fetching the next weights from memory while the present ones are multiplied.
#pragma once

#include "layouts.hpp"

namespace turnout {

// Memory that will be needed next: `rows` runs of `bytes` each.
struct Region {
    std::uintptr_t start = 0;
    Index rows = 0, bytes = 0, stride = 0;

    Region() = default;

    template <class T>
    Region(Matrix<T> m)
        : start(reinterpret_cast<std::uintptr_t>(m.data)),
          rows(m.rows),
          bytes(m.columns * sizeof(T)),
          stride(m.stride * sizeof(T)) {
        if (rows > 0 && bytes == stride) bytes *= std::exchange(rows, 1);
    }
};

// It never faults, so the bytes may lie past the end of an array.
template <Index Count>
TURNOUT_INLINE void prefetch(const void* array, Index offset) {
    TURNOUT_UNROLL
    for (Index line = 0; line < Count; line += kLineBytes)
        __builtin_prefetch(
            reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(array) + offset + line));
}

enum Level { kL2 = 2, kL1 = 3 };  // as __builtin_prefetch numbers them

// One cache line of each of Rows rows.
template <int Rows, Level Into = kL1>
TURNOUT_INLINE void prefetch_rows(const void* array, Index offset, Index stride) {
    std::uintptr_t row = reinterpret_cast<std::uintptr_t>(array) + offset;
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
        if (r % 4 == 0) row = opaque(r == 0 ? row : row + 4 * stride);
        __builtin_prefetch(reinterpret_cast<const void*>(row + r % 4 * stride), 0, Into);
    }
}

// Brings a region into L2 at an even pace, so that memory is busy while a GEMM computes. With
// few tokens per expert this overlap is the difference between max(memory, compute) and their sum.
class Prefetcher {
  public:
    // The region is spread over this many calls of `advance`.
    Prefetcher(Region region, Index calls)
        : next_(region.start),
          row_end_(region.start + region.bytes),
          rows_left_(region.rows),
          bytes_(region.bytes),
          stride_(region.stride),
          burst_(kLineBytes *
                 std::min(kLongestBurst, ceil_div(region.rows * ceil_div(region.bytes, kLineBytes),
                                                  std::max<Index>(calls, 1)))) {}

    TURNOUT_INLINE void advance() {
        if (rows_left_ == 0) return;
        for (const std::uintptr_t end = next_ + burst_; next_ < end; next_ += kLineBytes) {
            __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, kL2);
        }
        if (next_ >= row_end_) {
            row_end_ += stride_;
            next_ = row_end_ - bytes_;
            --rows_left_;
        }
    }

  private:
    static constexpr Index kLongestBurst = 16;  // cache lines: more would wait for each other

    std::uintptr_t next_, row_end_;
    Index rows_left_, bytes_, stride_, burst_;
};

}  // namespace turnout
