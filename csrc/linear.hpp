// A linear map with one matrix for each group of consecutive rows, and its weight gradient. What the
// fused passes do not cover runs between two of these. A dense layer is the case of one group.
#pragma once

#include "gemm.hpp"
#include "schedule.hpp"

namespace turnout {

// T is the type of the weights, and Io that of x, the bias and y.
template <class T, class Io = T>
class Linear {
    using Op = Operand<T>;
    using Unit = FloatUnit<T>;

    static constexpr Index kFewRows = 2;

    // One group of rows times one share of its outputs.
    struct Piece {
        Group group;
        Share share;
    };

    // The rows of a group as the NT or the NN GEMM reads them, and a block of its sums.
    struct Scratch {
        PackedTokens<T> packed;
        Matrix<Op> rows;
        Matrix<float> sums;
        Scratch(Carver& memory, const Linear& linear, Index count)
            : packed(memory, linear.call_.transposed ? 0 : count, linear.weights_of(0), linear.weights_of(0)),
              rows(memory.matrix<Op>(linear.call_.transposed ? count : 0, linear.call_.inputs)),
              sums(memory.matrix<float>(count, linear.block_columns(count))) {}
    };

    struct GradientScratch {
        typename Unit::LeftPanels left;
        typename Unit::RightPanels right;
        GradientScratch(Carver& memory, const Linear& linear, Index count)
            : left(memory, count, linear.call_.outputs), right(memory, count, linear.call_.inputs) {}
    };

  public:
    explicit Linear(const TurnoutLinear& call) : call_(call) {
        for (Index e = 0; e < call.groups; ++e) {
            if (rows_of(e).size() < 0 || rows_of(e).end > call.rows) throw Failure{TURNOUT_BAD_ARGUMENT};
        }
    }

    void multiply(Io* y) const {
        std::vector<Group>& groups = reused_list<Group>();
        for (Index e = 0; e < call_.groups; ++e)
            append_groups(groups, e, rows_of(e), kLargestGroup, Unit::kGroupUnit);
        run<Scratch>(groups, output_unit(),
                     [&](const Piece& piece, const Scratch& scratch, bool packed, std::byte* memory) {
                         if (!packed) pack(piece.group, scratch);
                         multiply_piece(piece, scratch, memory, y);
                     });
        std::fill(y + rows_of(call_.groups - 1).end * call_.outputs, y + call_.rows * call_.outputs, Io{});
    }

    void gradient(const T* grad_y, T* grad_weights) const {
        const Index inputs = call_.inputs, outputs = call_.outputs;
        std::vector<Group>& groups = reused_list<Group>();
        for (Index e = 0; e < call_.groups; ++e) groups.push_back({e, rows_of(e)});
        run<GradientScratch>(
            groups, kInputUnit,
            [&](const Piece& piece, const GradientScratch& scratch, bool packed, std::byte* memory) {
                const Matrix<T> out{grad_weights + piece.group.expert * outputs * inputs, outputs, inputs,
                                    inputs};
                const Range rows = piece.share.of(outputs, Unit::kGradientRowUnit);
                const Index first = piece.group.pairs.begin, count = piece.group.size();
                if (count == 0) return std::fill(out.row(rows.begin), out.row(rows.end), T{});
                if (!packed) {
                    scratch.left.pack({0, count}, [&](Index r) { return grad_y + (first + r) * outputs; });
                    scratch.right.pack({0, count}, [&](Index r) { return x_row(first + r); });
                }
                Unit::gemm_tn(scratch.left, scratch.right, rows, out, false, Region{}, memory);
            });
    }

  private:
    Range rows_of(Index e) const {
        if (!call_.ends) return {0, call_.rows};
        return {e > 0 ? call_.ends[e - 1] : 0, call_.ends[e]};
    }

    Weights weights_of(Index e) const {
        return call_.transposed ? Weights::of<T>(call_.weights, e, call_.inputs, call_.outputs)
                                : Weights::of<T>(call_.weights, e, call_.outputs, call_.inputs);
    }

