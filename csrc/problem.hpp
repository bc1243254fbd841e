// One call, typed and sorted: who goes to which expert, and where that expert's weights are.
#pragma once

#include <span>
#include <vector>

#include "activation.hpp"
#include "threads.hpp"
#include "weights.hpp"

namespace turnout {

// Consecutive sorted pairs of one expert.
struct Group {
    Index expert;
    Range pairs;
    Index size() const { return pairs.size(); }
};

// Cuts an expert's pairs evenly into groups of at most `largest`, at multiples of `unit`.
inline void append_groups(std::vector<Group>& groups, Index expert, Range pairs, Index largest, Index unit) {
    if (pairs.size() == 0) return;
    for (Share share{0, ceil_div(pairs.size(), largest)}; share.index < share.count; ++share.index) {
        const Range part = share.of(pairs.size(), unit);
        groups.push_back({expert, {pairs.begin + part.begin, pairs.begin + part.end}});
    }
}

// A (token, expert) choice. `slot` is its position in `experts` and `gates`.
struct Pair {
    Index token, slot;
};

template <class T>
struct Problem : TurnoutCall {
    bool gated;
    Index width;
    std::span<Pair> pairs;                               // by expert, then by slot; empty slots are left out
    std::vector<Index>& offsets = reused_list<Index>();  // expert e has pairs offsets[e] to offsets[e + 1]

    explicit Problem(const TurnoutCall& call)
        : TurnoutCall(call), gated(is_gated(activation)), width(gated ? 2 * d_hidden : d_hidden) {
        offsets.resize(num_experts + 2);
        // A counting sort. Counts go two places up, so that filling leaves the offsets behind.
        for (Index slot = 0; slot < tokens * top_k; ++slot) {
            if (experts[slot] < -1 || experts[slot] >= num_experts) throw Failure{TURNOUT_BAD_EXPERT};
            if (experts[slot] >= 0) ++offsets[experts[slot] + 2];
        }
        for (Index e = 2; e < num_experts + 2; ++e) offsets[e] += offsets[e - 1];
        const std::size_t count = offsets.back();
        pairs = {Workspace::of_this_thread().sorted_pairs.reserve<Pair>(count), count};
        for (Index token = 0, slot = 0; token < tokens; ++token) {
            for (Index choice = 0; choice < top_k; ++choice, ++slot) {
                if (experts[slot] >= 0) pairs[offsets[experts[slot] + 1]++] = {token, slot};
            }
        }
    }

    // The busy experts in ascending order, as groups.
    std::span<const Group> groups(Index largest, Index unit) const {
        std::vector<Group>& result = reused_list<Group>();
        for (Index e = 0; e < num_experts; ++e)
            append_groups(result, e, {offsets[e], offsets[e + 1]}, largest, unit);
        return result;
    }

    // The row of a [tokens, d_model] array that belongs to a pair.
    template <class Io = T>
    const Io* token_row(const void* array, Index pair) const {
        return static_cast<const Io*>(array) + pairs[pair].token * d_model;
    }

    float gate(Index pair) const { return gates[pairs[pair].slot]; }
    T* saved(Index pair) const {
        return preactivations ? static_cast<T*>(preactivations) + pair * width : nullptr;
    }

    // All of an expert's rows in w_in. With `w_up` those are only the gate rows.
    Weights weights_in(Index e) const {
        return Weights::of<T>(w_in, e, w_up.data ? d_hidden : width, d_model);
    }
    // An ungated activation has only these.
    Weights gate_rows(Index e) const { return weights_in(e).slice_rows({0, d_hidden}); }
    Weights up_rows(Index e) const {
        if (w_up.data) return Weights::of<T>(w_up, e, d_hidden, d_model);
        return weights_in(e).slice_rows({width - d_hidden, width});
    }
    Weights weights_out(Index e) const { return Weights::of<T>(w_out, e, d_model, d_hidden); }
    const T* bias_in(Index e) const { return b_in ? static_cast<const T*>(b_in) + e * width : nullptr; }
    const T* bias_out(Index e) const { return b_out ? static_cast<const T*>(b_out) + e * d_model : nullptr; }
};

}  // namespace turnout
