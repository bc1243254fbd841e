// A LoRA adapter on a dense layer, whose own GEMM runs apart. The formulas are those of backward.hpp.
#pragma once

#include "low_rank.hpp"
#include "passes.hpp"

namespace turnout {

template <class T>
class DenseAdapter {
    static constexpr Index kRowsInTask = 8;

    struct Scratch {
        Matrix<float> codes, grad_codes, sums;
        Scratch(Carver& memory, const TurnoutAdapter& call)
            : codes(memory.matrix<float>(call.rows, call.rank)),
              grad_codes(memory.matrix<float>(call.rows, call.rank)),
              sums(memory.matrix<float>(call.threads * kRowsInTask, std::max(call.inputs, call.outputs))) {}
    };

    struct Rows {
        const void* data;
        Index width, first_column = 0;
        const T* operator()(Index r) const { return static_cast<const T*>(data) + r * width + first_column; }
    };

  public:
    explicit DenseAdapter(const TurnoutAdapter& call)
        : call_(call),
          a_{call.a, call.rank, call.inputs, call.inputs},
          b_{call.b, call.rank, call.outputs, call.outputs},
          s_(carve<Scratch>(Workspace::of_this_thread().per_group, call)),
          threads_(call.threads, call.parallel_for) {}

    // y = base + U * B'
    void forward(const void* base, void* y) {
        for_each_block([&](Range rows, Matrix<float> sums) {
            to_codes(rows, Rows{call_.x, call_.inputs}, a_, call_.scale, s_.codes);
            for (Index r = 0; r < rows.size(); ++r)
                copy_row(Rows{base, call_.outputs}(rows.begin + r), call_.outputs, sums.row(r));
            add_and_write(s_.codes.slice_rows(rows), b_, sums,
                          static_cast<T*>(y) + rows.begin * call_.outputs);
        });
    }

    void backward(const void* grad_y, void* grad_x, float* grad_a, float* grad_b) {
        for_each_block([&](Range rows, Matrix<float> sums) {
            to_codes(rows, Rows{call_.x, call_.inputs}, a_, call_.scale, s_.codes);
            to_codes(rows, Rows{grad_y, call_.outputs}, b_, call_.scale, s_.grad_codes);
            if (!grad_x) return;
            for (Index r = 0; r < rows.size(); ++r) std::fill_n(sums.row(r), call_.inputs, 0.f);
            add_and_write(s_.grad_codes.slice_rows(rows), a_, sums,
                          static_cast<T*>(grad_x) + rows.begin * call_.inputs);
        });
        threads_.share_out(work(), [&](Share share) {
            const auto write_share = [&](Matrix<float> codes, const void* rows, Index width,
                                         float* gradient) {
                const Range columns = share.of(width, 2 * kLanes);
                factor_gradient(codes, Rows{rows, width, columns.begin},
                                Matrix<float>{gradient, call_.rank, width, width}.slice_columns(columns));
            };
            write_share(s_.grad_codes, call_.x, call_.inputs, grad_a);
            write_share(s_.codes, grad_y, call_.outputs, grad_b);
        });
    }

  private:
    Index work() const { return gemm_work(call_.rows, call_.rank, call_.inputs + call_.outputs); }

    template <class Body>
    void for_each_block(Body body) {
        threads_.run(ceil_div(call_.rows, kRowsInTask), work(), [&](Index task, Index thread) {
            body(Range{0, call_.rows}.block(task * kRowsInTask, kRowsInTask),
                 s_.sums.slice_rows({thread * kRowsInTask, (thread + 1) * kRowsInTask}));
        });
    }

    static void add_and_write(Matrix<float> codes, Factor factor, Matrix<float> sums, T* to) {
        add_from_codes(codes, factor, sums);
        for (Index r = 0; r < codes.rows; ++r)
            round_row(sums.row(r), factor.columns, to + r * factor.columns, false);
    }

    const TurnoutAdapter& call_;
    const Factor a_, b_;
    const Scratch s_;
    Threads threads_;
};

}  // namespace turnout
