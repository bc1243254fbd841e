// A feed-forward block on rows of float32: the router, the routed experts, and a shared expert or dense FFN.
#pragma once

#include <tuple>

#include "problem.hpp"
#include "projection.hpp"
#include "routing.hpp"

namespace turnout {

// Chooses one token's experts and gates.
class TokenRouter {
  public:
    static Index scratch_bytes(const TurnoutRouter& router, Index experts) {
        Carver measure;
        TokenRouter(router, experts, measure);
        return measure.used;
    }

    TokenRouter(const TurnoutRouter& router, Index experts, Carver& memory)
        : router_(router),
          experts_(experts),
          scores_(memory.take<float>(experts)),
          ranking_(memory.take<float>(experts)),
          group_scores_(memory.take<float>(router.groups)),
          best_groups_(memory.take<Index>(router.groups)) {}

    // `dictated`, unless null, holds the experts to take.
    void route(const float* logits, const Index* dictated, Index* chosen, float* gates) const {
        const float log_total = router_.sigmoid ? 0 : log_sum_exp(logits, experts_);
        for (Index e = 0; e < experts_; e += kLanes) {
            const Vec logit = load(logits + e, experts_ - e);
            store(scores_ + e, router_.sigmoid ? sigmoid(logit).value : exp_of_negative(logit - log_total),
                  experts_ - e);
        }
        if (dictated) {
            std::copy_n(dictated, router_.top_k, chosen);
        } else {
            choose_best(ranking(logits), experts_, router_.top_k, chosen);
        }
        weigh(logits, chosen, gates);
    }

  private:
    const float* ranking(const float* logits) const {
        if (!router_.selection_bias.data && router_.top_groups == router_.groups) return logits;
        std::copy_n(scores_, experts_, ranking_);
        if (router_.selection_bias.data) add_scaled(ranking_, router_.selection_bias, 0, 1, experts_);
        if (router_.top_groups < router_.groups) keep_best_groups();
        return ranking_;
    }

    void keep_best_groups() const {
        const Index size = experts_ / router_.groups;
        for (Index g = 0; g < router_.groups; ++g) {
            Index best[2];
            choose_best(ranking_ + g * size, size, router_.group_top_k, best);
            group_scores_[g] = 0;
            for (Index i = 0; i < router_.group_top_k; ++i) group_scores_[g] += ranking_[g * size + best[i]];
        }
        choose_best(group_scores_, router_.groups, router_.top_groups, best_groups_);
        for (Index g = 0; g < router_.groups; ++g) {
            if (!std::count(best_groups_, best_groups_ + router_.top_groups, g))
                std::fill_n(ranking_ + g * size, size, -INFINITY);
        }
    }

    void weigh(const float* logits, const Index* chosen, float* gates) const {
        // Dictated experts may all have probabilities that underflow, so their softmax starts from the
        // logits.
        const bool from_logits = router_.renormalize && !router_.sigmoid;
        float peak = -INFINITY, sum = 1e-20f;
        for (Index i = 0; i < router_.top_k; ++i)
            peak = chosen[i] < 0 ? peak : std::max(peak, logits[chosen[i]]);
        for (Index i = 0; i < router_.top_k; ++i) {
            gates[i] = chosen[i] < 0 ? 0
                       : from_logits ? std::exp(logits[chosen[i]] - peak)
                                     : scores_[chosen[i]];
            sum += gates[i];
        }
        const float scale = float(router_.scale) / (router_.renormalize ? sum : 1);
        for (Index i = 0; i < router_.top_k; ++i) gates[i] *= scale;
    }

    const TurnoutRouter& router_;
    const Index experts_;
    float *scores_, *ranking_, *group_scores_;
    Index* best_groups_;
};

// Experts that the fused pass does not cover run as grouped GEMMs, with the activation between them.
class UnfusedExperts {
  public:
    // The fused pass takes one adapter for the gate and the up rows together.
    static bool has_adapters_apart(const TurnoutExperts& e) {
        if (!e.w_up.weights.data || !(e.w_in.lora.rank || e.w_up.lora.rank)) return false;
        const TurnoutLowRank &gate = e.w_in.lora, &up = e.w_up.lora;
        const auto fields = [](const TurnoutLowRank& l) {
            return std::tie(l.rank, l.scale, l.a, l.b_expert_stride, l.b_output_stride, l.b_rank_stride);
        };
        return fields(gate) != fields(up) || up.b != gate.b + e.d_hidden * gate.b_output_stride;
    }

    static bool are_needed_for(const TurnoutExperts& e) {
        const auto differs = [&](const TurnoutMatrix& m) {
            return m.weights.data && (m.transposed || m.dtype != e.w_in.dtype);
        };
        return has_adapters_apart(e) || e.b_in.data || e.b_out.data || e.interleaved || e.limit > 0 ||
               differs(e.w_in) || differs(e.w_up) || differs(e.w_out);
    }

