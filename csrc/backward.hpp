// All gradients, from x and the pre-activations H alone. With A = activation(H) and G = dY * W_out:
//
//   d(gate) = <G, A> + <dY, b_out>      dH = gate * G * activation'(H)
//   dW_out  = dY' * (gate * A)          dW_in = dH' * X          dX = dH * W_in
//
// A group is a whole expert here, so each weight gradient is summed in float32 and written once.
// Quantised weights are dequantised a block at a time, and the activations are never rounded to int8.
#pragma once

#include "gemm.hpp"
#include "schedule.hpp"

namespace turnout {

template <class T>
class Backward {
    using Op = Operand<T>;
    using Unit = FloatUnit<T>;
    using LeftPanels = typename Unit::LeftPanels;
    using RightPanels = typename Unit::RightPanels;
    enum Stage { kGather, kHidden, kActivation, kWeightsOut, kInput, kWeightsIn, kBiases };

    // Weight gradients beyond this size would only push useful data out of the cache.
    static constexpr Index kStreamFromBytes = 8 << 20;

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

        Scratch(Carver& memory, const Problem<T>& p, Index pairs)
            : grad_y(memory.matrix<Op>(pairs, p.d_model)),
              grad_y_panels(memory, pairs, p.d_model),
              x_panels(memory, pairs, p.d_model),
              grad_hidden(memory.matrix<float>(pairs, p.d_hidden)),
              hidden(memory.matrix<Op>(pairs, p.d_hidden)),
              hidden_panels(memory, pairs, p.d_hidden),
              grad_pre(memory.matrix<Op>(pairs, p.width)),
              grad_pre_panels(memory, pairs, p.width) {}
    };

    static constexpr int kStages = 7;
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
            case kHidden:
                return share_of_input_gradient(task, s.grad_y, p_.weights_out(expert), s.grad_hidden);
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

    void clear_idle_experts(Threads& threads) const {
        if (!grads_.w_in && !grads_.w_out && !grads_.b_in && !grads_.b_out) return;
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
    }

    void through_activation(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const Range tokens = task.share.of(task.group.size(), kPerWord<Op>);
        for (Index t = tokens.begin; t < tokens.end; t += kPerWord<Op>) {
            const Range word = tokens.block(t, kPerWord<Op>);
            for (Index i = word.begin; i < word.end; ++i)
                differentiate_token(task, i, s.hidden.row(tokens.begin + i - t));
            if (grads_.w_out)
                s.hidden_panels.pack(word, [&](Index i) { return s.hidden.row(tokens.begin + i - t); });
            if (grads_.w_in) s.grad_pre_panels.pack(word, [&](Index i) { return s.grad_pre.row(i); });
        }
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
        if (!p_.w_up.data) return share_of_input_gradient(task, grad_pre, first, task.results);
        const Weights up = p_.up_rows(task.group.expert);
        const Index unit = std::max(first.column_unit(), up.column_unit());
        const auto [rows, columns] = share_of_results(task.share, task.results, unit);
        const Matrix<float> out = task.results.slice_rows(rows).slice_columns(columns);
        const Matrix<Op> tokens = grad_pre.slice_rows(rows);
        Unit::gemm_nn(tokens.slice_columns({0, p_.d_hidden}), first, columns, out, false, task.thread_memory);
        Unit::gemm_nn(tokens.slice_columns({p_.d_hidden, p_.width}), up, columns, out, true,
                      task.thread_memory);
    }

    // Its rows and columns. Shares of the tokens each pack all the weights, so they pay off only when they
    // are long.
    static std::pair<Range, Range> share_of_results(Share share, Matrix<float> out, Index column_unit) {
        if (out.rows > out.columns * 2) return {share.of(out.rows, Unit::kGradientRowUnit), {0, out.columns}};
        return {{0, out.rows}, share.of(out.columns, std::max(kInputUnit, column_unit))};
    }

    static void share_of_input_gradient(const Task<Scratch>& task, Matrix<Op> tokens, const Weights& weights,
                                        Matrix<float> out) {
        const auto [rows, columns] = share_of_results(task.share, out, weights.column_unit());
        Unit::gemm_nn(tokens.slice_rows(rows), weights, columns, out.slice_rows(rows).slice_columns(columns),
                      false, task.thread_memory);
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
