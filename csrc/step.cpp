// A decoding step, or a prefill, through pre-norm decoder layers:
//
//   hidden += attention(norm(hidden))        hidden += feed_forward(norm(hidden))
//
// All tokens pass a layer before the next begins, so each layer's weights are read once for a chunk.
#include "step.hpp"

#include "attention.hpp"
#include "feed_forward.hpp"

namespace turnout {
namespace {

// Calls body(tokens) for even chunks. They bound the scratch memory, and still give each expert many tokens.
template <class Body>
void for_each_chunk(Index tokens, Body body) {
    constexpr Index kLargestChunk = 2048;
    for (Share share{0, ceil_div(tokens, kLargestChunk)}; share.index < share.count; ++share.index)
        body(share.of(tokens));
}

// One chunk of the step's tokens, in one layer.
class LayerPass {
  public:
    LayerPass(Host host, const TurnoutStep& step, Index layer, Range tokens)
        : host_(host),
          step_(step),
          layer_(step.layers[layer]),
          state_(step.states[layer]),
          a_(layer_.attention),
          tokens_(tokens),
          s_(carve<Scratch>(Workspace::of_this_thread().layer_rows, a_, tokens.size(), step.d_model)) {}

    void run() const {
        const Index rows = tokens_.size(), d_model = step_.d_model;
        const Index query_width = a_.heads * a_.d_head, key_width = a_.kv_heads * a_.d_head;
        const Inputs normed{s_.normed, rows, d_model};
        for_each_token([&](float* hidden, Index at) {
            normalize(layer_.attention_norm, hidden, d_model, s_.normed + at);
        });
        project(host_, a_.query, normed, query_width, s_.queries);
        project(host_, a_.key, normed, key_width, s_.keys);
        project(host_, a_.value, normed, key_width, s_.values);
        with_dtype(state_.cache.dtype, [&]<class T>(T) {
            host_.for_each_row(rows, 2 * (query_width + key_width), [&](Index t) { prepare_token<T>(t); });
            Attention<T>(step_, a_, state_.cache, tokens_, s_.queries, s_.attended).run(host_);
        });
        project(host_, a_.output, {s_.attended, rows, query_width}, d_model, s_.update);
        for_each_token([&](float* hidden, Index at) {
            add_scaled(hidden, s_.update + at, layer_.residual_scale, d_model);
            normalize(layer_.feed_forward_norm, hidden, d_model, s_.normed + at);
        });
        FeedForward::run(host_, layer_.feed_forward, state_.routes, tokens_.begin, normed, s_.update);
        for_each_token([&](float* hidden, Index at) {
            add_scaled(hidden, s_.update + at, layer_.residual_scale, d_model);
        });
    }

  private:
    struct Scratch {
        float *normed, *update, *queries, *attended, *keys, *values;
        Scratch(Carver& memory, const TurnoutAttention& a, Index tokens, Index d_model)
            : normed(memory.take<float>(tokens * d_model)),
              update(memory.take<float>(tokens * d_model)),
              queries(memory.take<float>(tokens * a.heads * a.d_head)),
              attended(memory.take<float>(tokens * a.heads * a.d_head)),
              keys(memory.take<float>(tokens * a.kv_heads * a.d_head)),
              values(memory.take<float>(tokens * a.kv_heads * a.d_head)) {}
    };

    // Calls body(a token's hidden state, the offset of its row in `normed` and `update`).
    template <class Body>
    void for_each_token(Body body) const {
        const Index d_model = step_.d_model;
        host_.for_each_row(tokens_.size(), d_model,
                           [&](Index t) { body(step_.hidden + (tokens_.begin + t) * d_model, t * d_model); });
    }

    // Applies QK-norm, clipping and RoPE to a token, and appends its keys and values to the KV cache.
    template <class T>
    void prepare_token(Index t) const {
        const Index token = tokens_.begin + t, d_head = a_.d_head, key_width = a_.kv_heads * d_head;
        float *keys = s_.keys + t * key_width, *values = s_.values + t * key_width;
        prepare_heads(s_.queries + t * a_.heads * d_head, a_.heads, a_.query_norm, token);
        prepare_heads(keys, a_.kv_heads, a_.key_norm, token);
        clip(values, key_width);
        const KVCache<T> cache{state_.cache};
        const Index sequence = token / step_.length, position = step_.past + token % step_.length;
        for (Index head = 0; head < a_.kv_heads; ++head) {
            round_row(keys + head * d_head, d_head, cache.key(sequence, head, position), false);
            round_row(values + head * d_head, d_head, cache.value(sequence, head, position), false);
        }
    }

    void prepare_heads(float* row, Index heads, const TurnoutNorm& norm, Index token) const {
        const Index width = heads * a_.d_head, normed = a_.norms_each_head ? a_.d_head : width;
        for (Index c = 0; norm.weight.data && c < width; c += normed)
            normalize(norm, row + c, normed, row + c);
        clip(row, width);
        const Index half = step_.rotary_pairs, angles = token % step_.rotary_rows * half;
        for (float* head = row; head < row + width; head += a_.d_head) {
            for_each_vector(half, [&](Index c, Index count) TURNOUT_INLINE_LAMBDA {
                const Vec cos = load(step_.cos + angles + c, count),
                          sin = load(step_.sin + angles + c, count);
                const Vec first = load(head + c, count), second = load(head + half + c, count);
                store(head + c, first * cos - second * sin, count);
                store(head + half + c, second * cos + first * sin, count);
            });
        }
    }

    void clip(float* row, Index width) const {
        for (Index c = 0; a_.clip > 0 && c < width; c += kLanes)
            store(row + c, clamped(load(row + c, width - c), a_.clip), width - c);
    }

    const Host host_;
    const TurnoutStep& step_;
    const TurnoutLayer& layer_;
    const TurnoutLayerState& state_;
    const TurnoutAttention& a_;
    const Range tokens_;
    const Scratch s_;
};

}  // namespace

void run_block(const TurnoutBlock& call) {
    Team::run({call.threads, call.parallel_for}, [&](Host host) {
        for_each_chunk(call.tokens, [&](Range tokens) {
            const Index offset = tokens.begin * call.d_model;
            FeedForward::run(host, *call.feed_forward, call.routes, tokens.begin,
                             {call.x + offset, tokens.size(), call.d_model}, call.y + offset);
        });
    });
}

void run_step(const TurnoutStep& step) {
    const Index tokens = step.sequences * step.length;
    Team::run({step.threads, step.parallel_for}, [&](Host host) {
        for (Index layer = 0; layer < step.depth; ++layer)
            for_each_chunk(tokens, [&](Range chunk) { LayerPass(host, step, layer, chunk).run(); });
        if (!step.final_norm) return;
        host.for_each_row(tokens, step.d_model, [&](Index t) {
            normalize(*step.final_norm, step.hidden + t * step.d_model, step.d_model,
                      step.hidden + t * step.d_model);
        });
    });
}

}  // namespace turnout