    static void run(Host host, const TurnoutExperts& experts, TurnoutCall call, float* y) {
        constexpr Index kMostPairs = 2048;  // each has several rows in memory
        const Index step = std::max<Index>(1, kMostPairs / call.top_k), d_model = call.d_model;
        for (Index left = call.tokens; left > 0; left -= step, y += call.tokens * d_model) {
            call.tokens = std::min(step, left);
            UnfusedExperts(host, experts, call).compute(y);
            call.x = static_cast<const float*>(call.x) + call.tokens * d_model;
            call.experts += call.tokens * call.top_k, call.gates += call.tokens * call.top_k;
        }
    }

  private:
    struct Scratch {
        std::int32_t* ends;
        Index* pair_of_slot;
        float *rows, *preactivations, *hidden;
        Scratch(Carver& memory, const Problem<float>& p)
            : ends(memory.take<std::int32_t>(p.num_experts)),
              pair_of_slot(memory.take<Index>(p.tokens * p.top_k)),
              rows(memory.take<float>(p.pairs.size() * p.d_model)),
              preactivations(memory.take<float>(p.pairs.size() * p.width)),
              hidden(memory.take<float>(p.pairs.size() * p.d_hidden)) {}
    };

    UnfusedExperts(Host host, const TurnoutExperts& experts, const TurnoutCall& call)
        : host_(host),
          e_(experts),
          p_(call),
          s_(carve<Scratch>(Workspace::of_this_thread().expert_rows, p_)) {}

    void compute(float* y) const {
        const Index pairs = p_.pairs.size(), d_model = p_.d_model, d_hidden = p_.d_hidden;
        std::copy_n(p_.offsets.begin() + 1, p_.num_experts, s_.ends);
        host_.for_each_row(pairs, d_model, [&](Index pair) {
            s_.pair_of_slot[p_.pairs[pair].slot] = pair;
            std::copy_n(p_.token_row(p_.x, pair), d_model, s_.rows + pair * d_model);
        });
        const Inputs x{s_.rows, pairs, d_model, p_.num_experts, s_.ends};
        multiply(host_, e_.w_in, x, p_.w_up.data ? d_hidden : p_.width, s_.preactivations);
        if (p_.w_up.data) multiply(host_, e_.w_up, x, d_hidden, s_.preactivations + pairs * d_hidden);
        host_.for_each_row(pairs, 4 * d_hidden, [&](Index pair) { activate_row(pair); });
        multiply(host_, e_.w_out, {s_.hidden, pairs, d_hidden, p_.num_experts, s_.ends}, d_model, s_.rows);
        host_.for_each_row(p_.tokens, p_.top_k * d_model, [&](Index t) { combine(t, y + t * d_model); });
    }

    struct Branches {
        Vec gate, up;
    };

    // The branches of the hidden units from `unit` on, in a row of `width` values that starts at `offset`.
    Branches branches(const TurnoutVector& row, Index offset, Index unit) const {
        const Index count = p_.d_hidden - unit;
        if (!e_.interleaved)
            return {load(row, offset + unit, count), load(row, offset + p_.width - count, count)};
        const Vec low = load(row, offset + 2 * unit, 2 * count);
        const Vec high =
            2 * count > kLanes ? load(row, offset + 2 * unit + kLanes, 2 * count - kLanes) : Vec{};
        return [&]<int... Lane>(std::integer_sequence<int, Lane...>) TURNOUT_INLINE_LAMBDA {
            return Branches{__builtin_shufflevector(low, high, (2 * Lane)...),
                            __builtin_shufflevector(low, high, (2 * Lane + 1)...)};
        }
        (std::make_integer_sequence<int, kLanes>{});
    }

    void activate_row(Index pair) const {
        const Index d_hidden = p_.d_hidden, expert = p_.experts[p_.pairs[pair].slot];
        const float *sums = s_.preactivations, *up_sums = sums + p_.pairs.size() * d_hidden;
        for (Index unit = 0; unit < d_hidden; unit += kLanes) {
            const Index at = pair * d_hidden + unit, count = d_hidden - unit;
            auto [gate, up] = p_.w_up.data ? Branches{load(sums + at, count), load(up_sums + at, count)}
                                           : branches({sums, TURNOUT_FLOAT32}, pair * p_.width, unit);
            if (e_.b_in.data) {
                const Branches bias = branches(e_.b_in, expert * p_.width, unit);
                gate += bias.gate, up += bias.up;
            }
            Vec value;
            if (e_.limit > 0) {
                gate = at_most(gate, e_.limit);
                value = gate * sigmoid(gate * float(e_.alpha)).value * (clamped(up, e_.limit) + 1);
            } else {
                value = activate(p_.activation, gate).value;
                if (p_.gated) value *= activate_up(p_.activation, up).value;
            }
            store(s_.hidden + at, value, count);
        }
    }