    // Few rows wait for memory, which is faster in long runs.
    Index block_columns(Index rows) const {
        return rows <= kFewRows && !call_.transposed ? 4096 : kBlockColumns;
    }

    Index output_unit() const {
        return call_.transposed ? std::max(kInputUnit, weights_of(0).column_unit()) : kOutputUnit;
    }

    const Io* x_row(Index row) const { return static_cast<const Io*>(call_.x) + row * call_.inputs; }

    // Each thread packs a group for itself, and keeps it for as long as its pieces are of that group.
    // That repeats a little work, but needs no barrier.
    template <class Memory, class Body>
    void run(const std::vector<Group>& groups, Index output_unit, Body body) const {
        Threads threads(call_.threads, call_.parallel_for);
        const auto work_of = [&](const Group& g) { return gemm_work(g.size(), call_.outputs, call_.inputs); };
        Index work = 0, bytes = 0;
        for (const Group& group : groups) {
            work += work_of(group);
            Carver measure{nullptr, kGemmScratch<T>};
            Memory(measure, *this, group.size());
            bytes = std::max(bytes, measure.used);
        }
        const Index size = threads.task_size(work, call_.rows <= kFewRows ? 8 : 4);
        std::vector<Piece>& pieces = reused_list<Piece>();
        for (const Group& group : groups) {
            const Index count =
                std::clamp<Index>(ceil_div(work_of(group), size), 1, ceil_div(call_.outputs, output_unit));
            for (Index index = 0; index < count; ++index) pieces.push_back({group, {index, count}});
        }
        std::byte* memory = Workspace::of_this_thread().per_group.reserve(threads.count() * bytes);
        std::vector<Index>& packed_from = reused_list<Index>();
        packed_from.resize(threads.count(), -1);
        threads.run(pieces.size(), work, [&](Index i, Index thread) {
            const Group& group = pieces[i].group;
            Carver carver{memory + thread * bytes, kGemmScratch<T>};
            const bool packed = group.size() == 0 ||
                                std::exchange(packed_from[thread], group.pairs.begin) == group.pairs.begin;
            body(pieces[i], Memory(carver, *this, group.size()), packed, carver.buffer);
        });
    }

    void pack(const Group& group, const Scratch& scratch) const {
        const auto row_at = [&](Index r) { return x_row(group.pairs.begin + r); };
        if (!call_.transposed) return scratch.packed.pack({0, group.size()}, {0, call_.inputs}, row_at);
        for (Index r = 0; r < group.size(); ++r) copy_row(row_at(r), call_.inputs, scratch.rows.row(r));
    }

    void multiply_piece(const Piece& piece, const Scratch& scratch, std::byte* memory, Io* y) const {
        const Index expert = piece.group.expert, count = piece.group.size(), outputs = call_.outputs;
        const Io* bias = call_.bias ? static_cast<const Io*>(call_.bias) + expert * outputs : nullptr;
        const Range columns = piece.share.of(outputs, output_unit());
        const Weights weights = weights_of(expert);
        for (Index first = columns.begin; first < columns.end; first += block_columns(count)) {
            const Range block = columns.block(first, block_columns(count));
            const Matrix<float> sums = scratch.sums.slice_columns({0, block.size()});
            if (call_.transposed) {
                Unit::gemm_nn(scratch.rows, weights, block, sums, false, memory);
            } else {
                const Region next = block.end < outputs ? PackedTokens<T>::first_read(
                                                              count, weights.slice_rows({block.end, outputs}))
                                                        : Region{};
                scratch.packed.gemm_nt(weights.slice_rows(block), sums, next, memory);
            }
            for (Index r = 0; r < count; ++r) {
                Io* out = y + (piece.group.pairs.begin + r) * outputs;
                for (Index c = block.begin; c < block.end; c += kLanes) {
                    Vec value = load(sums.row(r) + (c - first), block.end - c);
                    if (bias) value += load(bias + c, block.end - c);
                    store(out + c, value, block.end - c);
                }
            }
        }
    }

    const TurnoutLinear& call_;
};

}  // namespace turnout
