// Attention over whole sequences, forward and backward, in float32. One task is one head of one sequence.
//
//   P = softmax(scale * Q * K')      O = P * V
//   dP = dO * V'      dS = scale * P * (dP - <P, dP>)      dQ = dS * K      dK = dS' * Q      dV = P' * dO
//
// A block of queries takes all the keys that any of them sees, and no others, so packed sequences cost what
// they would alone. Backward computes P again, and needs nothing but the inputs.
#pragma once

#include <cmath>
#include <limits>

#include "activation.hpp"
#include "passes.hpp"
#include "threads.hpp"

namespace turnout {

class TrainingAttention {
    static constexpr int kRows = kOuterTile.rows, kVectors = kLanes == 8 || kRows == 4 ? 2 : 4;
    static constexpr Index kStrip = kVectors * kLanes, kQueries = 8 * kRows;
    static constexpr float kHidden = -std::numeric_limits<float>::infinity();

    // Every matrix is padded with zeros to whole tiles.
    struct Scratch {
        Matrix<float> keys, keys_turned, values, values_turned, grad_keys, grad_values;
        Matrix<float> queries, grad_out, probs, grad_scores, results;

        Scratch(Carver& memory, const TurnoutSelfAttention& call, bool backward) {
            const Index length = round_up(call.length, kStrip), d_key = round_up(call.d_key, kStrip),
                        d_value = round_up(call.d_value, kStrip);
            const auto matrix = [&](Index rows, Index columns, bool is_needed = true) {
                return memory.matrix<float>(is_needed ? rows : 0, columns);
            };
            keys = matrix(length, d_key), keys_turned = matrix(d_key, length);
            values = matrix(length, d_value), values_turned = matrix(d_value, length, backward);
            grad_keys = matrix(length + kRows, d_key, backward);
            grad_values = matrix(length + kRows, d_value, backward);
            queries = matrix(kQueries, d_key), grad_out = matrix(kQueries, d_value, backward);
            probs = matrix(kQueries, length + kRows),
            grad_scores = matrix(kQueries, length + kRows, backward);
            results = matrix(kQueries, std::max(d_key, d_value));
        }
    };

  public:
    // Without `gradients` it writes the output to `out`. With them, `out` holds the output's gradient.
    static void run(const TurnoutSelfAttention& call, TurnoutHeads out,
                    const TurnoutHeadGradients* gradients) {
        Carver measure;
        Scratch(measure, call, gradients);
        std::byte* all_memory = Workspace::of_this_thread().per_thread.reserve(call.threads * measure.used);
        const Index tasks = call.sequences * call.heads;
        const Index work = tasks * gemm_work(call.length, call.length, call.d_key + call.d_value);
        Threads(call.threads, call.parallel_for).run(tasks, work, [&](Index task, Index thread) {
            Carver memory{all_memory + thread * measure.used};
            const TrainingAttention head(call, Scratch(memory, call, gradients), task);
            gradients ? head.backward(out, *gradients) : head.forward(out);
        });
    }

  private:
    TrainingAttention(const TurnoutSelfAttention& call, const Scratch& scratch, Index task)
        : call_(call), s_(scratch), sequence_(task / call.heads), head_(task % call.heads) {
        const Index shared = head_ / (call.heads / call.kv_heads);
        read_rows(call.keys, shared, {0, call.length}, call.d_key, s_.keys);
        read_rows(call.values, shared, {0, call.length}, call.d_value, s_.values);
        transpose(s_.keys, s_.keys_turned);
    }

    void forward(TurnoutHeads out) const {
        for (Index first = 0; first < call_.length; first += kQueries) {
            const Range queries = Range{0, call_.length}.block(first, kQueries), keys = keys_seen_by(queries);
            find_probs(queries, keys, nullptr);
            multiply({s_.probs.data, s_.probs.stride, 1}, s_.values.slice_rows(keys), s_.results, false);
            write_rows(s_.results, queries, call_.d_value, out, call_.dtype);
        }
    }

