// The small parts of a decoder layer, on rows of float32: linear projections, biases and RMSNorm.
#pragma once

#include <cmath>

#include "low_rank.hpp"
#include "passes.hpp"
#include "problem.hpp"
#include "team.hpp"

namespace turnout {

// Up to kLanes of the `count` values that start at `offset`.
TURNOUT_INLINE Vec load(const TurnoutVector& vector, Index offset, Index count) {
    return with_dtype(vector.dtype, [&]<class T>(T) TURNOUT_INLINE_LAMBDA {
        return load(static_cast<const T*>(vector.data) + offset, count);
    });
}

// Calls body(column, count) for each vector of a row. `count` is how many values are left from there.
template <class Body>
TURNOUT_INLINE void for_each_vector(Index width, Body body) {
    Index column = 0;
    for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
    if (column < width) body(column, width - column);
}

inline void add_scaled(float* sum, const float* row, float scale, Index width) {
    for_each_vector(width, [&](Index c, Index count) TURNOUT_INLINE_LAMBDA {
        store(sum + c, fma(load(row + c, count), splat(scale), load(sum + c, count)), count);
    });
}

inline void add_scaled(float* sum, const TurnoutVector& vector, Index offset, float scale, Index width) {
    for_each_vector(width, [&](Index c, Index count) TURNOUT_INLINE_LAMBDA {
        store(sum + c, fma(load(vector, offset + c, count), splat(scale), load(sum + c, count)), count);
    });
}

// RMSNorm. `to` may be `row`.
inline void normalize(const TurnoutNorm& norm, const float* row, Index width, float* to) {
    Vec squares{};
    for_each_vector(width, [&](Index c, Index count) TURNOUT_INLINE_LAMBDA {
        squares = fma(load(row + c, count), load(row + c, count), squares);
    });
    const float scale = 1 / std::sqrt(total(squares) / width + float(norm.epsilon));
    for_each_vector(width, [&](Index c, Index count) TURNOUT_INLINE_LAMBDA {
        store(to + c, load(row + c, count) * scale * load(norm.weight, c, count), count);
    });
}

// Contiguous rows, and the expert of each run of them.
struct Inputs {
    const float* data;
    Index rows, width;
    Index groups = 1;
    const std::int32_t* ends = nullptr;
};

// Adds an adapter's part of the product to y.
inline void add_adapter(Host host, const TurnoutLowRank& lora, Inputs x, Index outputs, float* y) {
    constexpr Index kRowsInTask = 64;
    if (!lora.rank) return;
    std::vector<Group>& groups = reused_list<Group>();
    for (Index e = 0, begin = 0; e < x.groups; ++e) {
        const Index end = x.ends ? x.ends[e] : x.rows;
        append_groups(groups, e, {std::exchange(begin, end), end}, kRowsInTask, 1);
    }
    struct Scratch {
        LowRank factors;
        Matrix<float> codes;
    };
    const auto scratch_in = [&](Carver& memory) {
        return Scratch{{memory, lora, outputs, x.width}, memory.matrix<float>(kRowsInTask, lora.rank)};
    };
    Carver measure;
    scratch_in(measure);
    std::byte* all_memory = Workspace::of_this_thread().per_group.reserve(host.threads * measure.used);
    const Index work = Index(groups.size()) * gemm_work(0, lora.rank, x.width + outputs) +
                       x.rows * lora.rank * (x.width + outputs) / kLanes;
    Threads(host.threads, host.parallel_for).run(groups.size(), work, [&](Index task, Index thread) {
        const auto [expert, rows] = groups[task];
        Carver memory{all_memory + thread * measure.used};
        const Scratch s = scratch_in(memory);
        const Matrix<float> codes = s.codes.slice_rows({0, rows.size()});
        const float* first = x.data + rows.begin * x.width;
        const auto row_at = [&](Index r) { return first + r * x.width; };
        to_codes({0, rows.size()}, row_at, s.factors.a(expert), s.factors.scale(), codes);
        s.factors.prepare(expert, {0, outputs});
        add_from_codes(codes, s.factors.b(expert), {y + rows.begin * outputs, rows.size(), outputs, outputs});
    });
}

inline void multiply_by_weights(Host host, const TurnoutMatrix& matrix, Inputs x, Index outputs, float* y) {
    const TurnoutLinear call{
        x.rows,       x.groups,          x.width, outputs, matrix.dtype,   matrix.transposed,
        host.threads, host.parallel_for, x.data,  x.ends,  matrix.weights, nullptr};
    with_dtype(matrix.dtype, [&]<class T>(T) { Passes<T>::linear_float32(call, y); });
}

// y = x * transpose(weights + adapter), with no bias.
inline void multiply(Host host, const TurnoutMatrix& matrix, Inputs x, Index outputs, float* y) {
    multiply_by_weights(host, matrix, x, outputs, y);
    add_adapter(host, matrix.lora, x, outputs, y);
}

inline void project(Host host, const TurnoutProjection& projection, Inputs x, Index outputs, float* y) {
    const Index* order = projection.order;
    float* sums = order ? Workspace::of_this_thread().token_sums.reserve<float>(x.rows * outputs) : y;
    multiply_by_weights(host, projection.matrix, x, outputs, sums);
    if (order || projection.bias.data) {
        host.for_each_row(x.rows, outputs, [&](Index r) {
            float* row = y + r * outputs;
            for (Index c = 0; order && c < outputs; ++c) row[c] = sums[r * outputs + order[c]];
            if (projection.bias.data) add_scaled(row, projection.bias, 0, 1, outputs);
        });
    }
    add_adapter(host, projection.matrix.lora, x, outputs, y);
}

}  // namespace turnout
