// The bfloat16 GEMMs on Intel's AMX tiles. All three are loops around one 32 x 32 block of sums:
//
//                      B0 (tile 6)   B1 (tile 7)     B: panels of 16 columns, pairs of rows interleaved
//     A0 (tile 4)      tile 0        tile 1          A: 16 plain rows
//     A1 (tile 5)      tile 2        tile 3
//
//          A                              B                  sums
//   NT     weight rows, in place          tokens             [weight row][token]
//   NN     rows of dY                     weights, packed    [token][input]
//   TN     dY, packed and transposed      X, packed          [output][input]
//
// Tiles keep up with memory even for a few tokens, so they serve groups of every size.
#pragma once

#include "amx.hpp"
#include "dequantize.hpp"

namespace turnout {

class AmxUnit {
    using T = BFloat16;

    static constexpr Index kTile = amx::kTileRows;  // the rows of a tile, and the words of each
    static constexpr Index kTileWords = kTile * kTile, kTileDepth = 2 * kTile, kPair = 2 * kTile;
    // The longest sums that are taken in one go, in values.
    static constexpr Index kNtDepth = 4096, kNnDepth = 512, kTnDepth = 512;
    static constexpr Index kBlockColumns = 256;

  public:
    static constexpr Index kScratchBytes = 320 << 10;
    static constexpr Index kGroupUnit = kPair, kGradientRowUnit = kPair;
    // With one tile of tokens or more, dequantising for the tiles should take less time than VNNI.
    static constexpr Index kBeatsInt8From = kTile;

    using LeftPanels = Panels<T, kTile, kTile>;
    using RightPanels = LeftPanels;

    // The transpose of the tokens, as the B operand: a panel has 16 tokens, and a step two features.
    struct Tokens {
        static constexpr Index kTokenUnit = kTile;
        RightPanels panels;

        Tokens(Carver& memory, Index tokens, Index features) : panels(memory, features, tokens) {}

        template <class RowAt>
        void pack(Range tokens, Range features, RowAt row_at) const {
            for (Index first = tokens.begin; first < tokens.end; first += kTile) {
                const Index rows = tokens.block(first, kTile).size();
                for (Index c = features.begin; c < features.end; c += kTileDepth) {
                    const Index count = features.block(c, kTileDepth).size();
                    alignas(kLineBytes) T tile[kTile][kTileDepth];
                    if (rows < kTile || count < kTileDepth) std::memset(tile, 0, sizeof tile);
                    for (Index r = 0; r < rows; ++r)
                        copy_values(row_at(first + r) + (c - features.begin), count, tile[r]);
                    transpose_tile(tile, panels.at(c / 2, first));
                }
            }
        }
    };

    static Region first_read(Index, const Weights& weights) { return weights.region(0, kPair); }

    // A strip of 32 weight rows stays in the cache while all tokens pass.
    static void gemm_nt(const Tokens& tokens, const Weights& weights, Matrix<float> out, Region next,
                        std::byte* scratch) {
        const amx::Configured configured;
        const Range all_rows{0, weights.rows}, all_depth{0, weights.columns};
        for (Index first = 0; first < weights.rows; first += kPair) {
            const Range rows = all_rows.block(first, kPair);
            Prefetcher prefetcher(rows.end < weights.rows ? weights.region(rows.end, kPair) : next,
                                  ceil_div(out.rows, kPair) * ceil_div(weights.columns, kTileDepth));
            for (Index k = 0; k < weights.columns; k += kNtDepth) {
                const Range depth = all_depth.block(k, kNtDepth);
                const Strip strip = weight_strip(weights.slice_rows(rows), depth, Carver{scratch});
                for (Index t = 0; t < out.rows; t += kPair) {
                    Sums sums;
                    multiply(strip, tokens.panels, k, t, sums, prefetcher);
                    const Range block = Range{0, out.rows}.block(t, kPair);
                    put_transposed(sums, out.slice_rows(block).slice_columns(rows), k > 0);
                }
            }
        }
    }

    static Region nn_first_read(const Weights& weights) {
        return weights.region(Range{0, weights.rows}.block(0, kNnDepth),
                              Range{0, weights.columns}.block(0, kBlockColumns));
    }