    void backward(TurnoutHeads grad_out, const TurnoutHeadGradients& gradients) const {
        transpose(s_.values, s_.values_turned);
        for (const Matrix<float>& sums : {s_.grad_keys, s_.grad_values})
            std::fill_n(sums.data, sums.rows * sums.stride, 0.f);
        double grad_sink = 0;
        for (Index first = 0; first < call_.length; first += kQueries) {
            const Range queries = Range{0, call_.length}.block(first, kQueries), keys = keys_seen_by(queries);
            float sunk[kQueries];
            find_probs(queries, keys, sunk);
            read_rows(grad_out, head_, queries, call_.d_value, s_.grad_out);
            const Matrix<float> probs = s_.probs, grads = s_.grad_scores;
            multiply({s_.grad_out.data, s_.grad_out.stride, 1},
                     s_.values_turned.slice_rows({0, call_.d_value}).slice_columns(keys), grads, false);
            for (Index r = 0; r < queries.size(); ++r)
                grad_sink -= sunk[r] * through_softmax(probs.row(r), grads.row(r), keys.size());
            multiply({grads.data, grads.stride, 1}, s_.keys.slice_rows(keys), s_.results, false);
            write_rows(s_.results, queries, call_.d_key, gradients.queries, call_.dtype);
            const Range used{0, queries.size()};
            for (Matrix<float> rows : {probs, grads})  // the last tile of keys may reach past them
                for (Index r = 0; r < used.end; ++r) std::fill_n(rows.row(r) + keys.size(), kRows, 0.f);
            multiply({grads.data, 1, grads.stride}, s_.queries.slice_rows(used),
                     s_.grad_keys.slice_rows(keys), true);
            multiply({probs.data, 1, probs.stride}, s_.grad_out.slice_rows(used),
                     s_.grad_values.slice_rows(keys), true);
        }
        write_rows(s_.grad_keys, {0, call_.length}, call_.d_key, gradients.keys, TURNOUT_FLOAT32);
        write_rows(s_.grad_values, {0, call_.length}, call_.d_value, gradients.values, TURNOUT_FLOAT32);
        if (gradients.sinks) gradients.sinks[sequence_ * call_.heads + head_] = grad_sink;
    }

    const std::int8_t* mask_row(Index query) const {
        return call_.mask + sequence_ * call_.mask_stride + query * call_.length;
    }

    // Whole strips of keys, outside of which these queries see none.
    Range keys_seen_by(Range queries) const {
        if (!call_.mask) return {0, round_up(queries.end, kStrip)};
        const auto is_seen = [&](Index first) {
            std::int8_t any = 0;
            for (Index q = queries.begin; q < queries.end && !any; ++q)
                for (Index k = first; k < std::min(first + kStrip, call_.length); ++k) any |= mask_row(q)[k];
            return any != 0;
        };
        Range keys{0, round_up(call_.length, kStrip)};
        while (keys.size() > kStrip && !is_seen(keys.begin)) keys.begin += kStrip;
        while (keys.size() > kStrip && !is_seen(keys.end - kStrip)) keys.end -= kStrip;
        return keys;
    }

    // Fills `probs`, whose column 0 is the first of `keys`, and `sunk` with what each query gives the sink.
    void find_probs(Range queries, Range keys, float* sunk) const {
        read_rows(call_.queries, head_, queries, call_.d_key, s_.queries);
        multiply({s_.queries.data, s_.queries.stride, 1},
                 s_.keys_turned.slice_rows({0, call_.d_key}).slice_columns(keys), s_.probs, false);
        const float sink = call_.sinks ? call_.sinks[head_] : kHidden;
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
        for (Index query = queries.begin; query < queries.end; ++query) {
            float* row = s_.probs.row(query - queries.begin);
            Vec tops = splat(std::max(sink, std::numeric_limits<float>::lowest())), sums{};
            for (Index key = keys.begin; key < keys.end; key += kLanes) {
                const Index left = std::max<Index>(call_.length - key, 0);
                const Ints is_seen = call_.mask
                                         ? load(mask_row(query) + std::min(key, call_.length), left) != 0.f
                                         : lanes <= std::int32_t(query - key);
                const Vec scores =
                    is_seen ? load(row + key - keys.begin) * float(call_.scale) : splat(kHidden);
                store(row + key - keys.begin, scores);
                tops = scores > tops ? scores : tops;
            }
            const float top = largest(tops), of_sink = std::exp(sink - top);
            for (Index c = 0; c < keys.size(); c += kLanes) {
                const Vec weights = exp_of_negative(load(row + c) - top);
                store(row + c, weights);
                sums += weights;
            }
            const float sum = total(sums) + of_sink, inverse = sum == 0 ? 0 : 1 / sum;  // padding sees no key
            for (Index c = 0; c < keys.size(); c += kLanes) store(row + c, load(row + c) * inverse);
            if (sunk) sunk[query - queries.begin] = of_sink * inverse;
        }
    }

