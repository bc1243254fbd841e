// y = the sum over a token's experts of gate * (activation(x * W_in' + b_in) * W_out' + b_out).
// Either matrix may have a LoRA adapter beside it.
#pragma once

#include "gemm.hpp"
#include "low_rank.hpp"
#include "schedule.hpp"

namespace turnout {

// T is the type of the weights and biases, and Io that of x and y.
template <class T, class Io = T>
class Forward {
    using Tokens = PackedTokens<T>;
    enum Stage { kGather, kUp, kCodesOut, kDown };

    // Hidden units are activated in blocks, while they are in cache. Few tokens leave room for longer runs of
    // rows.
    static constexpr Index kHiddenBlock = 128, kFewTokens = 12, kHiddenBlockOfFew = 2048;
    static_assert(kFewTokens * kHiddenBlockOfFew <= kLargestGroup * kHiddenBlock);

  public:
    struct Scratch {
        Tokens x, hidden;
        LowRank lora_in, lora_out;
        Matrix<float> codes_in, codes_out, hidden_rows;
        Scratch(Carver& memory, const Problem<T>& p, Index pairs)
            : x(memory, pairs, p.gate_rows(0), p.up_rows(0)),
              hidden(memory, pairs, p.weights_out(0), p.weights_out(0)),
              lora_in(memory, p.lora_in, p.width, p.d_model),
              lora_out(memory, p.lora_out, p.d_model, p.d_hidden),
              codes_in(memory.matrix<float>(pairs, p.lora_in.rank)),
              codes_out(memory.matrix<float>(pairs, p.lora_out.rank)),
              hidden_rows(memory.matrix<float>(p.lora_out.rank ? pairs : 0, p.d_hidden)) {}
    };

    static constexpr int kStages = 4;
    static constexpr Index kThreadBytes =
        kGemmScratch<T> + 2 * kLargestGroup * padded_stride<float>(kHiddenBlock) * 4;

    static void compute(const Problem<T>& p, Io* y) {
        Threads threads(p.threads, p.parallel_for);
        const Forward pass(p);
        Schedule(p, pass, threads).run(p.groups(kLargestGroup, FloatUnit<T>::kGroupUnit), y);
        if (p.preactivations) std::fill(p.saved(p.pairs.size()), p.saved(p.tokens * p.top_k), T{});
    }

    Index work(int stage, Index pairs) const {
        if (stage == kGather)
            return copy_work(pairs, p_.d_model) + gemm_work(pairs, p_.lora_in.rank, p_.d_model);
        if (stage == kCodesOut) return gemm_work(pairs, p_.lora_out.rank, p_.d_hidden);
        return gemm_work(pairs, stage == kUp ? p_.width : p_.d_hidden, p_.d_model);
    }

    void run(int stage, const Task<Scratch>& task) const {
        switch (stage) {
            case kGather: return gather(task);
            case kUp: return project_up(task);
            case kCodesOut: return find_codes_out(task);
            case kDown: return project_down(task);
        }
    }

    void add_to(float* sum, Index pair, Index expert, const float* result) const {
        const Vec gate = splat(p_.gate(pair));
        const T* bias = p_.bias_out(expert);
        for (Index c = 0, d_model = p_.d_model; c < d_model; c += kLanes) {
            Vec value = load(result + c, d_model - c);
            if (bias) value += load(bias + c, d_model - c);
            store(sum + c, fma(gate, value, load(sum + c, d_model - c)), d_model - c);
        }
    }

  private:
    explicit Forward(const Problem<T>& problem) : p_(problem) {}

    void gather(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        const Range tokens = task.share.of(task.group.size(), s.x.token_unit());
        const auto x_row = [&](Index t) {
            return p_.template token_row<Io>(p_.x, task.group.pairs.begin + t);
        };
        s.x.pack(tokens, {0, p_.d_model}, x_row);
        if (!s.lora_in.rank()) return;
        s.lora_in.prepare(task.group.expert, task.share.of(p_.width, kLanes));
        to_codes(tokens, x_row, s.lora_in.a(task.group.expert), s.lora_in.scale(), s.codes_in);
    }

    void find_codes_out(const Task<Scratch>& task) const {
        const Scratch& s = task.scratch;
        if (!s.lora_out.rank()) return;
        s.lora_out.prepare(task.group.expert, task.share.of(p_.d_model, kLanes));
        const auto hidden_row = [&](Index t) { return s.hidden_rows.row(t); };
        to_codes(task.share.of(task.group.size()), hidden_row, s.lora_out.a(task.group.expert),
                 s.lora_out.scale(), s.codes_out);
    }

