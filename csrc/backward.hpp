// All gradients, from x and the pre-activations H alone. With A = activation(H) and G = dY * W_out:
//
//   d(gate) = <G, A> + <dY, b_out>      dH = gate * G * activation'(H)
//   dW_out  = dY' * (gate * A)          dW_in = dH' * X          dX = dH * W_in
//
// A LoRA adapter with factors P and Q maps inputs I to scale * I * P' * Q'. With its outputs' gradient dO:
//
//   U = scale * I * P'      V = scale * dO * Q      dQ' = U' * dO      dP = V' * I      dI = V * P
//
// A group is a whole expert here, so each weight gradient is summed in float32 and written once.
// Quantised weights are dequantised a block at a time, and the activations are never rounded to int8.
#pragma once

#include "gemm.hpp"
#include "low_rank.hpp"
#include "schedule.hpp"

namespace turnout {

template <class T>
class Backward {
    using Op = Operand<T>;
    using Unit = FloatUnit<T>;
    using LeftPanels = typename Unit::LeftPanels;
    using RightPanels = typename Unit::RightPanels;
    enum Stage { kGather, kCodes, kHidden, kActivation, kWeightsOut, kInput, kWeightsIn, kBiases, kAdapters };

    // Weight gradients beyond this size would only push useful data out of the cache.
    static constexpr Index kStreamFromBytes = 8 << 20;

    struct Rows {
        Matrix<Op> matrix;
        const Op* operator()(Index r) const { return matrix.row(r); }
    };

    struct Adapter : LowRank {
        Matrix<float> codes, grad_codes;  // U and V

        Adapter(Carver& memory, const TurnoutLowRank& all, Index pairs, Index outputs, Index inputs)
            : LowRank(memory, all, outputs, inputs),
              codes(memory.matrix<float>(pairs, all.rank)),
              grad_codes(memory.matrix<float>(pairs, all.rank)) {}
    };

  public:
    struct Scratch {
        Matrix<Op> grad_y;
        LeftPanels grad_y_panels;
        RightPanels x_panels;
        Matrix<float> grad_hidden;  // G
        Matrix<Op> hidden;          // gate * A
        RightPanels hidden_panels;
        Matrix<Op> grad_pre;  // dH
        LeftPanels grad_pre_panels;
        Adapter lora_in, lora_out;

        Scratch(Carver& memory, const Problem<T>& p, Index pairs)
            : grad_y(memory.matrix<Op>(pairs, p.d_model)),
              grad_y_panels(memory, pairs, p.d_model),
              x_panels(memory, pairs, p.d_model),
              grad_hidden(memory.matrix<float>(pairs, p.d_hidden)),
              hidden(memory.matrix<Op>(pairs, p.d_hidden)),
              hidden_panels(memory, pairs, p.d_hidden),
              grad_pre(memory.matrix<Op>(pairs, p.width)),
              grad_pre_panels(memory, pairs, p.width),
              lora_in(memory, p.lora_in, pairs, p.width, p.d_model),
              lora_out(memory, p.lora_out, pairs, p.d_model, p.d_hidden) {}
    };

    static constexpr int kStages = 9;
    static constexpr Index kThreadBytes = Unit::kScratchBytes;

    static void compute(const Problem<T>& p, const T* grad_y, const TurnoutGradients& grads) {
        Threads threads(p.threads, p.parallel_for);
        const Backward pass(p, grad_y, grads);
        if (grads.gates) std::fill_n(grads.gates, p.tokens * p.top_k, 0.f);
        pass.clear_idle_experts(threads);
        Schedule(p, pass, threads).run(p.groups(p.pairs.size(), 1), static_cast<T*>(grads.x));
    }

    Index work(int stage, Index pairs) const {
        switch (stage) {
            case kGather: return copy_work(pairs, 3 * p_.d_model);
            case kCodes: return gemm_work(pairs, ranks(), p_.d_model);
            case kAdapters: return gemm_work(pairs, ranks(), p_.d_model + p_.width);
            case kHidden: return gemm_work(pairs, p_.d_model, p_.d_hidden);
            case kActivation: return copy_work(pairs, 6 * p_.width);
            case kWeightsOut: return grads_.w_out ? gemm_work(pairs, p_.d_model, p_.d_hidden) : 0;
            case kInput: return grads_.x ? gemm_work(pairs, p_.width, p_.d_model) : 0;
            case kWeightsIn: return grads_.w_in ? gemm_work(pairs, p_.width, p_.d_model) : 0;
            default: return grads_.b_in || grads_.b_out ? copy_work(pairs, p_.width + p_.d_model) : 0;
        }
    }