    void combine(Index token, float* sum) const {
        const Index d_model = p_.d_model;
        std::fill_n(sum, d_model, 0.f);
        for (Index slot = token * p_.top_k; slot < (token + 1) * p_.top_k; ++slot) {
            if (p_.experts[slot] < 0) continue;
            add_scaled(sum, s_.rows + s_.pair_of_slot[slot] * d_model, p_.gates[slot], d_model);
            if (e_.b_out.data) add_scaled(sum, e_.b_out, p_.experts[slot] * d_model, p_.gates[slot], d_model);
        }
    }

    const Host host_;
    const TurnoutExperts& e_;
    const Problem<float> p_;
    const Scratch s_;
};

class FeedForward {
  public:
    // y = block(x). `x` holds the call's tokens from `first` on, which is their place in `routes`.
    static void run(Host host, const TurnoutFeedForward& block, const TurnoutRoutes& routes, Index first,
                    Inputs x, float* y) {
        const FeedForward pass(host, block, x);
        if (block.routed.count) pass.run_routed(routes, first, y);
        if (!block.shared.count) return;
        pass.run_shared(block.routed.count ? pass.s_.shared : y);
        if (!block.routed.count) return;
        host.for_each_row(x.rows, x.width, [&](Index t) {
            add_scaled(y + t * x.width, pass.s_.shared + t * x.width, 1, x.width);
        });
    }

  private:
    struct Scratch {
        float *logits, *gates, *shared;
        Index* experts;
        Index router_bytes;
        std::byte* routers;
        Scratch(Carver& memory, const TurnoutFeedForward& block, Inputs x, Index threads)
            : logits(memory.take<float>(x.rows * block.routed.count)),
              gates(memory.take<float>(x.rows * std::max<Index>(block.router.top_k, 1))),
              shared(memory.take<float>(block.shared.count ? x.rows * x.width : 0)),
              experts(memory.take<Index>(x.rows * std::max<Index>(block.router.top_k, 1))),
              router_bytes(TokenRouter::scratch_bytes(block.router, block.routed.count)),
              routers(memory.take<std::byte>(threads * router_bytes)) {}
    };

    FeedForward(Host host, const TurnoutFeedForward& block, Inputs x)
        : host_(host),
          block_(block),
          x_(x),
          s_(carve<Scratch>(Workspace::of_this_thread().router_rows, block, x, host.threads)) {}

    void run_routed(const TurnoutRoutes& routes, Index first, float* y) const {
        constexpr Index kTokensInTask = 16;
        const Index count = block_.routed.count, top_k = block_.router.top_k;
        float* logits = routes.logits ? routes.logits + first * count : s_.logits;
        Index* experts = routes.experts ? routes.experts + first * top_k : s_.experts;
        float* gates = routes.gates ? routes.gates + first * top_k : s_.gates;
        const Index* dictated = routes.dictated ? routes.dictated + first * top_k : nullptr;
        for (Index slot = 0; dictated && slot < x_.rows * top_k; ++slot) {
            if (dictated[slot] < -1 || dictated[slot] >= count) throw Failure{TURNOUT_BAD_EXPERT};
        }
        project(host_, block_.router.projection, x_, count, logits);
        Threads threads(host_.threads, host_.parallel_for);
        threads.run(ceil_div(x_.rows, kTokensInTask), x_.rows * 16 * count, [&](Index task, Index thread) {
            Carver memory{s_.routers + thread * s_.router_bytes};
            const TokenRouter router(block_.router, count, memory);
            for (auto [t, end] = Range{0, x_.rows}.block(task * kTokensInTask, kTokensInTask); t < end; ++t) {
                router.route(logits + t * count, dictated ? dictated + t * top_k : nullptr,
                             experts + t * top_k, gates + t * top_k);
            }
        });
        run_experts(block_.routed, top_k, experts, gates, y);
    }

    void run_shared(float* y) const {
        std::fill_n(s_.experts, x_.rows, 0);
        std::fill_n(s_.gates, x_.rows, 1.f);
        if (block_.shared_gate.matrix.weights.data) {
            project(host_, block_.shared_gate, x_, 1, s_.gates);
            for_each_vector(x_.rows, [&](Index t, Index count) {
                store(s_.gates + t, sigmoid(load(s_.gates + t, count)).value, count);
            });
        }
        run_experts(block_.shared, 1, s_.experts, s_.gates, y);
    }

    void run_experts(const TurnoutExperts& e, Index top_k, const Index* chosen, const float* gates,
                     float* y) const {
        const TurnoutCall call{
            x_.rows,      top_k,        e.count,        x_.width,           e.d_hidden,
            e.w_in.dtype, e.activation, host_.threads,  host_.parallel_for, x_.data,
            chosen,       gates,        e.w_in.weights, e.w_up.weights,     e.w_out.weights,
            nullptr,      nullptr,      nullptr,        e.w_in.lora,        e.w_out.lora};
        if (UnfusedExperts::are_needed_for(e)) return UnfusedExperts::run(host_, e, call, y);
        with_dtype(call.dtype, [&]<class T>(T) { Passes<T>::forward_float32(call, y); });
    }

    const Host host_;
    const TurnoutFeedForward& block_;
    const Inputs x_;
    const Scratch s_;
};

}  // namespace turnout
