// Checking the sizes and codes in a call's arguments. The extent of each array is the caller's promise.
#pragma once

#include "activation.hpp"
#include "weights.hpp"

namespace turnout {

inline bool is_valid(const TurnoutWeights& weights, Index columns) {
    if (weights.format < 0 || weights.format > Index(formats().size())) return false;
    if (weights.format == 0) return !weights.scales;
    const Format& format = formats()[weights.format - 1];
    if (format.row_format != RowFormat::kFp8)
        return !weights.scales && (format.has_ragged_rows || columns % format.block_values == 0);
    return weights.scales && weights.block_rows > 0 && weights.block_columns > 0 &&
           (weights.block_columns % kBlock == 0 || weights.block_columns >= columns);
}

inline bool is_valid(const TurnoutLowRank& lora) {
    return lora.rank == 0 || (lora.rank > 0 && lora.a && lora.b);
}

inline bool is_valid(const TurnoutCall& call) {
    return call.tokens >= 0 && call.top_k >= 0 && call.num_experts > 0 && call.d_model > 0 &&
           call.d_hidden > 0 && call.activation >= 0 && call.activation < TURNOUT_ACTIVATION_COUNT &&
           call.threads > 0 && call.parallel_for && is_valid(call.w_in, call.d_model) &&
           is_valid(call.w_out, call.d_hidden) && is_valid(call.lora_in) && is_valid(call.lora_out) &&
           (!call.w_up.data || (is_gated(call.activation) && is_valid(call.w_up, call.d_model)));
}

inline bool is_valid(const TurnoutLinear& call) {
    return call.rows >= 0 && (call.ends ? call.groups > 0 : call.groups == 1) && call.inputs > 0 &&
           call.outputs > 0 && call.threads > 0 && call.parallel_for &&
           is_valid(call.weights, call.transposed ? call.outputs : call.inputs);
}

inline bool is_valid(const TurnoutRouting& r) {
    return r.tokens >= 0 && r.top_k > 0 && r.top_k <= r.num_experts && r.threads > 0 && r.parallel_for;
}

inline bool is_dtype(Index dtype) { return dtype >= TURNOUT_FLOAT32 && dtype <= TURNOUT_FLOAT16; }

inline bool is_valid(const TurnoutSelfAttention& call) {
    return call.sequences >= 0 && call.kv_heads > 0 && call.heads > 0 && call.heads % call.kv_heads == 0 &&
           call.length > 0 && call.length <= INT32_MAX && call.d_key > 0 && call.d_value > 0 &&
           is_dtype(call.dtype) && call.threads > 0 && call.parallel_for;
}

inline bool is_valid(const TurnoutRmsNorm& call) {
    return call.rows > 0 && call.width > 0 && call.rows_in_a_sum > 0 && (call.grad_y || !call.weight_sums) &&
           is_dtype(call.dtype) && call.threads > 0 && call.parallel_for;
}

inline bool is_valid(const TurnoutRotation& call) {
    return call.rows > 0 && call.length > 0 && call.heads > 0 && call.width > 0 && call.width % 2 == 0 &&
           is_dtype(call.dtype) && call.threads > 0 && call.parallel_for;
}

inline bool is_valid(const TurnoutConvolution& call) {
    return call.sequences > 0 && call.length > 0 && call.width > 0 && call.taps > 0 &&
           !call.grad_y == !call.grad_weights && is_dtype(call.dtype) && call.threads > 0 &&
           call.parallel_for;
}

inline bool is_valid(const TurnoutAdapter& call) {
    return call.rows > 0 && call.inputs > 0 && call.outputs > 0 && call.rank > 0 && is_dtype(call.dtype) &&
           call.threads > 0 && call.parallel_for;
}

inline bool is_valid(const TurnoutVector& vector) { return is_dtype(vector.dtype); }

inline bool is_valid(const TurnoutNorm& norm) { return norm.weight.data && is_valid(norm.weight); }

inline bool is_valid(const TurnoutMatrix& matrix, Index outputs, Index inputs) {
    return matrix.weights.data && is_dtype(matrix.dtype) && is_valid(matrix.lora) &&
           is_valid(matrix.weights, matrix.transposed ? outputs : inputs);
}

inline bool is_valid(const TurnoutProjection& projection, Index outputs, Index inputs) {
    return is_valid(projection.matrix, outputs, inputs) && is_valid(projection.bias);
}

inline bool is_valid(const TurnoutExperts& e, Index d_model) {
    if (e.d_hidden <= 0 || e.activation < 0 || e.activation >= TURNOUT_ACTIVATION_COUNT) return false;
    const bool gated = is_gated(e.activation), apart = e.w_up.weights.data;
    return (gated || !(apart || e.interleaved || e.limit > 0)) &&
           is_valid(e.w_in, gated && !apart ? 2 * e.d_hidden : e.d_hidden, d_model) &&
           (!apart || is_valid(e.w_up, e.d_hidden, d_model)) && is_valid(e.w_out, d_model, e.d_hidden) &&
           is_valid(e.b_in) && is_valid(e.b_out);
}

inline bool is_valid(const TurnoutRouter& r, Index experts, Index d_model) {
    return r.top_groups > 0 && r.top_groups <= r.groups && experts % r.groups == 0 && r.top_k > 0 &&
           r.top_k <= experts && r.group_top_k > 0 &&
           r.group_top_k <= std::min<Index>(2, experts / r.groups) &&
           is_valid(r.projection, experts, d_model) && is_valid(r.selection_bias);
}

inline bool is_valid(const TurnoutFeedForward& block, Index d_model) {
    const Index routed = block.routed.count, shared = block.shared.count;
    return d_model > 0 && routed >= 0 && (shared == 1 || (shared == 0 && routed > 0)) &&
           (!routed || (is_valid(block.routed, d_model) && is_valid(block.router, routed, d_model))) &&
           (!shared || is_valid(block.shared, d_model)) &&
           (!block.shared_gate.matrix.weights.data || is_valid(block.shared_gate, 1, d_model));
}

inline bool is_valid(const TurnoutBlock& call) {
    return call.tokens >= 0 && call.threads > 0 && call.parallel_for &&
           is_valid(*call.feed_forward, call.d_model);
}

inline bool is_valid(const TurnoutAttention& a, const TurnoutStep& step) {
    const Index query_width = a.heads * a.d_head, key_width = a.kv_heads * a.d_head, d_model = step.d_model;
    return a.heads > 0 && a.kv_heads > 0 && a.heads % a.kv_heads == 0 && a.d_head > 0 &&
           2 * step.rotary_pairs <= a.d_head && a.window >= 0 && is_valid(a.query, query_width, d_model) &&
           is_valid(a.key, key_width, d_model) && is_valid(a.value, key_width, d_model) &&
           is_valid(a.output, d_model, query_width) && is_valid(a.query_norm.weight) &&
           is_valid(a.key_norm.weight) && is_valid(a.sinks);
}

// The cache must hold every key that the step sees, and have room for those that it adds.
inline bool is_valid(const TurnoutCache& cache, Index window, const TurnoutStep& step) {
    const Index first_seen = window ? std::max<Index>(0, step.past + 1 - window) : 0;
    return cache.keys && cache.values && is_dtype(cache.dtype) && cache.first >= 0 &&
           cache.first <= first_seen && step.past + step.length - cache.first <= cache.capacity;
}

inline bool is_valid(const TurnoutStep& step) {
    if (step.sequences <= 0 || step.length <= 0 || step.past < 0 || step.d_model <= 0 || step.depth < 0 ||
        step.threads <= 0 || !step.parallel_for || step.rotary_pairs < 0 ||
        (step.rotary_rows != step.length && step.rotary_rows != step.sequences * step.length))
        return false;
    for (Index i = 0; i < step.depth; ++i) {
        const TurnoutLayer& layer = step.layers[i];
        if (!is_valid(layer.attention_norm) || !is_valid(layer.attention, step) ||
            !is_valid(layer.feed_forward_norm) || !is_valid(layer.feed_forward, step.d_model) ||
            !is_valid(step.states[i].cache, layer.attention.window, step))
            return false;
    }
    return !step.final_norm || is_valid(*step.final_norm);
}

}  // namespace turnout