    void run(int stage, const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const Index expert = task.group.expert;
        switch (stage) {
            case kGather: return gather(task);
            case kCodes: return find_codes(task);
            case kAdapters: return adapter_gradients(task);
            case kHidden:
                return share_of_input_gradient(task, s.grad_y, p_.weights_out(expert), s.lora_out,
                                               s.grad_hidden);
            case kActivation: return through_activation(task);
            case kWeightsOut:
                return share_of_weight_gradient(task, s.grad_y_panels, s.hidden_panels, grads_.w_out,
                                                Unit::nn_first_read(p_.weights_in(expert)));
            case kInput: return input_gradient(task);
            case kWeightsIn:
                return share_of_weight_gradient(
                    task, s.grad_pre_panels, s.x_panels, grads_.w_in,
                    task.following ? Unit::nn_first_read(p_.weights_out(task.following->expert)) : Region{});
            case kBiases:
                sum_rows(task, s.grad_pre, grads_.b_in, [](Index) { return 1.f; });
                sum_rows(task, s.grad_y, grads_.b_out, [&](Index pair) { return p_.gate(pair); });
        }
    }

    void add_to(float* sum, Index, Index, const float* result) const {
        for (Index c = 0, d_model = p_.d_model; c < d_model; c += kLanes)
            store(sum + c, load(sum + c, d_model - c) + load(result + c), d_model - c);
    }

  private:
    Backward(const Problem<T>& problem, const T* grad_y, const TurnoutGradients& grads)
        : p_(problem), grad_y_(grad_y), grads_(grads) {}

    Index ranks() const { return p_.lora_in.rank + p_.lora_out.rank; }

    void clear_idle_experts(Threads& threads) const {
        if (!grads_.w_in && !grads_.w_out && !grads_.b_in && !grads_.b_out && !ranks()) return;
        const auto is_idle = [&](Index e) { return p_.offsets[e] == p_.offsets[e + 1]; };
        Index idle = 0;
        for (Index e = 0; e < p_.num_experts; ++e) idle += is_idle(e);
        threads.run(p_.num_experts, copy_work(idle, p_.width * p_.d_model), [&](Index e, Index) {
            if (!is_idle(e)) return;
            const auto clear = [&](void* gradient, Index size) {
                if (gradient) std::fill_n(static_cast<T*>(gradient) + e * size, size, T{});
            };
            clear(grads_.w_in, p_.width * p_.d_model);
            clear(grads_.w_out, p_.d_model * p_.d_hidden);
            clear(grads_.b_in, p_.width);
            clear(grads_.b_out, p_.d_model);
            const auto clear_factor = [&](float* gradient, Index size) {
                if (gradient) std::fill_n(gradient + e * size, size, 0.f);
            };
            clear_factor(grads_.lora_in_a, p_.lora_in.rank * p_.d_model);
            clear_factor(grads_.lora_in_b, p_.lora_in.rank * p_.width);
            clear_factor(grads_.lora_out_a, p_.lora_out.rank * p_.d_hidden);
            clear_factor(grads_.lora_out_b, p_.lora_out.rank * p_.d_model);
        });
    }

    void gather(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const Range tokens = task.share.of(task.group.size(), kPerWord<Op>);
        const auto grad_y_row = [&](Index t) { return p_.token_row(grad_y_, task.group.pairs.begin + t); };
        const auto x_row = [&](Index t) { return p_.token_row(p_.x, task.group.pairs.begin + t); };
        for (Index t = tokens.begin; t < tokens.end; t += kPerWord<Op>) {
            const Range word = tokens.block(t, kPerWord<Op>);
            for (Index i = word.begin; i < word.end; ++i)
                copy_row(grad_y_row(i), p_.d_model, s.grad_y.row(i));
            if (grads_.w_out) s.grad_y_panels.pack(word, grad_y_row);
            if (grads_.w_in) s.x_panels.pack(word, x_row);
        }
        s.lora_in.prepare(task.group.expert, task.share.of(p_.width, kLanes));
        s.lora_out.prepare(task.group.expert, task.share.of(p_.d_model, kLanes));
    }

