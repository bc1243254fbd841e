// The thin GEMMs of a LoRA adapter, which adds scale * B * A to a weight matrix. That sum is never formed.
//
// A and the transpose of B both have `rank` long rows. With tokens X and codes U of [tokens, rank], three
// operations on such a factor F serve the forward and the backward pass:
//
//   to_codes          U  = scale * X * F'
//   add_from_codes    X += U * F
//   factor_gradient   dF = U' * X
//
// They are a few percent of the arithmetic, and run in float32 on every matrix unit. The order of each sum
// depends only on its length.
#pragma once

#include "threads.hpp"

namespace turnout {

using Factor = Matrix<const float>;

// One expert's factors. PEFT interleaves the experts in B, and such a B is copied before it is used.
class LowRank {
  public:
    LowRank(Carver& memory, const TurnoutLowRank& all, Index outputs, Index inputs)
        : all_(all),
          outputs_(outputs),
          inputs_(inputs),
          copy_(memory.matrix<float>(is_interleaved() ? all.rank : 0, outputs)) {}

    Index rank() const { return all_.rank; }
    float scale() const { return all_.scale; }

    Factor a(Index expert) const { return {all_.a + expert * rank() * inputs_, rank(), inputs_, inputs_}; }

    // The transpose of B. Only the columns that `prepare` has been given are valid.
    Factor b(Index expert) const {
        if (is_interleaved()) return copy_.read_only();
        return {all_.b + expert * all_.b_expert_stride, rank(), outputs_, all_.b_rank_stride};
    }

    void prepare(Index expert, Range columns) const {
        if (!copy_.rows) return;
        for (Index c = columns.begin; c < columns.end; ++c) {
            const float* from = all_.b + expert * all_.b_expert_stride + c * all_.b_output_stride;
            for (Index r = 0; r < copy_.rows; ++r) copy_.row(r)[c] = from[r * all_.b_rank_stride];
        }
    }

  private:
    bool is_interleaved() const { return all_.b_output_stride != 1; }

