// The NT GEMM for a token or two on exact activations: dot products with the packed rows.
//
// Decoding a weight takes about as long as reading it from memory, so the loop does nothing else. The sums
// have another order than for more tokens, and no weight is rounded to bfloat16, so the two ways differ
// by rounding.
#pragma once

#include "row_formats.hpp"

namespace turnout {

template <class T>
struct GemvUnit {
    // For more tokens, dequantising the weights once costs less than decoding them for each.
    static constexpr Index kMostTokens = 2;
    // A token takes less than twice its features in the scratch memory.
    static constexpr Index kMostFeatures = 16 << 10, kScratchBytes = kMostTokens * 2 * kMostFeatures * 4;

    static bool suits(Index tokens, const Weights& weights) {
        return tokens <= kMostTokens && weights.columns <= kMostFeatures && weights.format &&
               weights.format->row_format != RowFormat::kNone;
    }

    // Plain rows of float32.
    struct Tokens {
        static constexpr Index kTokenUnit = 1;
        Matrix<float> rows;

        Tokens(Carver& memory, Index tokens, Index features) : rows(memory.matrix<float>(tokens, features)) {}

        template <class RowAt>
        void pack(Range tokens, Range features, RowAt row_at) const {
            for (Index t = tokens.begin; t < tokens.end; ++t)
                copy_row(row_at(t), features.size(), rows.row(t) + features.begin);
        }
    };

    static Region first_read(Index, const Weights& weights) { return weights.region(0, lead_rows(weights)); }

    static void gemm_nt(const Tokens& tokens, const Weights& weights, Matrix<float> out, Region next,
                        std::byte* scratch) {
        with_row_format<T>(weights.format->row_format, [&]<class F>(F) {
            multiply<F>(tokens.rows, weights, out, next, reinterpret_cast<float*>(scratch));
        });
    }

  private:
    static Index lead_rows(const Weights& weights) {
        constexpr Index kLookahead = 4 << 10;
        return round_up(ceil_div(kLookahead, weights.row_bytes), kDotRows);
    }

    template <class F>
    static void multiply(Matrix<float> tokens, const Weights& weights, Matrix<float> out, Region next,
                         float* prepared) {
        const Index width = weights.columns, floats = F::prepared_floats(width), lead = lead_rows(weights);
        for (Index t = 0; t < tokens.rows; ++t) {
            const auto quad_at = [&](Index c) TURNOUT_INLINE_LAMBDA {
                return c < width ? read<Quad>(tokens.row(t) + c) : Quad{};
            };
            F::prepare(width, quad_at, prepared + t * floats);
        }
        for (Index first = 0; first < weights.rows; first += kDotRows) {
            // A short strip repeats its last row. Those sums land in the padding of `out`.
            const auto row = [&](Index r) { return F::row(weights, std::min(first + r, weights.rows - 1)); };
            const typename F::Row rows[kDotRows] = {row(0), row(1), row(2), row(3)};
            const Index beyond = first + lead - weights.rows;
            const std::byte* ahead =
                beyond < 0   ? weights.row(first + lead)
                : next.start ? reinterpret_cast<const std::byte*>(next.start + beyond * weights.row_bytes)
                             : weights.row(first);
            for (Index t = 0; t < tokens.rows; ++t) {
                Vec sums[kDotRows] = {};
                F::dot(weights, rows, prepared + t * floats, ahead, sums);
                write(out.row(t) + first, sum_of_quads(quad_totals(sums[0], sums[1], sums[2], sums[3])));
            }
        }
    }
};

}  // namespace turnout