    // The codes that need only x and dY. The other two follow the activation.
    void find_codes(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const Range tokens = task.share.of(task.group.size());
        const Index expert = task.group.expert;
        if (grads_.lora_in_b) {
            const auto x_row = [&](Index t) { return p_.token_row(p_.x, task.group.pairs.begin + t); };
            to_codes(tokens, x_row, s.lora_in.a(expert), s.lora_in.scale(), s.lora_in.codes);
        }
        if (s.lora_out.rank())
            to_codes(tokens, Rows{s.grad_y}, s.lora_out.b(expert), s.lora_out.scale(), s.lora_out.grad_codes);
    }

    void adapter_gradients(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const auto write_share = [&](float* all, Matrix<float> codes, Index width, auto row_at) {
            if (!all) return;
            const Range columns = task.share.of(width, 2 * kLanes);
            const Matrix<float> own{all + task.group.expert * codes.columns * width, codes.columns, width,
                                    width};
            factor_gradient(
                codes, [&](Index t) { return row_at(t) + columns.begin; }, own.slice_columns(columns));
        };
        write_share(grads_.lora_in_a, s.lora_in.grad_codes, p_.d_model,
                    [&](Index t) { return p_.token_row(p_.x, task.group.pairs.begin + t); });
        write_share(grads_.lora_in_b, s.lora_in.codes, p_.width, Rows{s.grad_pre});
        write_share(grads_.lora_out_a, s.lora_out.grad_codes, p_.d_hidden, Rows{s.hidden});
        write_share(grads_.lora_out_b, s.lora_out.codes, p_.d_model, Rows{s.grad_y});
    }

    void through_activation(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const Range tokens = task.share.of(task.group.size(), kPerWord<Op>);
        for (Index t = tokens.begin; t < tokens.end; t += kPerWord<Op>) {
            const Range word = tokens.block(t, kPerWord<Op>);
            // Unless an adapter needs them later, the same few rows serve all tokens and stay in L1.
            const Index reused = grads_.lora_out_a ? 0 : t - tokens.begin;
            for (Index i = word.begin; i < word.end; ++i)
                differentiate_token(task, i, s.hidden.row(i - reused));
            if (grads_.w_out) s.hidden_panels.pack(word, [&](Index i) { return s.hidden.row(i - reused); });
            if (grads_.w_in) s.grad_pre_panels.pack(word, Rows{s.grad_pre});
        }
        const Index expert = task.group.expert;
        if (grads_.lora_out_b)
            to_codes(tokens, Rows{s.hidden}, s.lora_out.a(expert), s.lora_out.scale(), s.lora_out.codes);
        if (s.lora_in.rank())
            to_codes(tokens, Rows{s.grad_pre}, s.lora_in.b(expert), s.lora_in.scale(), s.lora_in.grad_codes);
    }

    // Writes the token's dH and d(gate), and leaves gate * A in `hidden`.
    void differentiate_token(const Task<Scratch>& task, Index t, Op* hidden) const {
        const Index pair = task.group.pairs.begin + t, activation = p_.activation, d_hidden = p_.d_hidden;
        const Vec gate = splat(p_.gate(pair));
        const T* saved = p_.saved(pair);
        const float* grad_hidden = task.scratch.grad_hidden.row(t);
        Op* grad_pre = task.scratch.grad_pre.row(t);
        Vec grad_gate{};
        for (Index c = 0; c < d_hidden; c += kLanes) {
            const Index count = d_hidden - c;
            const Vec incoming = load(grad_hidden + c, count), scaled = gate * incoming;
            auto [value, slope] = activate(activation, load(saved + c, count));
            if (is_gated(activation)) {
                const auto [up, up_slope] = activate_up(activation, load(saved + d_hidden + c, count));
                store(grad_pre + d_hidden + c, scaled * value * up_slope, count);
                value *= up;
                slope *= up;
            }
            store(grad_pre + c, scaled * slope, count);
            store(hidden + c, gate * value);
            grad_gate = fma(incoming, value, grad_gate);
        }
        // The last word of the row, or of its up half, may have only one value.
        if (d_hidden % kPerWord<Op> != 0) grad_pre[p_.width] = Op{};
        if (!grads_.gates) return;
        if (const T* bias = p_.bias_out(task.group.expert)) {
            for (Index c = 0; c < p_.d_model; c += kLanes) {
                grad_gate =
                    fma(load(task.scratch.grad_y.row(t) + c), load(bias + c, p_.d_model - c), grad_gate);
            }
        }
        grads_.gates[p_.pairs[pair].slot] = total(grad_gate);
    }