    const TurnoutLowRank& all_;
    Index outputs_, inputs_;
    Matrix<float> copy_;
};

// Each tile has two of one kind and four of the other, which leaves registers free on every processor.
constexpr int kTileShort = 2, kTileLong = 4;

// Calls body<Size>(first) for consecutive pieces of `range`, of at most `Largest` each.
template <int Largest, class Body>
TURNOUT_INLINE void for_each_piece(Range range, Body body) {
    Index first = range.begin;
    for (; first + Largest <= range.end; first += Largest) body.template operator()<Largest>(first);
    for (; first < range.end; ++first) body.template operator()<1>(first);
}

// Calls body<Vectors>(column, count) for strips of whole vectors, and last for the `count` columns left.
template <int Largest, class Body>
TURNOUT_INLINE void for_each_strip(Index columns, Body body) {
    Index c = 0;
    for (; c + Largest * kLanes <= columns; c += Largest * kLanes)
        body.template operator()<Largest>(c, kLanes);
    for (; c < columns; c += kLanes) body.template operator()<1>(c, columns - c);
}

// codes[t] = scale * row_at(t) * transpose(factor)
template <class RowAt>
TURNOUT_NOINLINE void to_codes(Range tokens, RowAt row_at, Factor factor, float scale, Matrix<float> codes) {
    for_each_piece<kTileShort>(tokens, [&]<int Tokens>(Index t) TURNOUT_INLINE_LAMBDA {
        decltype(row_at(t)) rows[Tokens];
        for (int i = 0; i < Tokens; ++i) rows[i] = row_at(t + i);
        for_each_piece<kTileLong>({0, factor.rows}, [&]<int Ranks>(Index r) TURNOUT_INLINE_LAMBDA {
            Vec sums[Tokens][Ranks] = {};
            const auto step = [&](Index c, Index count) TURNOUT_INLINE_LAMBDA {
                TURNOUT_UNROLL
                for (int j = 0; j < Ranks; ++j) {
                    const Vec weights = load(factor.row(r + j) + c, count);
                    TURNOUT_UNROLL
                    for (int i = 0; i < Tokens; ++i)
                        sums[i][j] = fma(load(rows[i] + c, count), weights, sums[i][j]);
                }
            };
            Index c = 0;
            for (; c + kLanes <= factor.columns; c += kLanes) step(c, kLanes);
            if (c < factor.columns) step(c, factor.columns - c);
            TURNOUT_UNROLL
            for (int i = 0; i < Tokens; ++i) {
                TURNOUT_UNROLL
                for (int j = 0; j < Ranks; ++j) codes.row(t + i)[r + j] = scale * total(sums[i][j]);
            }
        });
    });
}

// out += codes * factor
TURNOUT_NOINLINE inline void add_from_codes(Matrix<float> codes, Factor factor, Matrix<float> out) {
    for_each_piece<kTileShort>({0, codes.rows}, [&]<int Tokens>(Index t) TURNOUT_INLINE_LAMBDA {
        for_each_strip<kTileLong>(
            factor.columns, [&]<int Vectors>(Index c, Index count) TURNOUT_INLINE_LAMBDA {
                Vec sums[Tokens][Vectors] = {};
                for (Index r = 0; r < factor.rows; ++r) {
                    TURNOUT_UNROLL
                    for (int v = 0; v < Vectors; ++v) {
                        const Vec weights = load(factor.row(r) + c + v * kLanes, count);
                        TURNOUT_UNROLL
                        for (int i = 0; i < Tokens; ++i)
                            sums[i][v] = fma(splat(codes.row(t + i)[r]), weights, sums[i][v]);
                    }
                }
                TURNOUT_UNROLL
                for (int i = 0; i < Tokens; ++i) {
                    TURNOUT_UNROLL
                    for (int v = 0; v < Vectors; ++v) {
                        float* to = out.row(t + i) + c + v * kLanes;
                        store(to, load(to, count) + sums[i][v], count);
                    }
                }
            });
    });
}

// gradient = transpose(codes) * rows, where row_at(t) points at a token's value for the first column.
template <class RowAt>
TURNOUT_NOINLINE void factor_gradient(Matrix<float> codes, RowAt row_at, Matrix<float> gradient) {
    constexpr Index kTokensAtOnce = 16;  // their rows are read as that many streams, which the cache follows
    for (Index first = 0; first < codes.rows; first += kTokensAtOnce) {
        const Index tokens = std::min(kTokensAtOnce, codes.rows - first);
        decltype(row_at(0)) rows[kTokensAtOnce];
        for (Index t = 0; t < tokens; ++t) rows[t] = row_at(first + t);
        for_each_strip<kTileShort>(
            gradient.columns, [&]<int Vectors>(Index c, Index count) TURNOUT_INLINE_LAMBDA {
                for_each_piece<kTileLong>({0, gradient.rows}, [&]<int Ranks>(Index r) TURNOUT_INLINE_LAMBDA {
                    Vec sums[Ranks][Vectors] = {};
                    for (Index t = 0; t < tokens; ++t) {
                        TURNOUT_UNROLL
                        for (int v = 0; v < Vectors; ++v) {
                            const Vec values = load(rows[t] + c + v * kLanes, count);
                            TURNOUT_UNROLL
                            for (int j = 0; j < Ranks; ++j)
                                sums[j][v] = fma(splat(codes.row(first + t)[r + j]), values, sums[j][v]);
                        }
                    }
                    TURNOUT_UNROLL
                    for (int j = 0; j < Ranks; ++j) {
                        TURNOUT_UNROLL
                        for (int v = 0; v < Vectors; ++v) {
                            float* to = gradient.row(r + j) + c + v * kLanes;
                            store(to, first ? load(to, count) + sums[j][v] : sums[j][v], count);
                        }
                    }
                });
            });
    }
}

}  // namespace turnout