    static void gemm_nn(Matrix<T> tokens, const Weights& weights, Range all_columns, Matrix<float> out,
                        bool add, std::byte* scratch) {
        const amx::Configured configured;
        for_each_weight_block(
            weights, all_columns, kNnDepth, kBlockColumns, [&](Range depth, Range columns, Region next) {
                Carver memory{scratch};
                const RightPanels panels(memory, depth.size(), columns.size());
                pack_weights<T>(weights, depth, columns, panels, memory);
                Prefetcher prefetcher(
                    next, ceil_div(out.rows, kPair) * ceil_div(columns.size(), kPair) * panels.steps / kTile);
                for (Index t = 0; t < out.rows; t += kPair) {
                    const Range rows = Range{0, out.rows}.block(t, kPair);
                    const Strip strip =
                        strip_of(tokens.slice_rows(rows).slice_columns(depth).read_only(), memory);
                    for (Index c = columns.begin; c < columns.end; c += kPair) {
                        Sums sums;
                        multiply(strip, panels, 0, c - columns.begin, sums, prefetcher);
                        const Range block = columns.block(c, kPair);
                        const Range place{block.begin - all_columns.begin, block.end - all_columns.begin};
                        put(sums, out.slice_rows(rows).slice_columns(place), add || depth.begin > 0);
                    }
                }
            });
    }

    static void gemm_tn(const LeftPanels& left, const RightPanels& right, Range all_rows, Matrix<T> out,
                        bool streaming, Region next, std::byte* scratch) {
        constexpr Index kColumns = 1024;  // they share one transposed strip, and have partial sums
        const amx::Configured configured;
        const Range all_depth{0, 2 * left.steps}, all_columns{0, out.columns};
        Carver memory{scratch};
        float* transposed = memory.take<float>(kPair * kTnDepth / 2);
        const Matrix<float> partial = memory.matrix<float>(kPair, kColumns);
        Prefetcher prefetcher(
            next, ceil_div(all_rows.size(), kPair) * ceil_div(out.columns, kPair) * left.steps / kTile);
        for (Index first = 0; first < out.columns; first += kColumns) {
            const Range columns = all_columns.block(first, kColumns);
            for (Index r = all_rows.begin; r < all_rows.end; r += kPair) {
                const Range rows = all_rows.block(r, kPair);
                for (Index k = 0; k < all_depth.end; k += kTnDepth) {
                    const Range depth = all_depth.block(k, kTnDepth);
                    const Strip strip = transposed_strip(left, rows, depth, transposed);
                    for (Index c = columns.begin; c < columns.end; c += kPair) {
                        Sums sums;
                        multiply(strip, right, k, c, sums, prefetcher);
                        const Range block = columns.block(c, kPair);
                        Matrix<float> total = sums.matrix(rows.size(), block.size());
                        if (all_depth.end > kTnDepth) {
                            total = partial.slice_rows({0, rows.size()})
                                        .slice_columns({c - first, block.end - first});
                            put(sums, total, k > 0);
                        }
                        for (Index i = 0; depth.end == all_depth.end && i < total.rows; ++i)
                            round_row(total.row(i), total.columns, out.row(r + i) + c, streaming);
                    }
                }
            }
        }
        if (streaming) finish_streaming();
    }

  private:
    struct alignas(kLineBytes) Sums {
        float values[kPair][kPair];
        Matrix<float> matrix(Index rows, Index columns) { return {values[0], rows, columns, kPair}; }
    };

    // The A operand: one or two tiles high, and a whole number of tiles deep. Distances are in bytes.
    struct Strip {
        const std::byte* data;
        Index row_stride, to_lower_tile, to_next_step;
        Index rows, steps;
    };

    // sums = strip * the 32 columns of `panels` from `column` on, over the rows from `depth` on.
    static TURNOUT_INLINE void multiply(const Strip& strip, const RightPanels& panels, Index depth,
                                        Index column, Sums& sums, Prefetcher& prefetcher) {
        const bool has_lower = strip.rows > kTile, has_right = panels.columns - column > kTile;
        const Index stride = strip.row_stride, to_lower = strip.to_lower_tile, to_next = strip.to_next_step;
        const Index to_right = panels.panel_stride();
        const std::byte* a = strip.data;
        const float* b = panels.at(depth / 2, column);
        amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
        for (Index left = strip.steps; left > 0; --left, a += to_next, b += kTileWords) {
            amx::load<4>(a, stride);
            amx::load_streaming<6>(b, amx::kTileRowBytes);
            amx::multiply_add<0, 4, 6>();
            if (has_lower) {
                amx::load<5>(a + to_lower, stride);
                amx::multiply_add<2, 5, 6>();
            }
            if (has_right) {
                amx::load_streaming<7>(b + to_right, amx::kTileRowBytes);
                amx::multiply_add<1, 4, 7>();
                if (has_lower) amx::multiply_add<3, 5, 7>();
            }
            prefetcher.advance();
        }
        constexpr Index kStride = sizeof sums.values[0];
        amx::store<0>(&sums.values[0][0], kStride), amx::store<2>(&sums.values[kTile][0], kStride);
        if (has_right)
            amx::store<1>(&sums.values[0][kTile], kStride),
                amx::store<3>(&sums.values[kTile][kTile], kStride);
    }