    // Turns a row of dP into dS, and returns <P, dP>.
    float through_softmax(const float* probs, float* grads, Index count) const {
        Vec sums{};
        for (Index c = 0; c < count; c += kLanes) sums = fma(load(probs + c), load(grads + c), sums);
        const float mean = total(sums);
        for (Index c = 0; c < count; c += kLanes)
            store(grads + c, load(probs + c) * (load(grads + c) - mean) * float(call_.scale));
        return mean;
    }

    struct Strided {
        const float* data;
        Index row_stride, step_stride;
    };

    // out = left * right, or out += that, in whole tiles. It writes as many columns as `right` has.
    TURNOUT_NOINLINE static void multiply(Strided left, Matrix<float> right, Matrix<float> out, bool adds) {
        for (Index c = 0; c < right.columns; c += kStrip) {
            for (Index r = 0; r < out.rows; r += kRows) {
                Vec sums[kRows][kVectors] = {};
                const float *factors = left.data + r * left.row_stride, *strip = right.data + c;
                for (Index step = 0; step < right.rows;
                     ++step, factors += left.step_stride, strip += right.stride) {
                    TURNOUT_UNROLL
                    for (int i = 0; i < kRows; ++i) {
                        const Vec factor = splat(factors[i * left.row_stride]);
                        TURNOUT_UNROLL
                        for (int v = 0; v < kVectors; ++v)
                            sums[i][v] = fma(factor, load(strip + v * kLanes), sums[i][v]);
                    }
                }
                TURNOUT_UNROLL
                for (int i = 0; i < kRows; ++i) {
                    TURNOUT_UNROLL
                    for (int v = 0; v < kVectors; ++v) {
                        float* to = out.row(r + i) + c + v * kLanes;
                        store(to, adds ? load(to) + sums[i][v] : sums[i][v]);
                    }
                }
            }
        }
    }

    static void transpose(Matrix<float> from, Matrix<float> to) {
        for (Index r = 0; r < from.rows; r += 4) {
            for (Index c = 0; c < from.columns; c += kLanes) {
                Vec rows[4] = {load(from.row(r) + c), load(from.row(r + 1) + c), load(from.row(r + 2) + c),
                               load(from.row(r + 3) + c)};
                transpose_quads(rows[0], rows[1], rows[2], rows[3]);
                for (int column = 0; column < kLanes; ++column)
                    write(to.row(c + column) + r, quad_of(rows[column % 4], column / 4));
            }
        }
    }

    template <class T>
    T* row_in(TurnoutHeads array, Index head, Index position) const {
        return static_cast<T*>(array.data) + sequence_ * array.sequence_stride + head * array.head_stride +
               position * array.position_stride;
    }

    TURNOUT_NOINLINE void read_rows(TurnoutHeads array, Index head, Range rows, Index width,
                                    Matrix<float> to) const {
        with_dtype(call_.dtype, [&]<class T>(T) {
            for (Index r = 0; r < to.rows; ++r) {
                const Index filled = r < rows.size() ? round_up(width, kLanes) : 0;
                if (filled) copy_row(row_in<T>(array, head, rows.begin + r), width, to.row(r));
                std::fill(to.row(r) + filled, to.row(r) + to.columns, 0.f);
            }
        });
    }

    TURNOUT_NOINLINE void write_rows(Matrix<float> from, Range rows, Index width, TurnoutHeads array,
                                     Index dtype) const {
        with_dtype(dtype, [&]<class T>(T) {
            for (Index r = 0; r < rows.size(); ++r)
                round_row(from.row(r), width, row_in<T>(array, head_, rows.begin + r), false);
        });
    }

    const TurnoutSelfAttention& call_;
    const Scratch s_;
    const Index sequence_, head_;
};

}  // namespace turnout