    void input_gradient(const Task<Scratch>& task) const {
        if (!grads_.x) return;
        const Matrix<Op> grad_pre = task.scratch.grad_pre;
        const Weights first = p_.weights_in(task.group.expert);
        const Adapter& adapter = task.scratch.lora_in;
        if (!p_.w_up.data) return share_of_input_gradient(task, grad_pre, first, adapter, task.results);
        const Weights up = p_.up_rows(task.group.expert);
        const Index unit = std::max(first.column_unit(), up.column_unit());
        const auto [rows, columns] = share_of_results(task.share, task.results, unit);
        const Matrix<float> out = task.results.slice_rows(rows).slice_columns(columns);
        const Matrix<Op> tokens = grad_pre.slice_rows(rows);
        Unit::gemm_nn(tokens.slice_columns({0, p_.d_hidden}), first, columns, out, false, task.thread_memory);
        Unit::gemm_nn(tokens.slice_columns({p_.d_hidden, p_.width}), up, columns, out, true,
                      task.thread_memory);
        add_from_adapter(adapter, task.group.expert, rows, columns, out);
    }

    static void add_from_adapter(const Adapter& adapter, Index expert, Range rows, Range columns,
                                 Matrix<float> out) {
        if (adapter.rank())
            add_from_codes(adapter.grad_codes.slice_rows(rows), adapter.a(expert).slice_columns(columns),
                           out);
    }

    // Its rows and columns. Shares of the tokens each pack all the weights, so they pay off only when they
    // are long.
    static std::pair<Range, Range> share_of_results(Share share, Matrix<float> out, Index column_unit) {
        if (out.rows > out.columns * 2) return {share.of(out.rows, Unit::kGradientRowUnit), {0, out.columns}};
        return {{0, out.rows}, share.of(out.columns, std::max(kInputUnit, column_unit))};
    }

    static void share_of_input_gradient(const Task<Scratch>& task, Matrix<Op> tokens, const Weights& weights,
                                        const Adapter& adapter, Matrix<float> results) {
        const auto [rows, columns] = share_of_results(task.share, results, weights.column_unit());
        const Matrix<float> out = results.slice_rows(rows).slice_columns(columns);
        Unit::gemm_nn(tokens.slice_rows(rows), weights, columns, out, false, task.thread_memory);
        add_from_adapter(adapter, task.group.expert, rows, columns, out);
    }

    void share_of_weight_gradient(const Task<Scratch>& task, const LeftPanels& left, const RightPanels& right,
                                  void* gradient, Region next) const {
        if (!gradient) return;
        const Index size = left.columns * right.columns;
        const Matrix<T> out{static_cast<T*>(gradient) + task.group.expert * size, left.columns, right.columns,
                            right.columns};
        const bool aligned =
            (reinterpret_cast<std::uintptr_t>(gradient) | out.stride * sizeof(T)) % kLineBytes == 0;
        const bool streaming = aligned && p_.num_experts * size * Index(sizeof(T)) >= kStreamFromBytes;
        Unit::gemm_tn(left, right, task.share.of(out.rows, Unit::kGradientRowUnit), out, streaming,
                      task.share.count == 1 ? next : Region{}, task.thread_memory);
    }

    template <class Weight>
    static void sum_rows(const Task<Scratch>& task, Matrix<Op> rows, void* gradient, Weight weight_of) {
        if (!gradient) return;
        T* out = static_cast<T*>(gradient) + task.group.expert * rows.columns;
        const Range columns = task.share.of(rows.columns, kLanes);
        for (Index c = columns.begin; c < columns.end; c += kLanes) {
            Vec sum{};
            for (Index t = 0; t < rows.rows; ++t) {
                sum = fma(splat(weight_of(task.group.pairs.begin + t)),
                          load(rows.row(t) + c, rows.columns - c), sum);
            }
            store(out + c, sum, rows.columns - c);
        }
    }

    const Problem<T>& p_;
    const T* grad_y_;
    const TurnoutGradients& grads_;
};

}  // namespace turnout