    static Strip in_place(Matrix<const T> rows) {
        const Index stride = rows.stride * sizeof(T);
        return {reinterpret_cast<const std::byte*>(rows.data),
                stride,
                kTile * stride,
                amx::kTileRowBytes,
                rows.rows,
                ceil_div(rows.columns, kTileDepth)};
    }

    // The depth is padded with zeros on both operands, because 0 times a stray NaN would be NaN. Missing rows
    // may hold anything: they reach only sums that are never read.
    static Strip padded(Matrix<T> rows) {
        for (Index r = 0; r < rows.rows; ++r)
            std::fill(rows.row(r) + rows.columns, rows.row(r) + round_up(rows.columns, kTileDepth), T{});
        return in_place(rows.read_only());
    }

    // Rows are copied only if they are no whole number of tiles.
    static Strip strip_of(Matrix<const T> rows, Carver memory) {
        if (rows.rows % kTile == 0 && rows.columns % kTileDepth == 0) return in_place(rows);
        const Matrix<T> copy = memory.matrix<T>(kPair, rows.columns).slice_rows({0, rows.rows});
        for (Index r = 0; r < rows.rows; ++r) copy_values(rows.row(r), rows.columns, copy.row(r));
        return padded(copy);
    }

    static Strip weight_strip(const Weights& weights, Range depth, Carver memory) {
        if (!weights.format) return strip_of(weights.unquantised<T>().slice_columns(depth), memory);
        const Matrix<T> copy = memory.matrix<T>(kPair, depth.size()).slice_rows({0, weights.rows});
        dequantize(weights, depth, copy);
        return padded(copy);
    }

    // A tile of the panels is [pair of tokens][column]. Transposed word by word, it is [column][token].
    static Strip transposed_strip(const LeftPanels& panels, Range columns, Range depth, float* to) {
        const Index steps = depth.size() / kTileDepth;
        for (Index step = 0; step < steps; ++step) {
            for (Index c = 0; c < columns.size(); c += kTile)
                transpose_tile(panels.at(depth.begin / 2 + step * kTile, columns.begin + c),
                               to + (step * kPair + c) * kTile);
        }
        return {reinterpret_cast<const std::byte*>(to),
                amx::kTileRowBytes,
                4 * kTileWords,
                8 * kTileWords,
                columns.size(),
                steps};
    }

    static TURNOUT_INLINE void copy_values(const T* from, Index count, T* to) {
        if (count == kTileDepth) [[likely]]
            return (void)std::memcpy(to, from, kTileDepth * sizeof(T));
        std::memcpy(to, from, count * sizeof(T));
    }
    static TURNOUT_INLINE void copy_values(const float* from, Index count, T* to) {
        copy_row(from, count, to);
    }

    // Calls put(column, row, words) with kLanes words of each of a tile's first `columns` columns.
    template <class Put>
    static TURNOUT_INLINE void for_each_column(const void* tile, Index stride, Index columns, Put put) {
        for (Index c = 0; c < columns; c += 4) {
            TURNOUT_UNROLL
            for (Index r = 0; r < kTile; r += kLanes) {
                const FourColumns four =
                    load_columns(static_cast<const std::byte*>(tile) + r * stride + 4 * c, stride);
                TURNOUT_UNROLL
                for (int i = 0; i < 4; ++i) {
                    if (c + i < columns) put(c + i, r, (Vec)four[i]);
                }
            }
        }
    }

    static TURNOUT_INLINE void transpose_tile(const void* from, float* to) {
        for_each_column(from, amx::kTileRowBytes, kTile,
                        [&](Index c, Index r, Vec words)
                            TURNOUT_INLINE_LAMBDA { store(to + c * kTile + r, words); });
    }

    static TURNOUT_INLINE void put_transposed(const Sums& sums, Matrix<float> out, bool add) {
        for (Index first = 0; first < out.columns; first += kTile) {
            for_each_column(sums.values[first], sizeof sums.values[0], out.rows,
                            [&](Index token, Index r, Vec values) TURNOUT_INLINE_LAMBDA {
                                float* to = out.row(token) + first + r;
                                store(to, add ? values + load(to) : values);
                            });
        }
    }

    static TURNOUT_INLINE void put(const Sums& sums, Matrix<float> out, bool add) {
        for (Index r = 0; r < out.rows; ++r) {
            for (Index c = 0; c < out.columns; c += kLanes) {
                const Vec values = load(sums.values[r] + c);
                store(out.row(r) + c, add ? values + load(out.row(r) + c) : values);
            }
        }
    }
};

}  // namespace turnout
