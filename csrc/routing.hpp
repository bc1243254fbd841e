// Choosing each token's experts, and the sums of a record. With many small experts torch's `topk`
// alone takes a fifth as long as the experts do, and the sums take some twenty operations.
#pragma once

#include <cmath>

#include "activation.hpp"
#include "threads.hpp"

namespace turnout {

// An integer in the order of the scores. Both zeros give 0, and NaN has a place at either end.
TURNOUT_INLINE std::int32_t rank_of(float score) {
    const auto bits = std::bit_cast<std::int32_t>(score);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

// An insertion sort of the best so far, which most scores fail to enter. Ties keep the lower expert.
inline void choose_best(const float* scores, Index num_experts, Index top_k, Index* best) {
    std::int32_t to_beat = INT32_MIN;
    for (Index expert = 0; expert < num_experts; ++expert) {
        const std::int32_t rank = rank_of(scores[expert]);
        if (rank <= to_beat) [[likely]]
            continue;
        Index place = std::min(expert, top_k - 1);
        for (; place > 0 && rank_of(scores[best[place - 1]]) < rank; --place) best[place] = best[place - 1];
        best[place] = expert;
        if (expert >= top_k - 1) to_beat = rank_of(scores[best[top_k - 1]]);
    }
}

inline void choose_experts(const TurnoutRouting& r) {
    Threads(r.threads, r.parallel_for).share_out(4 * r.tokens * r.num_experts, [&](Share share) {
        const Range tokens = share.of(r.tokens);
        for (Index t = tokens.begin; t < tokens.end; ++t) {
            choose_best(r.logits + t * r.num_experts, r.num_experts, r.top_k, r.experts + t * r.top_k);
        }
    });
}

inline float log_sum_exp(const float* logits, Index count) {
    Vec lane_numbers;
    for (int lane = 0; lane < kLanes; ++lane) lane_numbers[lane] = lane;
    const auto at = [&](Index i) TURNOUT_INLINE_LAMBDA {
        return lane_numbers < float(count - i) ? load(logits + i, count - i) : splat(-INFINITY);
    };
    Vec peaks = at(0), sum{};
    for (Index i = kLanes; i < count; i += kLanes) peaks = at(i) > peaks ? at(i) : peaks;
    const float peak = largest(peaks);
    for (Index i = 0; i < count; i += kLanes) sum += exp_of_negative(at(i) - peak);
    return peak + std::log(total(sum));
}

// Adds some tokens to `sums`, which is laid out as turnout_tally says. `best` is room for one token's
// choices.
inline void tally_tokens(const TurnoutRouting& r, Range tokens, double* sums, Index* best) {
    const Index size = r.num_experts;
    double *counts = sums + 2, *kept = counts + size, *prob_sums = kept + size;
    double *first = prob_sums + size, *unbiased = first + size;
    for (Index t = tokens.begin; t < tokens.end; ++t) {
        for (Index slot = t * r.top_k; slot < (t + 1) * r.top_k; ++slot) {
            if (r.experts[slot] < 0) continue;
            counts[r.experts[slot]] += 1;
            kept[r.experts[slot]] += !(r.dropped && r.dropped[slot]);
        }
        if (r.mask && !r.mask[t]) continue;
        const double z = log_sum_exp(r.logits + t * size, size);
        sums[0] += 1;
        sums[1] += z * z;
        for (Index e = 0; e < size; ++e) prob_sums[e] += r.probs[t * size + e];
        choose_best(r.logits + t * size, size, r.top_k, best);
        first[best[0]] += 1;
        for (Index place = 0; place < r.top_k; ++place) unbiased[best[place]] += 1;
    }
}

inline void tally(const TurnoutRouting& r, double* sums) {
    for (Index slot = 0; slot < r.tokens * r.top_k; ++slot) {
        if (r.experts[slot] < -1 || r.experts[slot] >= r.num_experts) throw Failure{TURNOUT_BAD_EXPERT};
    }
    // Fixed chunks, added in order, give the same bits on any number of threads.
    constexpr Index kChunk = 128;
    const Index chunks = ceil_div(r.tokens, kChunk), length = 2 + 5 * r.num_experts;
    const Index stride = length + kLineBytes / 8;  // so that no two chunks share a cache line
    const Index best_stride = r.top_k + kLineBytes / 8;
    Workspace& workspace = Workspace::of_this_thread();
    double* partial = workspace.token_sums.reserve<double>(chunks * stride);
    Index* best = workspace.per_group.reserve<Index>(chunks * best_stride);
    std::fill_n(partial, chunks * stride, 0.0);
    Threads(r.threads, r.parallel_for).run(chunks, r.tokens * (r.num_experts + 32), [&](Index chunk, Index) {
        tally_tokens(r, Range{0, r.tokens}.block(chunk * kChunk, kChunk), &partial[chunk * stride],
                     &best[chunk * best_stride]);
    });
    std::fill_n(sums, length, 0.0);
    for (Index chunk = 0; chunk < chunks; ++chunk) {
        for (Index i = 0; i < length; ++i) sums[i] += partial[chunk * stride + i];
    }
}

}  // namespace turnout