    void project_up(const Task<Scratch>& task) const {
        const Index tokens = task.group.size(), expert = task.group.expert;
        const Tokens& x = task.scratch.x;
        const Weights gate = p_.gate_rows(expert), up = p_.up_rows(expert);
        const Range units = task.share.of(p_.d_hidden, kOutputUnit);
        const Index width = tokens <= kFewTokens ? kHiddenBlockOfFew : kHiddenBlock;
        Carver memory{task.thread_memory + kGemmScratch<T>};
        const Matrix<float> first = memory.matrix<float>(tokens, width);
        const Matrix<float> second = memory.matrix<float>(tokens, width);

        for (Index unit = units.begin; unit < units.end; unit += width) {
            const Range block = units.block(unit, width);
            Region next;
            if (block.end < units.end) {
                next = Tokens::first_read(tokens, gate.slice_rows({block.end, units.end}));
            } else if (task.share.count == 1) {
                next = Tokens::first_read(tokens, p_.weights_out(expert));
            }
            if (p_.gated) {
                x.gemm_nt(gate.slice_rows(block), first, Tokens::first_read(tokens, up.slice_rows(block)),
                          task.thread_memory);
                x.gemm_nt(up.slice_rows(block), second, next, task.thread_memory);
            } else {
                x.gemm_nt(gate.slice_rows(block), first, next, task.thread_memory);
            }
            if (p_.lora_in.rank) {
                const Factor b = task.scratch.lora_in.b(expert);
                add_from_codes(task.scratch.codes_in, b.slice_columns(block), first);
                const Range up_block{p_.d_hidden + block.begin, p_.d_hidden + block.end};
                if (p_.gated) add_from_codes(task.scratch.codes_in, b.slice_columns(up_block), second);
            }
            activate_block(task, block, first, second);
        }
    }

    // The hidden units overwrite `first`, and are packed from there while they are in L1.
    void activate_block(const Task<Scratch>& task, Range block, Matrix<float> first,
                        Matrix<float> second) const {
        constexpr Index kTokensAtOnce = 16;  // a multiple of every unit's kTokenUnit
        const T* bias = p_.bias_in(task.group.expert);
        const Index activation = p_.activation, d_hidden = p_.d_hidden;
        for (Index begin = 0; begin < first.rows; begin += kTokensAtOnce) {
            const Range tokens = Range{0, first.rows}.block(begin, kTokensAtOnce);
            for (Index t = tokens.begin; t < tokens.end; ++t) {
                T* saved = p_.saved(task.group.pairs.begin + t);
                for (Index unit = block.begin; unit < block.end; unit += kLanes) {
                    const Index count = block.end - unit;
                    const auto preactivation = [&](Matrix<float> sums, Index column) TURNOUT_INLINE_LAMBDA {
                        Vec value = load(sums.row(t) + (unit - block.begin), count);
                        if (bias) value += load(bias + column, count);
                        if (saved) store(saved + column, value, count);
                        return value;
                    };
                    Vec value = activate(activation, preactivation(first, unit)).value;
                    if (is_gated(activation)) {
                        value *= activate_up(activation, preactivation(second, d_hidden + unit)).value;
                    }
                    store(first.row(t) + (unit - block.begin), value);
                }
                if (p_.lora_out.rank)
                    copy_row(first.row(t), block.size(), task.scratch.hidden_rows.row(t) + block.begin);
            }
            task.scratch.hidden.pack(tokens, block, [&](Index t) { return first.row(t); });
        }
    }

    void project_down(const Task<Scratch>& task) const {
        const Range columns = task.share.of(p_.d_model, kOutputUnit);
        const Group* following = task.following;
        const Region next =
            following ? Tokens::first_read(following->size(), p_.gate_rows(following->expert)) : Region{};
        task.scratch.hidden.gemm_nt(p_.weights_out(task.group.expert).slice_rows(columns),
                                    task.results.slice_columns(columns), next, task.thread_memory);
        if (!p_.lora_out.rank) return;
        add_from_codes(task.scratch.codes_out,
                       task.scratch.lora_out.b(task.group.expert).slice_columns(columns),
                       task.results.slice_columns(columns));
    }

    const Problem<T>& p_;
};

}  // namespace turnout
